"""Between text and token ids, as the checkpoint's own tokenizer would go."""

from collections.abc import Sequence
from functools import cache

from tokenizers import Tokenizer

from seqdraft.bundle import LANGUAGE, TARGET_TOKENIZER, TOKENIZER, Bundle, damaged
from seqdraft.errors import OptionError
from seqdraft.runtime.rules import Ids

# transformers' clean_up_tokenization_spaces, in its order.
TIDIED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
COUNTED = 200_000  # characters of a line that are always tokenised, so that an error can give its length


class Text:
    def __init__(self, bundle: Bundle) -> None:
        self.format = bundle.manifest.text
        self._source = _load(bundle, TOKENIZER)
        self.shared = TARGET_TOKENIZER not in bundle.manifest.files
        self._target = target = self._source if self.shared else _load(bundle, TARGET_TOKENIZER)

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
        if code is not None and not languages:
            raise OptionError(f"{option} applies only to multilingual models, and this one has no language codes.")
        if code is not None and (not isinstance(code, str) or code not in languages):
            near = [known for known in languages if known.lower().startswith(str(code).lower()[:2])]
            raise OptionError(
                f"{option}={code!r} is not a language of this model. Try {', '.join((near or list(languages))[:12])}."
            )
        return None if code is None else languages[code]

    def template(self, src_lang: str | None) -> tuple[Ids, Ids]:
        """The special tokens before and after a source."""
        token = self.language("src_lang", src_lang or self.format.source_language)
        before, after = self.format.before, self.format.after
        if token is None:
            if LANGUAGE in before + after:
                raise OptionError("This model is multilingual. Name the source's language with src_lang.")
            return before, after
        return (
            tuple(token if part == LANGUAGE else part for part in before),
            tuple(token if part == LANGUAGE else part for part in after),
        )

    def encode(self, text: str, enough: int, *, target: bool = False) -> tuple[Ids, bool]:
        """Ids without special tokens, and whether that is all of them.

        Of a huge text, only a start is read: far more than `enough` tokens, so that the cut changes none
        of those.
        """
        tokenizer, size = self._target if target else self._source, COUNTED
        while True:
            ids = tokenizer.encode(text[:size], add_special_tokens=False).ids
            if size >= len(text) or len(ids) > 2 * enough + 256:
                return tuple(ids), size >= len(text)
            size *= 8

    def decode_source(self, ids: Sequence[int]) -> str:
        return str(self._source.decode(list(ids)))

    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str:
        return self._tidy(self._target.decode(list(ids), skip_special_tokens=not special_tokens))

    def settled(self, ids: Sequence[int]) -> str:
        """The start of an unfinished output's text that no later token can change."""
        text = self._target.decode(list(ids)).rstrip("\N{REPLACEMENT CHARACTER}").rstrip()
        end = len(text)
        while self.format.clean_up_spaces and " " in text[max(0, end - 3) : end]:
            end -= 1  # a space this near the end may yet be tidied away
        return self._tidy(text[:end])

    def _tidy(self, text: str) -> str:
        for pattern in TIDIED if self.format.clean_up_spaces else ():
            text = text.replace(pattern, pattern.strip())
        return text


def _load(bundle: Bundle, name: str) -> Tokenizer:
    try:
        return Tokenizer.from_file(str(bundle.path / name))
    except Exception as error:  # tokenizers raises the bare class
        raise damaged(bundle.path, f"{name} cannot be read ({error})") from error
