"""A dictionary and its BPE codes as one tokenizer in the `tokenizers` format.

The ids are the dictionary's. Merging also needs pieces that the dictionary lacks. Those get later ids,
which the runtime turns into `<unk>`, as fairseq's lookup would.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from seqdraft.errors import SeqdraftError
from seqdraft.export.readers.fairseq.vocabulary import SPECIALS, UNK, WORD_END, Codes, read_codes, read_gpt2_pieces

GPT2_CODES, GPT2_PIECES = "vocab.bpe", "encoder.json"

JOINER = "@@"
SHADOWED = "\0\n"  # marks a symbol that a later line overwrites, since each id needs a name of its own


def make_tokenizer(symbols: Sequence[str], codes: Path | None, *, check: bool) -> Tokenizer:
    """Without `codes`, text must come split into pieces. `check` refuses codes made for another dictionary."""
    if codes is None:
        names = [*symbols[:UNK], *(f"{symbol} " for symbol in symbols[UNK:])]
        return _on_words(models.WordLevel(_number(names), names[UNK]), decoders.Replace(f"{JOINER} ", ""))
    read = read_codes(codes)
    tokenizer, pieces = _gpt2(symbols, read, codes) if codes.name == GPT2_CODES else _subwords(symbols, read)
    made = {(left + right).removesuffix(WORD_END) for left, right in read.merges}
    long = {piece.rstrip(" ") for piece in pieces[len(SPECIALS) :] if len(piece.rstrip(" ")) > 1}
    long = {piece for piece in long if not piece.startswith("madeupword")}  # fairseq's padding
    if check and (lacking := len(long - made)) > len(long) / 2:
        raise SeqdraftError(
            f"{codes} cannot make {lacking:,} of the source dictionary's {len(long):,} longer pieces, so the two do "
            "not belong together. Give the BPE codes that the model was trained with, using --bpe-codes."
        )
    return tokenizer


def _subwords(symbols: Sequence[str], codes: Codes) -> tuple[Tokenizer, list[str]]:
    """Here a word's last piece ends in a space, so `un@@ do` is "un" and "do "."""
    pieces = [*symbols[:UNK], *(s.removesuffix(JOINER) if _joins(s) else f"{s} " for s in symbols[UNK:])]
    merges = [(left, right.replace(WORD_END, " ")) for left, right in codes.merges]
    inner = sorted({piece.rstrip(" ") for piece in (*pieces[UNK + 1 :], *_parts(merges))} - {""})
    unknown = [(pieces[UNK], " ")]
    if codes.loose_end:  # an end that no merge took belongs to the piece before it
        ordered = merges + [(piece, " ") for piece in inner] + unknown
    else:
        ordered = [(letter, " ") for letter in sorted(set("".join(inner)) - {" "})] + unknown + merges
    return _on_words(_bpe(pieces, ordered)), pieces


def _gpt2(symbols: Sequence[str], codes: Codes, path: Path) -> tuple[Tokenizer, list[str]]:
    if not path.with_name(GPT2_PIECES).is_file():
        raise SeqdraftError(f"There is no {GPT2_PIECES} beside {path}. GPT-2's BPE needs both files in one folder.")
    spelled = read_gpt2_pieces(path.with_name(GPT2_PIECES))
    pieces = [spelled.get(symbol, symbol) for symbol in symbols]
    tokenizer = Tokenizer(_bpe(pieces, codes.merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.Sequence([decoders.Replace(SHADOWED, ""), decoders.ByteLevel()])
    tokenizer.add_special_tokens(list(SPECIALS[:UNK]))
    return tokenizer, pieces


def _joins(symbol: str) -> bool:
    return symbol.endswith(JOINER) and symbol != JOINER


def _parts(merges: Iterable[tuple[str, str]]) -> Iterable[str]:
    return (part for left, right in merges for part in (left, right, left + right))


def _bpe(pieces: Sequence[str], merges: Sequence[tuple[str, str]]) -> models.BPE:
    vocabulary = _number(pieces)
    for part in _parts(merges):
        vocabulary.setdefault(part, len(vocabulary))
    return models.BPE(vocabulary, list(dict.fromkeys(merges)), unk_token=pieces[UNK])


def _number(pieces: Sequence[str]) -> dict[str, int]:
    """Number the pieces. Of equal pieces, text gets the last one's id, but the special ids stay where they are."""
    vocabulary = {piece: index for index, piece in enumerate(pieces[: len(SPECIALS)])}
    for index in reversed(range(len(SPECIALS), len(pieces))):
        name = pieces[index]
        while name in vocabulary:
            name += SHADOWED
        vocabulary[name] = index
    return vocabulary


def _on_words(model: models.Model, *joining: decoders.Decoder) -> Tokenizer:
    """A tokenizer that hands `model` each word with one space after it."""
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Strip(), normalizers.Replace(Regex(r"\s+|(?<=\S)\z"), " ")]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(SHADOWED, ""), *joining, decoders.Fuse(), decoders.Replace(Regex(r" \z"), "")]
    )
    tokenizer.add_special_tokens(list(SPECIALS[:UNK]))  # fairseq prints <unk>, so that one is not special
    return tokenizer
