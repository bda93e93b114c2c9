"""Putting back the letters that a vocabulary lacks.

A model that reads `Dvo<unk>ák` writes `Dvo<unk>ák`, and decoding drops the unknown token. The letters on either side
of the unknown token identify its position in the source, and so the characters that it stands for.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, lru_cache
from itertools import islice, pairwise
from typing import Any, NamedTuple
from unicodedata import normalize

import regex
from rapidfuzz.distance import Prefix

from seqdraft.runtime.text.edits import LETTER

CONTEXT = 32  # letters compared on each side of an unknown token
LETTERS = regex.compile(f"{LETTER}+", regex.VERSION1)


class Context(NamedTuple):
    """The rest of the word around an unknown token, in lower case. Both sides are read away from the token."""

    before: str
    after: str


class UnknownLetters(NamedTuple):
    """The letters that one unknown token of a source stands for."""

    letters: str
    context: Context


class UnknownTokens:
    """Where a tokenizer's unknown tokens fall in the text that it decodes."""

    def __init__(self, tokenizer: Any, token: str) -> None:
        self._tokenizer, self._token = tokenizer, token
        # Cached, since the tokenizer builds a string for each id that it is asked about.
        self._is_unknown = cache(lambda each: tokenizer.id_to_token(each) in (None, token))

    def count(self, ids: Sequence[int]) -> int:
        return sum(map(self._is_unknown, ids))

    def places(self, ids: Sequence[int]) -> list[int]:
        """The indices of the unknown tokens that decoding drops. A fairseq tokenizer prints `<unk>`, and drops none."""
        places = [place for place, token in enumerate(ids) if self._tokenizer.id_to_token(token) == self._token]
        return [] if places and self._tokenizer.decode([ids[places[0]]]).strip() else places

    def split(self, ids: Sequence[int], places: Sequence[int]) -> list[str]:
        """The decoded text, cut at the tokens at `places`.

        Each tokenizer has its own way of spacing special tokens. So the ids are decoded twice, with a different letter
        at those places each time, and the cuts are where the two texts differ.
        """
        chosen, (length, *substitutes) = set(places), self._substitutes
        one, other = (
            self._tokenizer.decode([substitute if place in chosen else token for place, token in enumerate(ids)])
            for substitute in substitutes
        )
        texts, start = [], 0
        for offset, (ours, theirs) in enumerate(zip(one, other, strict=False)):
            if ours != theirs and offset >= start:
                texts.append(one[start:offset])
                start = offset + length
        return [*texts, one[start:]]

    def lacking(self, text: str, encode: Callable[[str], Sequence[int]], most_words: int) -> list[UnknownLetters]:
        """What the unknown tokens of a text stand for, in order."""
        found: list[UnknownLetters] = []
        for word in islice(re.finditer(r"\S{1,4096}", text), most_words):
            if places := self.places(ids := encode(word[0])):
                known = self.split(ids, places)
                # A tokenizer may normalise what it reads, and then the known parts are not spelt as in the text.
                letters = _between(word[0], known) or _between(normalize("NFKC", word[0]), known)
                found += map(UnknownLetters, letters, contexts(known))
        return found

    @cached_property
    def _substitutes(self) -> tuple[int, int, int]:
        """The length and the ids of the two shortest pieces that differ in their first letter."""
        vocabulary = self._tokenizer.get_vocab()
        pieces = sorted(filter(re.compile(r"▁?[^\W\d_]+").fullmatch, vocabulary), key=lambda piece: (len(piece), piece))
        for one, other in pairwise(pieces):
            ours, theirs = one.removeprefix("▁"), other.removeprefix("▁")
            if (len(one), len(ours)) == (len(other), len(theirs)) and ours[0].lower() != theirs[0].lower():
                return len(ours), vocabulary[one], vocabulary[other]
        return 0, 0, 0  # the two texts will not differ, so nothing is put back


def contexts(texts: Sequence[str]) -> Iterator[Context]:
    """The context of each unknown token, where the tokens lie between consecutive `texts`."""
    for before, after in pairwise(texts):
        yield Context(_letters(before[-CONTEXT:][::-1]), _letters(after[:CONTEXT]))


def matches(written: Sequence[Context], source: Sequence[UnknownLetters]) -> list[int | None]:
    """For each unknown token of an output, the index of the source's unknown token that it copies, if any.

    No choice depends on a later one, so a stream can make the choices as it goes.
    """
    chosen: list[int | None] = []
    used: set[int] = set()
    for context in written:
        # A name may be repeated, so its letters can be used twice. A symbol has no surrounding letters to confirm a
        # second use.
        ranked = [
            (likeness, index not in used, -index)
            for index, each in enumerate(source)
            if (likeness := _likeness(context, each.context)) is not None and (likeness or index not in used)
        ]
        chosen.append(best := -max(ranked)[2] if ranked else None)
        used |= set() if best is None else {best}
    return chosen


@lru_cache(1 << 16)  # a stream asks again at every step
def _likeness(ours: Context, theirs: Context) -> int | None:
    """How many letters two contexts share, or None if they are not of the same word. An ending may differ."""
    shared = [Prefix.similarity(*pair) for pair in zip(ours, theirs, strict=True)]
    agreed = [count for count, one, other in zip(shared, ours, theirs, strict=True) if one == other or count >= 3]
    return sum(shared) if len(agreed) == 2 or sum(agreed) >= 2 else None


def _letters(text: str) -> str:
    return found[0].lower() if (found := LETTERS.match(text)) else ""


def _between(word: str, known: Sequence[str]) -> list[str]:
    """The text of `word` that lies between its `known` parts, or nothing if the word does not match those parts."""
    first, *inner, last = [re.escape("".join(text.split())) for text in known] if len(known) > 1 else ["(?!)", ""]
    pattern = first + "".join(f"(?>(.+?){text})" for text in inner) + f"(.+){last}"
    found = re.fullmatch(pattern, word, re.IGNORECASE)
    return list(found.groups()) if found else []
