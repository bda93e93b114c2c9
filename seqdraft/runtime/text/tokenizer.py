"""Converting between text and token ids, with the same results as the checkpoint's own tokenizer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any
from weakref import WeakValueDictionary
from zipfile import BadZipFile

from tokenizers import Tokenizer

from seqdraft.bundle import folder
from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.manifest import LANGUAGE
from seqdraft.bundle.through_transformers import load_tokenizer
from seqdraft.errors import Option, OptionError
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.text.other_tokenizers import (
    Bytes,
    MarianPieces,
    Pieces,
    SentencePieces,
    TokenTable,
    TransformersTokenizer,
)
from seqdraft.runtime.text.unknown_letters import UnknownLetters, UnknownTokens, contexts, matches

# transformers' clean_up_tokenization_spaces, in its order.
CLEAN_UP_PATTERNS = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
OWN_CHOICE = "auto"  # as tgt_lang: name no language, and let the model write whichever it will
# If this many characters of a text already give far more tokens than the limit, the rest is not tokenised.
FIRST_CHARACTERS = 200_000


class _LoadedTokenizers(dict[str, Tokenizer]):
    """Tokenizers by file. A tokenizer takes tens of megabytes, so a forked child reuses its parent's."""


_LOADED: WeakValueDictionary[Bundle, _LoadedTokenizers] = WeakValueDictionary()


class Text:
    def __init__(self, bundle: Bundle) -> None:
        self.format = bundle.manifest.text
        self._loaded = _LOADED.setdefault(bundle, _LoadedTokenizers())
        self._source, self._target = _, target = _open(bundle, self._loaded)
        self.shared = self._source is self._target  # a text has the same ids on both sides
        self._languages = set(self.format.languages.values())
        self._configured = bundle.manifest.generation.get(self.format.target_language_setting)
        self._unknown_source, self._unknown_target = (
            UnknownTokens(each, getattr(each.model, "unk_token", None) or self.format.unknown_token)
            for each in (self._source, target)
        )
        architecture = bundle.manifest.architecture
        self._sizes = architecture.encoder.vocab_size, architecture.decoder.vocab_size

        @cache
        def starts_word(token: int) -> bool:
            piece = target.id_to_token(token) or ""
            return not piece[:1].isalnum() or piece[0] == "Ġ"  # "Ġ" is a space in byte-level BPE

        self.starts_word, self.prefix_ids = starts_word, lru_cache(64)(self._prefix_ids)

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

    @property
    def reads_language(self) -> bool:
        """Whether the model is told the source's language."""
        return LANGUAGE in self.format.before + self.format.after

    def template(self, src_lang: str | None, tgt_lang: str | None = None) -> tuple[Ids, Ids]:
        """The special tokens before and after a source."""
        before, after = self.format.before, self.format.after
        target = self.language("tgt_lang", tgt_lang) if self.format.target_language_setting == "source" else None
        if target is not None:
            before = (target, *before)
        if not self.reads_language:
            if src_lang is not None:
                raise OptionError(
                    Option("src_lang"), " applies only to models that are told the source's language. Leave it out."
                )
            return before, after
        if (token := self.language("src_lang", self.format.source_language if src_lang is None else src_lang)) is None:
            raise OptionError("This model is multilingual. Name the source's language with ", Option("src_lang"), ".")
        before, after = (tuple(token if part == LANGUAGE else part for part in side) for side in (before, after))
        return before, after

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
        """-> ids without special tokens, and whether they are complete.

        For a huge text, only `enough` ids are certain.
        """
        tokenizer = self._target if target else self._source
        ids, complete = (
            tokenizer.encode(text[:FIRST_CHARACTERS], add_special_tokens=False).ids,
            len(text) <= FIRST_CHARACTERS,
        )
        if not complete and len(ids) <= 2 * enough + 256:  # cutting a text changes only the tokens near the cut
            ids, complete = tokenizer.encode(text, add_special_tokens=False).ids, True
        if (unknown := self.format.unknown) is not None:
            ids = [token if token < self._sizes[target] else unknown for token in ids]
        if self.format.scheme == "bytes" and not target and tuple(ids[-1:]) == self.format.after:
            ids.pop()  # ByT5's tokenizer never doubles the end token
        return tuple(ids), complete

    def count_unknown(self, ids: Sequence[int], *, target: bool) -> int:
        """How many ids stand for no text: the unknown token, and any that lie past the tokenizer's vocabulary."""
        return (self._unknown_target if target else self._unknown_source).count(ids)

    def lacking(self, text: str, most_words: int, *, target: bool = False) -> list[UnknownLetters]:
        """The letters of a text's first words that become unknown tokens."""
        unknown = self._unknown_target if target else self._unknown_source
        return unknown.lacking(text, lambda word: self.encode(word, len(word), target=target)[0], most_words)

    def restored(self, ids: Sequence[int], lacking: Sequence[UnknownLetters]) -> tuple[str, list[int]]:
        """An output's text with `lacking` letters for its unknown tokens, and the index of each that was used."""
        text, used = self._restored(ids, lacking, finished=True)
        return self._clean_up_spaces(text), used

    def decode_source(self, ids: Sequence[int]) -> str:
        return str(self._source.decode(list(ids)))

    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str:
        return self._clean_up_spaces(self._target.decode(list(ids), skip_special_tokens=not special_tokens))

    def decode_with_specials(self, ids: Sequence[int]) -> str:
        """The text with its special tokens and without cleaning up spaces, for matching stop strings."""
        return str(self._target.decode(list(ids), skip_special_tokens=False))

    def settled(self, ids: Sequence[int], lacking: Sequence[UnknownLetters] = ()) -> str:
        """The start of an unfinished output's text that no later token can change."""
        text = self._restored(ids, lacking, finished=False)[0].rstrip("\N{REPLACEMENT CHARACTER}").rstrip()
        # This tokenizer may join tokens or clean up spaces in any way, so the last two words are held back.
        if self.format.scheme == "transformers":
            text = " ".join(text.split(" ")[:-2]).rstrip()
        end = len(text)
        while self.format.clean_up_spaces and " " in text[max(0, end - 3) : end]:
            end -= 1  # a space this near the end may yet be removed by clean_up_tokenization_spaces
        return self._clean_up_spaces(text[:end])

    def _prefix_ids(self, prefix: str) -> Ids | None:
        """A task prefix's tokens, if a word after it has the same tokens as at the start of a text."""
        own, whole, word = (self.encode(text, len(text))[0] for text in (prefix.rstrip(), prefix + "The", "The"))
        return own if prefix[-1].isspace() and whole == own + word else None

    def _restored(
        self, ids: Sequence[int], lacking: Sequence[UnknownLetters], *, finished: bool
    ) -> tuple[str, list[int]]:
        places = self._unknown_target.places(ids) if lacking else []
        texts = self._unknown_target.split(ids, places) if places else []
        if len(texts) != len(places) + 1:
            return self._target.decode(list(ids)), []
        written = list(contexts(texts))
        # The word may still grow, and then match a different source word.
        if not finished and len(written[-1].after) >= len(texts[-1]):
            ids, written = ids[: places[-1]], written[:-1]
        found = zip(places, matches(written, lacking), strict=False)
        used = {place: index for place, index in found if index is not None}
        letters = [*(lacking[index].letters for index in used.values()), ""]
        texts = self._unknown_target.split(ids, list(used))
        return "".join(text + each for text, each in zip(texts, letters, strict=True)), list(used.values())

    def _codes(self, like: str = "") -> str:
        codes = list(self.format.languages)
        near = [code for code in codes if code.lower().startswith(like.lower().strip(">_")[:2])] or codes
        return ", ".join(near[:12]) + (f" and {len(near) - 12} more" if len(near) > 12 else "")

    def _clean_up_spaces(self, text: str) -> str:
        for pattern in CLEAN_UP_PATTERNS if self.format.clean_up_spaces else ():
            text = text.replace(pattern, pattern.strip())
        return text


def _open(bundle: Bundle, loaded: _LoadedTokenizers) -> tuple[Tokenizer | TokenTable, Tokenizer | TokenTable]:
    """The source's tokenizer and the target's, which may be one object."""
    scheme, source = bundle.manifest.text.scheme, _load(bundle, folder.TOKENIZER, loaded)
    target = _load(bundle, folder.TARGET_TOKENIZER, loaded) if folder.TARGET_TOKENIZER in bundle.folder else source
    if scheme == "tokenizers":
        return source, target
    if scheme == "transformers":
        with _reading(bundle, folder.TOKENIZER_ARCHIVE, OSError, BadZipFile) as contents:
            own = load_tokenizer(contents, str(bundle.path))
        return TransformersTokenizer(source, own, target=False), TransformersTokenizer(target, own, target=True)
    if scheme == "marian":
        ours, theirs = _load_pieces(bundle, folder.SOURCE_PIECES), _load_pieces(bundle, folder.TARGET_PIECES)
        # With one vocabulary, transformers joins even the output's pieces with the source's model.
        return MarianPieces(source, ours, ours), MarianPieces(target, theirs, ours if target is source else theirs)
    if scheme == "bytes":
        both: Pieces = Bytes(source)
    else:
        both = SentencePieces(source, model := _load_pieces(bundle, folder.SOURCE_PIECES), model)
    return both, both


@contextmanager
def _reading(bundle: Bundle, name: str, *errors: type[Exception]) -> Iterator[bytes]:
    contents = bundle.folder.contents(name)
    try:
        yield contents
    except errors as error:
        raise folder.damaged(bundle.path, f"{name} cannot be read ({error})") from error


def _load_pieces(bundle: Bundle, name: str) -> Any:
    from sentencepiece import SentencePieceProcessor

    with _reading(bundle, name, OSError, RuntimeError) as contents:
        return SentencePieceProcessor(model_proto=contents)


def _load(bundle: Bundle, name: str, loaded: _LoadedTokenizers) -> Tokenizer:
    if name not in loaded:
        with _reading(bundle, name, Exception) as contents:  # tokenizers raises the bare class
            loaded[name] = Tokenizer.from_buffer(contents)
    return loaded[name]
