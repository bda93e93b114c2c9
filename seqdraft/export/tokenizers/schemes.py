"""One of transformers' tokenizers as a bundle's files, in the scheme that runs it with the least to import."""

import json
from collections.abc import Mapping
from typing import Any, Literal

from msgspec.structs import replace
from tokenizers import AddedToken, Tokenizer, models

from seqdraft.bundle.folder import SOURCE_PIECES, TARGET_PIECES, TARGET_TOKENIZER, TOKENIZER, TOKENIZER_ARCHIVE
from seqdraft.bundle.manifest import LANGUAGE, TextFormat
from seqdraft.export.tokenizers.files import archived

StoredTokenizer = tuple[Mapping[str, str | bytes], TextFormat]  # the bundle's files by name, and their format

# An id that no vocabulary has, used to see which special tokens a tokenizer puts around a source.
SOURCE = (1 << 31) - 1
# The classes that transformers runs in Python and that the runtime has its own form of, with their models' files.
PIECES: dict[str, tuple[Literal["marian", "m2m100", "bytes"], dict[str, str]]] = {
    "MarianTokenizer": ("marian", {SOURCE_PIECES: "source.spm", TARGET_PIECES: "target.spm"}),
    "M2M100Tokenizer": ("m2m100", {SOURCE_PIECES: "sentencepiece.bpe.model"}),
    "ByT5Tokenizer": ("bytes", {}),
}
STARTS_WITH_LANGUAGE = ("MBartTokenizer", "PLBartTokenizer")  # the other classes' models write it second


def store(tokenizer: Any, files: Mapping[str, bytes]) -> StoredTokenizer:
    """`files` are those that `tokenizer` was loaded from."""
    template = _template(tokenizer)
    languages = _languages(tokenizer)
    text = TextFormat(
        clean_up_spaces=bool(tokenizer.clean_up_tokenization_spaces),
        unknown_token=str(tokenizer.unk_token or "<unk>"),
        languages=languages,
        source_language=next((code for code, token in languages.items() if token in template), None),
    )
    if languages:  # a saved language that the vocabulary lacks shows as the unknown token
        template = [LANGUAGE if token in (*languages.values(), tokenizer.unk_token_id) else token for token in template]
    if (name := type(tokenizer).__name__) in STARTS_WITH_LANGUAGE:
        text = replace(text, target_language_setting="decoder_start_token_id")
    elif name == "MarianTokenizer":
        text = replace(text, target_language_setting="source")
    place = template.index(SOURCE)
    text = replace(text, before=tuple(template[:place]), after=tuple(template[place + 1 :]))
    if saved := _serialised(tokenizer):
        # transformers does not tidy after BPE, where that would remove spaces that the model wrote.
        tidied = text.clean_up_spaces and not isinstance(tokenizer.backend_tokenizer.model, models.BPE)
        return {TOKENIZER: saved}, replace(text, clean_up_spaces=tidied)
    stored: dict[str, str | bytes] = {TOKENIZER: _table(tokenizer)}
    unusual = tokenizer.split_special_tokens or getattr(tokenizer, "sp_model_kwargs", None)
    if name not in PIECES or unusual or any(token.single_word for token in tokenizer.added_tokens_decoder.values()):
        return stored | {TOKENIZER_ARCHIVE: archived(files)}, replace(
            text, scheme="transformers", clean_up_spaces=False
        )
    scheme, pieces = PIECES[name]
    if getattr(tokenizer, "separate_vocabs", False):
        stored[TARGET_TOKENIZER] = _table(tokenizer, json.loads(files["target_vocab.json"]))
    return stored | {ours: files[theirs] for ours, theirs in pieces.items()}, replace(text, scheme=scheme)


def _template(tokenizer: Any) -> list[int]:
    if not tokenizer.is_fast:
        return list(tokenizer.build_inputs_with_special_tokens([SOURCE]))
    # A Trainer saves whatever padding and truncation its last batch used.
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.backend_tokenizer.no_truncation()
    return tokenizer.backend_tokenizer.post_process(Tokenizer(models.WordLevel({"a": SOURCE})).encode("a")).ids


def _languages(tokenizer: Any) -> dict[str, int]:
    """A multilingual tokenizer's codes: those of its class, and every added token that has no other role."""
    if type(tokenizer).__name__ == "MarianTokenizer":
        tokens = sorted(tokenizer.get_vocab().items())
        return {token[2:-2]: index for token, index in tokens if token.startswith(">>") and token.endswith("<<")}
    if not hasattr(tokenizer, "set_src_lang_special_tokens"):
        return {}
    roles = {str(getattr(tokenizer, role)) for role in tokenizer.SPECIAL_TOKENS_ATTRIBUTES}
    added = {token.content: index for index, token in sorted(tokenizer.added_tokens_decoder.items())}
    listed = getattr(tokenizer, "lang_code_to_id", {})
    return {
        token.removeprefix("__").removesuffix("__"): index  # M2M-100 spells the code de as __de__
        for token, index in (added | listed).items()
        if token not in roles and index != tokenizer.unk_token_id
    }


def _serialised(tokenizer: Any) -> str | None:
    """As a tokenizer.json, where that says all that the tokenizer does."""
    if not tokenizer.is_fast or tokenizer.split_special_tokens:
        return None
    try:
        return str(tokenizer.backend_tokenizer.to_str())
    except Exception:  # tokenizers raises the bare class for a step that is written in Python
        return None


def _table(tokenizer: Any, target: Mapping[str, int] | None = None) -> str:
    """A tokenizer.json that holds only the vocabulary and the added tokens, or else a separate `target` one."""
    added, special = tokenizer.added_tokens_decoder, set(tokenizer.all_special_tokens)
    if target is None:
        vocabulary = tokenizer.get_vocab() | getattr(tokenizer, "lang_token_to_id", {})
        ids = {token: index for token, index in vocabulary.items() if index not in added}
        ids |= {token.content: index for index, token in added.items()}
    else:  # the added tokens' ids are the source's
        ids = dict(target)
    table = Tokenizer(models.WordLevel(ids, unk_token=str(tokenizer.unk_token or "<unk>")))
    table.add_tokens(
        [
            AddedToken(token.content, lstrip=token.lstrip, rstrip=token.rstrip, special=token.content in special)
            for token in added.values()
            if token.content in ids
        ]
    )
    return table.to_str()
