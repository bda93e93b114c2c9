"""Where to break a subtitle into lines, and a long one into cues: at punctuation, or else between phrases.

Widths are in columns, of which a Chinese character takes two and a combining mark none.
"""

import math
from bisect import bisect_right
from itertools import accumulate, pairwise
from typing import NamedTuple

import regex
from rich.cells import cell_len

from seqdraft.errors import Option, OptionError

MAX_LINE_WIDTH, MAX_LINE_COUNT = 42, 2
WIDEST = 1000  # the search takes time in proportion to the width of a cue

# The cost of each kind of break. A line or cue that is empty, where it might be full, costs EVENNESS.
SENTENCE, CLAUSE, PHRASE, WORD, CHARACTER, INSIDE_PHRASE = 0, 1, 3, 6, 8, 12
EVENNESS, EXTRA_CUE, EXTRA_LINE = 12, 5, 10_000

UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\u30fc"
UNSPACED = rf"[{UNSPACED_SCRIPTS}\u3001-\u303f\uff01-\uffef]"  # with their punctuation
SPACE = r"[^\S\xa0\u2007\u202f]"
GRAPHEME = regex.compile(rf"(?P<space>{SPACE}++)|(?P<unspaced>(?={UNSPACED})\X)|\X")
CANNOT_START = regex.compile(r"[\p{Pe}\p{Pf}.,;:!?%…、。，．：；！？・ーぁぃぅぇぉっゃゅょァィゥェォッャュョ々ๆฯะาำ]")
CANNOT_END = regex.compile(r"[\p{Ps}\p{Pi}¿¡เแโใไ]")
SENTENCE_END = regex.compile(r"(?<!\b(?:Mrs?|Ms|Dr|Prof|St|\p{Lu}))[.!?…。！？؟।][\p{Pe}\p{Pf}\"'“]*\Z")
CLAUSE_END = regex.compile(r"[,;:–—、，；：،\p{Pe}][\p{Pf}\"']*\Z")
PARTICLE_END = regex.compile(r"\p{Hiragana}[\p{Han}\p{Katakana}]|[的了]\p{Han}")  # across the break
# In English, German, French and Spanish. A phrase starts with a linking word, and does not end in one or in an article.
LINKS = frozenset(
    regex.findall(
        r"\w+",
        """and but or nor because although though while when where which who whom whose that if unless until since as
        than about after against among at before between by during for from in into of on over through to under with
        without
        und aber oder weil dass wenn als ob mit von für auf aus bei nach zu über durch ohne im am zum zur
        et mais ou que qui quand parce de du dans pour avec sur par sans à au aux
        y pero o porque cuando en con para por sin del al""",
    )
)
ARTICLES = frozenset(
    regex.findall(
        r"\w+",
        """a an the my your his its our their mr mrs ms dr der die das den dem des ein eine einen einem einer
        le la les un une el los las una""",
    )
)


class CueLayout(NamedTuple):
    width: int = MAX_LINE_WIDTH
    lines: int = MAX_LINE_COUNT


class Break(NamedTuple):
    end: int  # the offset at which the line before ends
    start: int  # and at which the next one starts
    cost: int


def checked_layout(max_line_width: object = None, max_line_count: object = None) -> CueLayout:
    values = []
    for name, value, default in zip(
        ("max_line_width", "max_line_count"), (max_line_width, max_line_count), CueLayout(), strict=True
    ):
        if value is not None and (type(value) is not int or not 1 <= value <= WIDEST):
            raise OptionError(Option(name), f" is {value!r}. Give a whole number from 1 to {WIDEST}.")
        values.append(value if isinstance(value, int) else default)
    return CueLayout(*values)


def line_spans(text: str, width: int) -> list[tuple[int, int]]:
    """Where each of as few lines as possible starts and ends. A word wider than a line has one to itself."""
    return _Breaks(text, width).spans(lines=1, extra=EXTRA_LINE)


def cue_spans(text: str, layout: CueLayout) -> list[tuple[int, int]]:
    """As `line_spans`, for the cues. There may be more of them than needed, if they then end at better places."""
    return _Breaks(text, layout.width).spans(layout.lines, EXTRA_CUE)


class _Breaks:
    def __init__(self, text: str, width: int) -> None:
        self._width, self._breaks = width, [Break(0, 0, 0), *_opportunities(text), Break(len(text), len(text), 0)]
        edges = [offset for each in self._breaks for offset in each[:2]]
        columns = [0, *accumulate(cell_len(text[start:end]) for start, end in pairwise(edges))]
        self._ends, self._starts = columns[::2], columns[1::2]

    def spans(self, lines: int, extra: float) -> list[tuple[int, int]]:
        """The cheapest way into pieces of up to `lines` lines, where each piece costs `extra`."""
        last, room = len(self._breaks) - 1, self._width * lines
        if self._reach(0, lines) == last:
            return [(0, self._breaks[last].end)]
        best: list[tuple[float, int]] = [(0, 0)] + [(math.inf, 0)] * last  # the cost up to a break, and the one before
        for first in range(last):
            for end in range(first + 1, self._reach(first, lines) + 1):
                slack = max(0, 1 - (self._ends[end] - self._starts[first]) / room)
                cost = best[first][0] + extra + self._breaks[end].cost * min(lines, 2) + EVENNESS * slack**2
                best[end] = min(best[end], (cost, first))
        path = [last]
        while path[-1]:
            path.append(best[path[-1]][1])
        return [(self._breaks[first].start, self._breaks[end].end) for first, end in pairwise(reversed(path))]

    def _reach(self, first: int, lines: int) -> int:
        """The furthest break that so many lines get to."""
        for _ in range(min(lines, len(self._breaks) - 1 - first)):
            first = max(first + 1, bisect_right(self._ends, self._starts[first] + self._width) - 1)
            if first == len(self._breaks) - 1:
                break
        return first


def _opportunities(text: str) -> list[Break]:
    breaks = []
    for one, other in pairwise(GRAPHEME.finditer(text)):
        if one["space"] and one.start():
            # French puts a space before ? and !, and inside its quotation marks.
            apart = not (
                regex.match(r"[:;!?»%](?!\w)", text[other.start() : other.end() + 1]) or text[one.start() - 1] == "«"
            )
            breaks += [Break(*one.span(), _cost(text, *one.span()))] * apart
        elif (one["unspaced"] or other["unspaced"]) and not (one["space"] or other["space"]):
            apart = not (CANNOT_START.match(other[0]) or CANNOT_END.match(one[0]))
            breaks += [Break(one.end(), one.end(), _cost(text, one.end(), one.end()))] * apart
    return breaks


def _cost(text: str, end: int, start: int) -> int:
    before, after = text[max(0, end - 20) : end], text[start : start + 20]
    if after[0] in "-–—":  # at the start of a line, a dash marks another speaker
        return INSIDE_PHRASE
    if SENTENCE_END.search(before):
        return SENTENCE
    if CLAUSE_END.search(before):
        return CLAUSE
    if start == end:
        return WORD if PARTICLE_END.match(before[-1] + after[0]) else CHARACTER
    last, following = (word.lower().strip(".\"'“") for word in (before.split(" ")[-1], after.split(" ")[0]))
    if last in LINKS or last in ARTICLES:
        return INSIDE_PHRASE
    return PHRASE if following in LINKS or regex.match(UNSPACED, after) else WORD
