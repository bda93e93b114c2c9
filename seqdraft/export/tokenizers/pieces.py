"""The tokenizers that transformers runs in Python: SentencePiece with a vocabulary apart, and ByT5's bytes.

Their tokenizer.json holds only the vocabulary and the added tokens. `runtime/pieces.py` splits the text.
"""

from collections.abc import Iterable, Mapping

from tokenizers import AddedToken, Tokenizer, models

from seqdraft.bundle.folder import SOURCE_PIECES, TARGET_PIECES, TARGET_TOKENIZER, TOKENIZER
from seqdraft.bundle.manifest import LANGUAGE, TextFormat
from seqdraft.errors import SeqdraftError
from seqdraft.export.tokenizers import languages
from seqdraft.export.tokenizers.settings import Settings, Text, special

USUAL = {"pad": "<pad>", "eos": "</s>", "unk": "<unk>"}


def marian(settings: Settings) -> Text:
    vocabulary, specials = settings.vocabulary("vocab.json"), settings.special_tokens(**USUAL)
    source = _vocabulary(settings, vocabulary, settings.added_tokens(), specials)
    files: dict[str, str | bytes] = {TOKENIZER: source.to_str()}
    if settings.get("separate_vocabs"):  # the recorded ids of added tokens are the source's
        target = _vocabulary(settings, settings.vocabulary("target_vocab.json"), {}, specials)
        files[TARGET_TOKENIZER] = target.to_str()
    files[SOURCE_PIECES] = settings.sentencepiece("source.spm").SerializeToString()
    files[TARGET_PIECES] = settings.sentencepiece("target.spm").SerializeToString()
    tokens = source.get_vocab().items()
    codes = {token[2:-2]: index for token, index in sorted(tokens) if token.startswith(">>") and token.endswith("<<")}
    return files, TextFormat(
        after=(settings.token_id(source, "eos", "</s>"),),
        clean_up_spaces=settings.clean_up,
        languages=codes,
        target_language_setting="source",
        scheme="marian",
    )


def m2m100(settings: Settings) -> Text:
    if (listed := languages.M2M100.get(settings.get("language_codes", "m2m100"))) is None:
        raise settings.unsupported("language_codes")
    vocabulary = settings.vocabulary("vocab.json")
    codes = {code: len(vocabulary) + index for index, code in enumerate(listed.split())}
    vocabulary |= {f"__{code}__": index for code, index in codes.items()}
    specials = settings.special_tokens(**USUAL, bos="<s>", sep="</s>")
    tokenizer = _vocabulary(settings, vocabulary, settings.added_tokens(), specials)
    model = settings.sentencepiece("sentencepiece.bpe.model").SerializeToString()
    return {TOKENIZER: tokenizer.to_str(), SOURCE_PIECES: model}, TextFormat(
        before=(LANGUAGE,),
        after=(settings.token_id(tokenizer, "eos", "</s>"),),
        clean_up_spaces=settings.clean_up,
        languages=codes,
        source_language=settings.get("src_lang") or "en",
        scheme="m2m100",
    )


def byt5(settings: Settings) -> Text:
    defaults = {role: AddedToken(token, lstrip=True, rstrip=True, special=True) for role, token in USUAL.items()}
    specials = settings.special_tokens(**defaults)
    if not any("extra_id" in token.content for token in specials):
        specials += [special(f"<extra_id_{index}>") for index in range(settings.get("extra_ids", 125))]
    # Each byte is spelt as the character of that number.
    tokens = [*(settings.token(*entry) for entry in USUAL.items()), *map(chr, range(256))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = _vocabulary(settings, vocabulary, settings.added_tokens(), specials)
    return {TOKENIZER: tokenizer.to_str()}, TextFormat(after=(1,), clean_up_spaces=settings.clean_up, scheme="bytes")


def _vocabulary(
    settings: Settings, vocabulary: Mapping[str, int], added: Mapping[int, AddedToken], specials: Iterable[AddedToken]
) -> Tokenizer:
    """A table of tokens, with `added` at their recorded ids and any other special token at the end."""
    ids = {token: index for token, index in vocabulary.items() if index not in added}
    ids |= {token.content: index for index, token in added.items()}
    tokens = {token.content: token for token in added.values()}
    for token in specials:
        ids.setdefault(token.content, len(ids))
        tokens.setdefault(token.content, token).special = True
    for token in (token for token in tokens.values() if token.single_word):
        raise SeqdraftError(
            f"The tokenizer of {settings.checkpoint.name} adds {token.content!r} with single_word set, which "
            "seqdraft does not implement for this class. Add the token without it."
        )
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token=settings.token("unk", "<unk>")))
    tokenizer.add_tokens(list(tokens.values()))
    return tokenizer
