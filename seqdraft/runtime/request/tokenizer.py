"""Between text and token ids, as the checkpoint's own tokenizer would go."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any
from zipfile import BadZipFile

from tokenizers import Tokenizer

from seqdraft.bundle.folder import (
    SOURCE_PIECES,
    TARGET_PIECES,
    TARGET_TOKENIZER,
    TOKENIZER,
    TOKENIZER_ARCHIVE,
    Bundle,
    damaged,
)
from seqdraft.bundle.manifest import LANGUAGE
from seqdraft.bundle.through_transformers import load_tokenizer
from seqdraft.errors import Option, OptionError
from seqdraft.runtime.request.long_texts import encode_start
from seqdraft.runtime.request.sentencepieces import Bytes, MarianPieces, Pieces, SentencePieces, TokenTable
from seqdraft.runtime.request.transformers_tokenizer import TransformersTokenizer
from seqdraft.runtime.search.rules import Ids

# transformers' clean_up_tokenization_spaces, in its order.
TIDIED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
OWN_CHOICE = "auto"  # as tgt_lang: name no language, and let the model write whichever it will


class Text:
    def __init__(self, bundle: Bundle) -> None:
        self.format = bundle.manifest.text
        self._source, self._target = _, target = _open(bundle)
        self.shared = self._source is self._target  # a text has the same ids on both sides
        self._languages = set(self.format.languages.values())
        self._configured = bundle.manifest.generation.get(self.format.target_language_setting)
        architecture = bundle.manifest.architecture
        self._sizes = architecture.encoder.vocab_size, architecture.decoder.vocab_size

        @cache
        def starts_word(token: int) -> bool:
            piece = target.id_to_token(token) or ""
            return not piece[:1].isalnum() or piece[0] == "Ġ"  # "Ġ" is a space in byte-level BPE

        self.starts_word = starts_word

    def vocabularies(self) -> list[dict[str, int]]:
        return [tokenizer.get_vocab() for tokenizer in (self._source, self._target)]

    def language(self, option: str, code: str | None) -> int | None:
        """A language's token, for the option `src_lang` or `tgt_lang`."""
        languages = self.format.languages
        if option == "tgt_lang" and code == OWN_CHOICE:
            return None
        if code is not None and not languages:
            raise OptionError(
                Option(option), " applies only to multilingual models, and this one has no language codes."
            )
        if code is not None and (not isinstance(code, str) or code not in languages):
            raise OptionError(Option(option, code), f" is not a language of this model. Try {self._codes(str(code))}.")
        return None if code is None else languages[code]

    def template(self, src_lang: str | None, tgt_lang: str | None = None) -> tuple[Ids, Ids]:
        """The special tokens before and after a source."""
        before, after = self.format.before, self.format.after
        if (
            self.format.target_language_setting == "source"
            and (target := self.language("tgt_lang", tgt_lang)) is not None
        ):
            before = (target, *before)
        if LANGUAGE not in before + after:
            if src_lang is not None:
                raise OptionError(
                    Option("src_lang"), " applies only to models that are told the source's language. Leave it out."
                )
            return before, after
        if (token := self.language("src_lang", self.format.source_language if src_lang is None else src_lang)) is None:
            raise OptionError("This model is multilingual. Name the source's language with ", Option("src_lang"), ".")
        return (
            tuple(token if part == LANGUAGE else part for part in before),
            tuple(token if part == LANGUAGE else part for part in after),
        )

    def target_settings(self, tgt_lang: str | None) -> dict[str, int]:
        """The generation settings that choose a target language."""
        token, setting = self.language("tgt_lang", tgt_lang), self.format.target_language_setting
        return {} if token is None or setting == "source" else {setting: token}

    def check_target(self, source: Ids, options: Mapping[str, Any]) -> None:
        """A multilingual model that is not told which language to write picks one by chance."""
        setting, code = self.format.target_language_setting, options.get("tgt_lang")
        if setting == "source":
            named = [token for token in source[:2] if token in self._languages]
            if (token := self.language("tgt_lang", code)) is not None and named != [token]:
                raise OptionError(
                    Option("tgt_lang"),
                    " cannot be combined with a source that is token ids or has its own >>code<<. Leave it out.",
                )
            chosen = bool(named)
        else:
            chosen = setting in options or (isinstance(self._configured, int) and self._configured in self._languages)
        if len(self._languages) > 1 and code is None and not chosen:
            raise OptionError(
                "This model is multilingual. Name the output's language with ",
                Option("tgt_lang"),
                f": {self._codes()}. If it needs none, give {OWN_CHOICE!r}.",
            )

    def encode(self, text: str, enough: int, *, target: bool = False) -> tuple[Ids, bool]:
        """Ids without special tokens, and whether that is all of them. Of a huge text, only `enough` are sure."""
        tokenizer = self._target if target else self._source
        ids, complete = encode_start(
            lambda part: tokenizer.encode(part, add_special_tokens=False).ids,
            text,
            enough,
            lambda: (token.content for token in tokenizer.get_added_tokens_decoder().values()),
        )
        if (unknown := self.format.unknown) is not None:
            ids = [token if token < self._sizes[target] else unknown for token in ids]
        if self.format.scheme == "bytes" and not target and tuple(ids[-1:]) == self.format.after:
            ids.pop()  # ByT5's tokenizer never doubles the end token
        return tuple(ids), complete

    def count_unknown(self, ids: Sequence[int], *, target: bool) -> int:
        """How many ids stand for no text: the unknown token, and any that lie past the tokenizer's vocabulary."""
        tokenizer = self._target if target else self._source
        unknown = None, getattr(tokenizer.model, "unk_token", None) or self.format.unknown_token
        return sum(tokenizer.id_to_token(token) in unknown for token in ids)

    def decode_source(self, ids: Sequence[int]) -> str:
        return str(self._source.decode(list(ids)))

    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str:
        return self._tidy(self._target.decode(list(ids), skip_special_tokens=not special_tokens))

    def spelt(self, ids: Sequence[int]) -> str:
        """The text with its special tokens and before tidying, which is what stop strings are matched against."""
        return str(self._target.decode(list(ids), skip_special_tokens=False))

    def settled(self, ids: Sequence[int]) -> str:
        """The start of an unfinished output's text that no later token can change."""
        text = self._target.decode(list(ids)).rstrip("\N{REPLACEMENT CHARACTER}").rstrip()
        if self.format.scheme == "transformers":  # it may join or tidy in any way, so the last two words wait
            text = " ".join(text.split(" ")[:-2]).rstrip()
        end = len(text)
        while self.format.clean_up_spaces and " " in text[max(0, end - 3) : end]:
            end -= 1  # a space this near the end may yet be tidied away
        return self._tidy(text[:end])

    def _codes(self, like: str = "") -> str:
        codes = list(self.format.languages)
        near = [code for code in codes if code.lower().startswith(like.lower().strip(">_")[:2])] or codes
        return ", ".join(near[:12]) + (f" and {len(near) - 12} more" if len(near) > 12 else "")

    def _tidy(self, text: str) -> str:
        for pattern in TIDIED if self.format.clean_up_spaces else ():
            text = text.replace(pattern, pattern.strip())
        return text


def _open(bundle: Bundle) -> tuple[Tokenizer | TokenTable, Tokenizer | TokenTable]:
    """The source's tokenizer and the target's, which may be one object."""
    scheme, source = bundle.manifest.text.scheme, _load(bundle, TOKENIZER)
    target = _load(bundle, TARGET_TOKENIZER) if TARGET_TOKENIZER in bundle.manifest.files else source
    if scheme == "tokenizers":
        return source, target
    if scheme == "transformers":
        loaded = _load_archive(bundle)
        return TransformersTokenizer(source, loaded, target=False), TransformersTokenizer(target, loaded, target=True)
    if scheme == "marian":
        ours, theirs = _load_pieces(bundle, SOURCE_PIECES), _load_pieces(bundle, TARGET_PIECES)
        # With one vocabulary, transformers joins even the output's pieces with the source's model.
        return MarianPieces(source, ours, ours), MarianPieces(target, theirs, ours if target is source else theirs)
    if scheme == "bytes":
        both: Pieces = Bytes(source)
    else:
        both = SentencePieces(source, model := _load_pieces(bundle, SOURCE_PIECES), model)
    return both, both


def _load_archive(bundle: Bundle) -> Any:
    try:
        return load_tokenizer((bundle.path / TOKENIZER_ARCHIVE).read_bytes(), str(bundle.path))
    except (OSError, BadZipFile) as error:
        raise damaged(bundle.path, f"{TOKENIZER_ARCHIVE} cannot be read ({error})") from error


def _load_pieces(bundle: Bundle, name: str) -> Any:
    from sentencepiece import SentencePieceProcessor

    try:
        return SentencePieceProcessor(model_proto=(bundle.path / name).read_bytes())
    except (OSError, RuntimeError) as error:
        raise damaged(bundle.path, f"{name} cannot be read ({error})") from error


def _load(bundle: Bundle, name: str) -> Tokenizer:
    try:
        return Tokenizer.from_file(str(bundle.path / name))
    except Exception as error:  # tokenizers raises the bare class
        raise damaged(bundle.path, f"{name} cannot be read ({error})") from error
