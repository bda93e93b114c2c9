"""Cutting a window's tokens into segments at its times, as transformers does."""

from itertools import pairwise
from typing import NamedTuple

from seqdraft.runtime.search.rules import Ids


class Stretch(NamedTuple):
    tokens: slice
    start: int  # ticks into the window
    end: int


def cut(tokens: Ids, first_time: int, frames: int) -> tuple[list[Stretch], int]:
    """`tokens` have no prompt and no end token. -> the segments, and how many of the window's `frames` are done"""
    ticks = [token - first_time for token in tokens]  # negative for text
    seams = [place for place in range(1, len(ticks)) if ticks[place - 1] >= 0 and ticks[place] >= 0]
    if not seams:
        last = next((tick for tick in reversed(ticks) if tick >= 0), 0)
        return [Stretch(slice(0, len(ticks)), 0, last or frames // 2)], frames
    closed = ticks[-2] < 0 <= ticks[-1]  # or else the window ends within a segment, which the next one starts with
    bounds = pairwise([0, *seams, *[len(ticks)] * closed])
    spans = [Stretch(slice(start, end), max(0, ticks[start]), ticks[end - 1]) for start, end in bounds]
    if closed:
        return spans, frames
    spans[-1] = spans[-1]._replace(tokens=slice(spans[-1].tokens.start, seams[-1] + 1))
    return spans, 2 * spans[-1].end or frames  # moving by nothing would never end


def as_earlier_text(tokens: Ids, first_time: int) -> Ids:
    """A segment's tokens in a later prompt, without the time that opened an unfinished segment after it."""
    return tokens[:-1] if len(tokens) > 2 and tokens[-2] >= first_time else tokens
