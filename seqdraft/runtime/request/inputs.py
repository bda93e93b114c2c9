"""From what a caller passes to the token ids that a row starts with."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from seqdraft.bundle.manifest import Manifest
from seqdraft.errors import InputError, Option, OptionError
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.settings.options import whole_number
from seqdraft.runtime.text.tokenizer import Text

Item = str | Sequence[int]  # a text, or its token ids
INVISIBLE = re.compile(r"[\s\u200b-\u200f\u2060\ufeff]*")
MAX_CHARACTERS = 10_000_000  # the limit for one text. Tokenising takes about a hundred bytes of memory a character.


class Tokenised(NamedTuple):
    ids: Ids
    truncated: bool


def listed(items: Any, name: str) -> tuple[list[Any], bool]:
    """The inputs as a list, and whether the caller passed a single input: a string, or a flat sequence of ids."""
    items = items.tolist() if hasattr(items, "tolist") else items
    if isinstance(items, str):
        return [items], True
    if isinstance(items, Mapping) and "input_ids" in items:
        return _unmasked(items["input_ids"], items.get("attention_mask"))
    if items is None:
        raise OptionError(Option(name), " must be a string, a list of strings or token ids, but it is None.")
    if isinstance(items, bytes | bytearray | Mapping) or not isinstance(items, Iterable):
        raise OptionError(
            Option(name), f" must be a string, a list of strings or token ids, not {type(items).__name__}."
        )
    items = list(items)
    single = bool(items) and all(hasattr(item, "__index__") and not hasattr(item, "__len__") for item in items)
    return [items] if single else items, single


def sources_of(texts: Any, name: str, options: dict[str, Any]) -> tuple[list[Any], bool]:
    """Like `listed`, but also pops `input_ids` and `attention_mask` from `options`, as in `generate(**batch)`."""
    ids, mask = options.pop("input_ids", None), options.pop("attention_mask", None)
    if ids is not None and texts is not None:
        raise OptionError(Option("input_ids"), " cannot be combined with ", Option(name), ". Give one of them.")
    return listed(texts, name) if ids is None and mask is None else _unmasked(texts if ids is None else ids, mask)


def is_blank(item: Any) -> bool:
    return isinstance(item, str) and INVISIBLE.fullmatch(item) is not None


def _unmasked(ids: Any, mask: Any) -> tuple[list[Any], bool]:
    rows, single = listed(ids, "input_ids")
    if mask is None:
        return rows, single
    masks = listed(mask, "attention_mask")[0]
    try:
        if any(isinstance(row, str) for row in rows):
            raise TypeError
        return [
            [token for token, kept in zip(row, flags, strict=True) if kept]
            for row, flags in zip(rows, masks, strict=True)
        ], single
    except (TypeError, ValueError) as error:
        raise OptionError(
            Option("attention_mask"), " needs token ids of its own shape. Pass both, or neither."
        ) from error


def one_each(value: Any, name: str, count: int) -> list[Any]:
    """An option that is one text for every input, or a list with a text or None for each."""
    items, single = ([None], True) if value is None else listed(value, name)
    if not items and count == 1:  # no ids, for the one input
        return [None]
    if not single and len(items) != count:
        raise OptionError(Option(name), f" has {len(items)} entries for {count} inputs. Give one, or one for each.")
    return items * count if single else items


class Reader:
    """Tokenises one call's inputs and checks them against the model's limits."""

    def __init__(
        self,
        text: Text,
        manifest: Manifest,
        limit: int,
        prefix: str | None,
        truncate: int | None,
        src_lang: str | None,
        tgt_lang: str | None = None,
    ) -> None:
        """With no `prefix`, texts take the bundle's."""
        if not isinstance(prefix, str | None):
            raise OptionError(Option("prefix"), f" must be a string, not {type(prefix).__name__}.")
        self._text, self._manifest, self._limit, self._prefix_given = text, manifest, limit, bool(prefix)
        self.prefix = manifest.prefix if prefix is None else prefix
        self._before, self._after = text.template(src_lang, tgt_lang)
        self._truncate = whole_number("truncate", truncate, len(self._before) + len(self._after) + 1)
        if self._truncate and self._truncate > limit:
            raise OptionError(
                Option("truncate"),
                f" is {truncate}, but the limit for a source is {limit} tokens. Ask for {limit} or "
                "fewer, or export with a larger --max-source.",
                limit=limit,
            )

    def source(self, item: Item, index: int) -> Tokenised:
        complete = True
        if isinstance(item, str):
            body, complete = self._encode(self.prefix + item, index, target=False)
            ids = self._before + body + self._after
        else:
            ids = self._unpadded(checked_ids(item, self._manifest.architecture.encoder.vocab_size, index))
            if self._prefix_given:
                reason = ("token ids are the whole source, so ", Option("prefix"), " cannot be added. Leave it out.")
                raise InputError(reason, index)
        if not ids:
            raise InputError("it has no tokens. Give at least one.", index)
        if truncated := self._truncate is not None and len(ids) > self._truncate:
            ending = self._after if self._after and ids[-len(self._after) :] == self._after else ()
            ids = ids[: (self._truncate or 0) - len(ending)] + ending
        if len(ids) > self._limit:
            length = f"{len(ids):,} tokens" if complete else f"{len(item):,} characters and over {len(ids):,} tokens"
            problem = f"it has {length}, and the limit is {self._limit:,} tokens. Split it, or cut it with "
            raise InputError((problem, Option("truncate", self._limit), "."), index, limit=self._limit)
        if isinstance(item, str):  # a tokenizer can have tokens that the model was never resized for
            _check_range(ids, self._manifest.architecture.encoder.vocab_size, index)
        return Tokenised(ids, truncated)

    def target(self, item: Item, index: int) -> Ids:
        """Output-side ids for a text, without special tokens."""
        vocabulary = self._manifest.architecture.decoder.vocab_size
        if not isinstance(item, str):
            return checked_ids(item, vocabulary, index)
        return _check_range(self._encode(item, index, target=True)[0], vocabulary, index)

    def copy_of(self, item: Item, source: Tokenised, index: int) -> Ids:
        """The source in the target vocabulary, without the task prefix and the special tokens."""
        lead: Ids | None = ()  # the prefix's tokens, or None where the text must be tokenised again without the prefix
        if self.prefix and isinstance(item, str):
            lead = None if source.truncated else self._text.prefix_ids(self.prefix)
        start = len(self._before) if source.ids[: len(self._before)] == self._before else 0
        if self._text.shared and lead is not None and source.ids[start : start + len(lead)] == lead:
            end = len(source.ids) - (len(self._after) if source.ids[-len(self._after) :] == self._after else 0)
            ids = source.ids[start + len(lead) : end]
        else:
            text = item if isinstance(item, str) else self._text.decode_source(source.ids)
            ids = self._encode(text, index, target=True)[0][: 2 * self._limit]
        vocabulary = self._manifest.architecture.decoder.vocab_size
        return ids if max(ids, default=0) < vocabulary else tuple(token for token in ids if token < vocabulary)

    def _unpadded(self, ids: Ids) -> Ids:
        """Drop the padding that a tokenizer puts after the closing tokens. The encoder would read padding as text."""
        pad, end = self._manifest.generation.get("pad_token_id"), len(ids)
        while end and ids[end - 1] == pad:
            end -= 1
        # A source may close with two special tokens. Finding one is enough, since the other may be the code of a
        # language that this call did not name.
        closed = not self._after or not set(self._after).isdisjoint(ids[:end][-len(self._after) :])
        return ids[:end] if closed and end else ids

    def _encode(self, text: str, index: int, *, target: bool) -> tuple[Ids, bool]:
        if len(text) > MAX_CHARACTERS:
            problem = f"it has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Split it."
            raise InputError(problem, index, limit=MAX_CHARACTERS)
        try:
            return self._text.encode(text, max(self._limit, self._manifest.capacity.output), target=target)
        except (TypeError, UnicodeError) as error:
            raise InputError(
                "it is not valid Unicode: it has half a surrogate pair. Decode it again.", index
            ) from error
        except Exception as error:  # tokenizers raises the bare class, where it has no token for unknown words
            if type(error) is not Exception:
                raise
            words = ", ".join(repr(self._text.decode([token])) for token in range(3))
            raise InputError(
                f"it has a word that the tokenizer lacks. Use only the model's own, such as {words}.", index
            ) from error


def checked_ids(item: Any, vocabulary: int, index: int) -> Ids:
    if item is None:
        raise InputError("it is None. Give a string, which may be empty, or a list of token ids.", index)
    try:
        if isinstance(item, bytes | bytearray | Mapping):
            raise TypeError
        ids = tuple(operator.index(token) for token in item)
    except TypeError as error:
        raise InputError(f"it is a {type(item).__name__}. Give a string or a list of token ids.", index) from error
    return _check_range(ids, vocabulary, index)


def _check_range(ids: Ids, vocabulary: int, index: int) -> Ids:
    if ids and not 0 <= min(ids) <= max(ids) < vocabulary:
        token = min(ids) if min(ids) < 0 else max(ids)
        raise InputError(
            f"it has the token {token}, but the model's ids run from 0 to {vocabulary - 1}. Remove it.", index
        )
    return ids
