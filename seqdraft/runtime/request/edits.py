"""What changed between a source and its output."""

from difflib import SequenceMatcher
from itertools import takewhile
from typing import NamedTuple

import regex

# A word with its accents and apostrophes, or any other single character as a reader sees it. Scripts that
# put no spaces between words go by character, or a whole clause would count as one word.
WORD = regex.compile(
    r"(?:[\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]]|(?<=\p{L})['’](?=\p{L}))+|(?!\s)\X",
    regex.VERSION1,
)


class Edit(NamedTuple):
    """`source[start:end]`, which is `old`, became `new`. Offsets count characters, as Python does."""

    start: int
    end: int
    old: str
    new: str


def edits(source: str, output: str) -> tuple[Edit, ...]:
    """The changes of whole words, in order and apart. Making them all turns `source` into `output` exactly."""
    ours, theirs = list(WORD.finditer(source)), list(WORD.finditer(output))
    matcher = SequenceMatcher(None, [word[0] for word in ours], [word[0] for word in theirs], autojunk=False)
    kept = [
        (ours[i + n].span(), theirs[j + n].span()) for i, j, size in matcher.get_matching_blocks() for n in range(size)
    ]
    found, here, there = [], 0, 0
    for (start, end), (begin, finish) in [*kept, ((len(source), 0), (len(output), 0))]:
        if source[here:start] != output[there:begin]:
            found.append(_trimmed(here, source[here:start], output[there:begin]))
        here, there = end, finish
    return tuple(found)


def _trimmed(start: int, old: str, new: str) -> Edit:
    """Without the spaces that both texts start or end with."""

    def shared(one: str, other: str) -> int:
        pairs = zip(one, other, strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1] and pair[0].isspace(), pairs)))

    lead = shared(old, new)
    old, new = old[lead:], new[lead:]
    tail = shared(old[::-1], new[::-1])
    old, new = old[: len(old) - tail], new[: len(new) - tail]
    return Edit(start + lead, start + lead + len(old), old, new)
