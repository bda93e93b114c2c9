"""Cutting a window's tokens into segments at its times, as transformers does, and fitting them to the voice."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from seqdraft.runtime.ids import Ids
from seqdraft.speech.vocabulary import Vocabulary

# These lengths are in ticks.
MAX_EDGE_SILENCE = 30  # a longer silence at either end of a segment is trimmed
MARGIN = 12  # the silence that trimming leaves
MAX_OVERLAP = 50  # the model's times may take in this much of a neighbouring segment's voice


class SegmentSpan(NamedTuple):
    tokens: slice
    start: int  # ticks into the window
    end: int


def cut(tokens: Ids, vocabulary: Vocabulary, frames: int) -> tuple[list[SegmentSpan], int]:
    """`tokens` have no prompt and no end token. -> the segments, and how many of the window's `frames` are done"""
    ticks = list(map(vocabulary.tick, tokens))
    seams = [place for place in range(1, len(ticks)) if ticks[place - 1] >= 0 and ticks[place] >= 0]
    if not seams:
        last = next((tick for tick in reversed(ticks) if tick >= 0), 0)
        return [SegmentSpan(slice(0, len(ticks)), 0, last or frames // 2)], frames
    closed = ticks[-2] < 0 <= ticks[-1]  # otherwise the window ends within a segment, which the next window starts with
    bounds = pairwise([0, *seams, *[len(ticks)] * closed])
    spans = [SegmentSpan(slice(start, end), max(0, ticks[start]), ticks[end - 1]) for start, end in bounds]
    if closed:
        return spans, frames
    spans[-1] = spans[-1]._replace(tokens=slice(spans[-1].tokens.start, seams[-1] + 1))
    return spans, 2 * spans[-1].end or frames  # advancing by zero frames would loop for ever


def fitted(span: SegmentSpan, voiced: Sequence[tuple[int, int]], ticks: int) -> SegmentSpan:
    """The span without silence around its words, and without time past the `ticks` of sound. `voiced` is in ticks."""
    start, end = min(span.start, ticks), min(span.end, ticks)
    own = [
        (first, last)
        for first, last in voiced
        if min(last, end) - max(first, start) > min(MAX_OVERLAP, (last - first) / 2)
    ]
    if own and own[0][0] - start > MAX_EDGE_SILENCE:
        start = own[0][0] - MARGIN
    if own and end - own[-1][1] > MAX_EDGE_SILENCE:
        end = own[-1][1] + MARGIN
    return SegmentSpan(span.tokens, start, end)


def as_earlier_text(tokens: Ids, vocabulary: Vocabulary) -> Ids:
    """A segment's tokens in a later prompt, without the time that opened an unfinished segment after it."""
    return tokens[:-1] if len(tokens) > 2 and vocabulary.tick(tokens[-2]) >= 0 else tokens
