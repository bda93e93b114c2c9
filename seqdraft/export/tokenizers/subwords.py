"""The tokenizers that transformers builds with the `tokenizers` library.

It takes only the vocabulary and the character map from tokenizer.json or a SentencePiece model, and each
class decides the rest. That includes what repeated and outer spaces become, so we build them the same way.
"""

import base64
import re
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from seqdraft.bundle.folder import TOKENIZER
from seqdraft.bundle.manifest import LANGUAGE, TextFormat
from seqdraft.errors import SeqdraftError
from seqdraft.export.readers.folder import unreadable
from seqdraft.export.tokenizers import languages
from seqdraft.export.tokenizers.settings import Settings, Text, special

Pieces = list[tuple[str, float]]

FAIRSEQ = {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>"}  # in the order of their ids
BART = FAIRSEQ | {"sep": "</s>", "cls": "<s>", "mask": "<mask>"}
T5 = {"pad": "<pad>", "eos": "</s>", "unk": "<unk>"}
CONTROL = 3  # the kind of a SentencePiece piece that is not text


class Source:
    """What a class reads from tokenizer.json, or else from the file that it was first converted from."""

    def __init__(self, settings: Settings, original: str) -> None:
        self.settings, checkpoint = settings, settings.checkpoint
        if not checkpoint.find(TOKENIZER):
            advice = "Save its tokenizer there too, or seqdraft.id_tokenizer(size) if its tokens are not text."
            checkpoint.first((TOKENIZER, original), advice)
        self.saved = checkpoint.json(TOKENIZER)
        self.proto: Any = settings.sentencepiece(original) if not self.saved and original.endswith(".model") else None

    def is_not(self, kind: str) -> bool:
        """Whether tokenizer.json holds another kind of model than the class's, which is then taken as it is."""
        if not self.saved:
            return False
        model = self.saved["model"]
        return model.get("type", "BPE" if "merges" in model else "Unigram") != kind

    def pieces(self, first: Pieces, skipped: int, last: Iterable[str] = ()) -> Pieces:
        """A unigram vocabulary. A SentencePiece model's own gets `first` in place of its first `skipped` pieces."""
        if self.saved:
            return [(piece, score) for piece, score in self.saved["model"]["vocab"]]
        own = [(piece.piece, piece.score) for piece in self.proto.pieces]
        return first + own[skipped:] + [(token, 0.0) for token in last]

    def bpe(self, **options: Any) -> models.BPE:
        model = self.saved["model"]
        merges = [tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in model["merges"]]
        return _built(models.BPE, model["vocab"], merges, **options)

    def character_map(self) -> list[normalizers.Normalizer]:
        table = self.proto.normalizer_spec.precompiled_charsmap if self.proto else None
        outer = self.saved.get("normalizer") or {}
        for step in outer.get("normalizers", [outer]):
            if not table and step.get("type") == "Precompiled":
                table = base64.b64decode(step.get("precompiled_charsmap") or "")
        return [_built(normalizers.Precompiled, table)] if table else []

    def finish(self, tokenizer: Tokenizer, more: Iterable[str] = (), **defaults: str | AddedToken) -> Tokenizer:
        """Add the recorded tokens, and then any special one that is still missing."""
        specials = self.settings.special_tokens(**defaults) + [special(token) for token in more]
        if self.proto:
            specials += [special(piece.piece) for piece in self.proto.pieces if piece.type == CONTROL]
        tokens = {
            token.content: token for token in self.settings.added_tokens(self.saved.get("added_tokens", ())).values()
        }
        for token in specials:
            tokens.setdefault(token.content, token)
        for role in defaults:
            if named := tokens.get(self.settings.token(role, str(defaults[role]))):
                named.special = True
        tokenizer.add_tokens(list(tokens.values()))
        return tokenizer


def as_saved(settings: Settings) -> Text:
    """tokenizer.json as it stands, with the special tokens that its own template puts around a source."""
    path = settings.checkpoint.require(TOKENIZER)
    try:
        tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # tokenizers raises the bare class
        raise unreadable(path, error) from error
    # A Trainer saves whatever padding and truncation its last batch used.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.add_tokens(list(settings.added_tokens().values()))
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens([token for token in settings.special_tokens() if token.content not in known])
    # Any text shows the template, but a list of words may have no token for those that it lacks.
    words = tokenizer.get_vocab(with_added_tokens=False) if isinstance(tokenizer.model, models.WordLevel) else {}
    probe = max(words, key=words.__getitem__) if words and tokenizer.model.unk_token not in words else "a"
    marked = _built(tokenizer.encode, probe)
    own = [index for index, sequence in enumerate(marked.sequence_ids) if sequence is not None]
    if not own:
        raise unreadable(path, f"it gives no token for {probe!r}")
    return _text(settings, tokenizer, marked.ids[: own[0]], marked.ids[own[-1] + 1 :])


def t5(settings: Settings) -> Text:
    source = Source(settings, "spiece.model")
    if source.is_not("Unigram"):
        return as_saved(settings)
    sentinels = [f"<extra_id_{index}>" for index in range(settings.get("extra_ids", 100))]
    model = _built(models.Unigram, source.pieces([], 0, reversed(sentinels)), 2)
    tokenizer = source.finish(_spaced(model, source.character_map(), words=True), sentinels, **T5)
    return _text(settings, tokenizer, [], [_end(settings, tokenizer)])


def pegasus(settings: Settings) -> Text:
    source = Source(settings, "spiece.model")
    if source.is_not("Unigram"):
        return as_saved(settings)
    reserved = [f"<unk_{index}>" for index in range(2, settings.get("offset", 103))]
    masks = [settings.get("mask_token", "<mask_1>"), settings.get("mask_token_sent", "<mask_2>")]
    first = [settings.token("pad", "<pad>"), settings.token("eos", "</s>")]
    first += dict.fromkeys(special(mask).content for mask in masks if mask)
    pieces = source.pieces([(token, 0.0) for token in first] + [(token, -100.0) for token in reserved], 2)
    model = _built(models.Unigram, pieces, [piece for piece, _ in pieces].index(settings.token("unk", "<unk>")))
    steps = [*(source.character_map() or [normalizers.Replace("\n", " ")]), _single_spaces()]
    sentence_mask = [special(mask).content for mask in [settings.get("mask_token_sent", "<mask_1>")] if mask]
    tokenizer = source.finish(_spaced(model, steps), sentence_mask + reserved, **T5, mask="<mask_2>")
    return _text(settings, tokenizer, [], [_end(settings, tokenizer)])


def bart(settings: Settings) -> Text:
    source = Source(settings, "vocab.json")
    if source.is_not("BPE"):
        return as_saved(settings)
    if source.saved:
        model = source.bpe()
    else:
        vocabulary, path = settings.vocabulary("vocab.json"), settings.checkpoint.require("merges.txt")
        lines = path.read_text("utf-8-sig").replace("\r\n", "\n").split("\n")
        merges = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
        model = _built(models.BPE, vocabulary, merges)
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    tokenizer.decoder = decoders.ByteLevel()
    source.finish(tokenizer, **BART)
    start, end = (settings.token_id(tokenizer, role, BART[role]) for role in ("cls", "sep"))
    return _text(settings, tokenizer, [start], [end])


def mbart(settings: Settings) -> Text:
    tokenizer = _fairseq_unigram(settings, languages.MBART.split(), "▁", words=True)
    return _multilingual(settings, tokenizer, "[a-z]{2}_[A-Z]{2}", "en_XX", "decoder_start_token_id", last=True)


def mbart50(settings: Settings) -> Text:
    tokenizer = _fairseq_unigram(settings, languages.MBART50.split(), " ", words=False)
    return _multilingual(settings, tokenizer, "[a-z]{2}_[A-Z]{2}", "en_XX", "forced_bos_token_id", last=False)


def nllb(settings: Settings) -> Text:
    source, code = Source(settings, "sentencepiece.bpe.model"), "[a-z]{3}_[A-Z][a-z]{3}"
    options = {"unk_token": settings.token("unk", "<unk>"), "fuse_unk": True}
    if source.saved:
        model = source.bpe(**options)
    else:
        if not any(re.fullmatch(code, token.content) for token in settings.added_tokens().values()):
            settings.checkpoint.require(TOKENIZER, "None of its other files gives the ids of the language codes.")
        own = {piece.piece: index for index, piece in enumerate(source.proto.pieces)}
        tokens = dict.fromkeys([*(settings.token(*entry) for entry in FAIRSEQ.items()), *own])
        splits = ((piece[:cut], piece[cut:]) for piece in own for cut in range(1, len(piece)))
        merges = [(left, right) for left, right in splits if left in own and right in own]
        model = _built(models.BPE, {token: index for index, token in enumerate(tokens)}, merges, **options)
    steps = source.character_map()
    tokenizer = _spaced(model, [*steps, _single_spaces()] if steps else [])
    source.finish(tokenizer, (), **BART | {"mask": AddedToken("<mask>", normalized=True, lstrip=True, special=True)})
    last = bool(settings.get("legacy_behaviour"))
    return _multilingual(settings, tokenizer, code, "eng_Latn", "forced_bos_token_id", last=last)


def _fairseq_unigram(settings: Settings, codes: list[str], spaces: str, *, words: bool) -> Tokenizer:
    source = Source(settings, "sentencepiece.bpe.model")
    first = [(settings.token(*entry), 0.0) for entry in FAIRSEQ.items()]
    model = _built(models.Unigram, source.pieces(first, 3, [*codes, settings.token("mask", "<mask>")]), 3)
    steps = [*source.character_map(), normalizers.Strip(left=False, right=True), _single_spaces(spaces)]
    mask = AddedToken("<mask>", lstrip=True, special=True)
    return source.finish(_spaced(model, steps, words=words), codes, **BART | {"mask": mask})


def _spaced(model: models.Model, steps: list[normalizers.Normalizer], *, words: bool = False) -> Tokenizer:
    """A tokenizer that marks spaces as SentencePiece does. With `words`, any run of white space is one."""
    tokenizer, marks = Tokenizer(model), pre_tokenizers.Metaspace()
    if steps:
        tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), marks]) if words else marks
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


def _single_spaces(replacement: str = " ") -> normalizers.Normalizer:
    return normalizers.Replace(Regex(" {2,}"), replacement)


def _end(settings: Settings, tokenizer: Tokenizer) -> int:
    return settings.token_id(tokenizer, "eos", "</s>")


def _text(settings: Settings, tokenizer: Tokenizer, before: Sequence[int], after: Sequence[int]) -> Text:
    # transformers ignores the setting for BPE, where it would remove spaces that the model wrote.
    clean_up = settings.clean_up and not isinstance(tokenizer.model, models.BPE)
    return {TOKENIZER: tokenizer.to_str()}, TextFormat(tuple(map(int, before)), tuple(map(int, after)), clean_up)


def _multilingual(settings: Settings, tokenizer: Tokenizer, code: str, usual: str, setting: str, *, last: bool) -> Text:
    """`code` matches a language's token, which comes `last` in a source or else first."""
    end, default = _end(settings, tokenizer), settings.get("src_lang") or usual
    files, text = _text(settings, tokenizer, [] if last else [LANGUAGE], [end, LANGUAGE] if last else [end])
    added = sorted(tokenizer.get_added_tokens_decoder().items())
    codes = {
        token.content: index for index, token in added if re.fullmatch(f"{code}|{re.escape(default)}", token.content)
    }
    if not codes:
        raise SeqdraftError(f"The tokenizer of {settings.checkpoint.name} has no language codes. Save it again.")
    source = default if default in codes else None
    return files, replace(text, languages=codes, source_language=source, target_language_setting=setting)


def _built(make: Any, *arguments: Any, **options: Any) -> Any:
    try:
        return make(*arguments, **options)
    except Exception as error:  # tokenizers raises the bare class
        raise ValueError(error) from error
