"""What changed between a source and its output."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

import regex
from rapidfuzz.distance import LCSseq

# A letter of a script that puts spaces between words. Other scripts are compared by character, or a whole clause would
# count as one word.
LETTER = r"[\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]]"
# A word with its accents and apostrophes, or any other single character as a reader sees it.
WORD = regex.compile(rf"(?:{LETTER}|(?<=\p{{L}})['’](?=\p{{L}}))+|(?!\s)\X", regex.VERSION1)
WINDOW = 4096  # the words that are aligned at a time, since alignment takes quadratic time


class Edit(NamedTuple):
    """`source[start:end]`, which is `old`, became `new`. Offsets count characters, as Python does."""

    start: int
    end: int
    old: str
    new: str


def edits(source: str, output: str) -> tuple[Edit, ...]:
    """The changes of whole words, in order and without overlap. Applying them all turns `source` into `output`."""
    ours, theirs = list(WORD.finditer(source)), list(WORD.finditer(output))
    shared = _shared_words([word[0] for word in ours], [word[0] for word in theirs])
    kept = [(ours[i].span(), theirs[j].span()) for i, j in shared]
    found, here, there = [], 0, 0
    for (start, end), (begin, finish) in [*kept, ((len(source), 0), (len(output), 0))]:
        if source[here:start] != output[there:begin]:
            found.append(_trimmed(here, source[here:start], output[there:begin]))
        here, there = end, finish
    return tuple(found)


def _shared_words(ours: Sequence[str], theirs: Sequence[str]) -> Iterator[tuple[int, int]]:
    """The pairs of indices, one in each list, of the words that are unchanged."""
    here = there = 0
    while here < len(ours) and there < len(theirs):
        blocks = LCSseq.editops(ours[here : here + WINDOW], theirs[there : there + WINDOW]).as_matching_blocks()
        pairs = [(block.a + n, block.b + n) for block in blocks for n in range(block.size)]
        if max(len(ours) - here, len(theirs) - there) <= WINDOW:
            yield from ((here + i, there + j) for i, j in pairs)
            return
        # Near a window's end the alignment may be wrong, since the following words are missing. The next window aligns
        # that part again.
        pairs = [pair for pair in pairs if max(pair) < WINDOW // 2]
        yield from ((here + i, there + j) for i, j in pairs)
        i, j = pairs[-1] if pairs else (WINDOW // 2, WINDOW // 2)
        here, there = here + i + 1, there + j + 1


def _trimmed(start: int, old: str, new: str) -> Edit:
    """The edit without the spaces that both texts start or end with."""

    def shared(one: str, other: str) -> int:
        pairs = zip(one, other, strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1] and pair[0].isspace(), pairs)))

    lead = shared(old, new)
    old, new = old[lead:], new[lead:]
    tail = shared(old[::-1], new[::-1])
    old, new = old[: len(old) - tail], new[: len(new) - tail]
    return Edit(start + lead, start + lead + len(old), old, new)
