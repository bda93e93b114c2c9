"""Whisper's rules for the tokens that stand for times."""

from typing import NamedTuple

import numpy as np

from seqdraft.runtime.search.history import Ids
from seqdraft.runtime.search.logarithms import log_total

NEVER = 1 << 30  # an id past any vocabulary


class Allowed(NamedTuple):
    """The ids that may come next: two ranges, and every id from `added`. The speech graphs take this for each token."""

    text_start: int
    text_end: int
    time_start: int
    time_end: int
    added: int

    def apply(self, scores: np.ndarray) -> None:
        """Ban all others in `scores` [vocabulary]. Times that together outweigh any text leave only times."""
        text_start, text_end, time_start, time_end, added = self
        scores[:text_start] = scores[text_end:time_start] = scores[time_end:added] = -np.inf
        best_text = max(scores[:text_end].max(initial=-np.inf), scores[added:].max(initial=-np.inf))
        if len(times := scores[time_start:time_end]) and log_total(times) > best_text:
            scores[:text_end] = scores[added:] = -np.inf


ANYTHING = Allowed(0, NEVER, NEVER, NEVER, NEVER)


class Timestamps(NamedTuple):
    text: int  # every id below this is text
    first: int  # the time 0. Later ids are later times, and the one before means "no timestamps"
    latest_opening: int | None  # how many ticks into its window an output may start
    end: int | None = None  # where fine-tuning has added words after the times, the first of them

    def allowed(self, written: Ids) -> Allowed:
        """After `written`, the tokens that follow the prompt."""
        first, end = self.first, self.end or NEVER
        if not written:
            opening = NEVER if self.latest_opening is None else first + self.latest_opening + 1
            return Allowed(0, 0, first, min(opening, end), NEVER)
        if not first <= written[-1] < end:
            later = next((token + 1 for token in reversed(written) if first <= token < end), first)
            return Allowed(0, first - 1, later, end, end)
        if len(written) > 1 and not first <= written[-2] < end:  # a segment has closed, and the next may open then
            return Allowed(self.text, first - 1, written[-1], end, NEVER)
        return Allowed(0, first - 1, end, end, end)

    def apply(self, written: Ids, scores: np.ndarray) -> None:
        self.allowed(written).apply(scores)
