"""Cutting a text at the ends of its sentences."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

UNSEEN = "\0"  # stands for markup, which neither ends a sentence nor starts one
# sentencex panics at an initial after a space of several bytes, and cannot take half a surrogate pair.
SPACE = re.compile(rf"[^\S\r\n]|[{UNSEEN}\ud800-\udfff]")
QUOTES = re.compile('["“”„«»()]')
LONG = 160  # characters. A quotation stays whole up to here; in a longer one a model starts to drop sentences.


def sentence_ends(text: str, language: str) -> list[int]:
    """The offset after each sentence and the spaces that follow it. The last is the text's length."""
    ends = []
    for start, end in pairwise([0, *_ends(text, language)]):
        if end - start > LONG:
            inner = _ends(QUOTES.sub(UNSEEN, text[start:end]), language)[:-1]
            ends += [start + cut for cut in inner if not text[start + cut].islower()]  # "Stop!" she said.
        ends.append(end)
    return ends


def _ends(text: str, language: str) -> list[int]:
    from sentencex import get_sentence_boundaries

    ends = set()
    for found in get_sentence_boundaries(language, SPACE.sub(" ", text))[1:]:
        start = end = found["start_index"]
        while start and text[start - 1] == UNSEEN:
            start -= 1
        ends.add(start if text[start - 1 : start].isspace() else end)  # markup after the space opens the next one
    return [*sorted(ends - {0, len(text)}), len(text)]


def chunk_ends(text: str, ends: Sequence[int], fits: Callable[[int, int], bool], most: int) -> Iterator[int]:
    """As few of `ends` as leave pieces that fit. A sentence too long by itself is cut between words.

    No piece that fits has over `most` sentences or words.
    """

    def furthest(start: int, places: Sequence[int]) -> int | None:
        if fits(start, places[-1]):
            return places[-1]
        count = bisect_left(places, True, key=lambda end: not fits(start, end))
        return places[count - 1] if count else None

    start = 0
    while start < len(text):
        first = bisect_left(ends, start + 1)
        if (end := furthest(start, ends[first : first + most])) is None:
            gaps = re.compile(r"\s+|[，、；]").finditer(text, start, ends[first])
            words = [gap.end() for gap, _ in zip(gaps, range(most), strict=False)]
            end = (furthest(start, words) if words else None) or ends[first]
        yield (start := end)
