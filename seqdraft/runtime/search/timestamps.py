"""Whisper's rules for the tokens that stand for times."""

from typing import NamedTuple

import numpy as np

from seqdraft.runtime.search.history import Ids
from seqdraft.runtime.search.logarithms import log_total


class Timestamps(NamedTuple):
    text: int  # every id below this is text
    first: int  # the time 0. Every later id is a later time, and the one before means "no timestamps"
    latest_opening: int | None  # how many ticks into its window an output may start

    def apply(self, written: Ids, scores: np.ndarray) -> None:
        """Ban in `scores` [vocabulary] what may not follow `written`, the tokens after the prompt."""
        first = self.first
        scores[first - 1] = -np.inf
        if not written:
            scores[:first] = -np.inf
            if self.latest_opening is not None:
                scores[first + self.latest_opening + 1 :] = -np.inf
            return
        if written[-1] < first:
            scores[first : next((token + 1 for token in reversed(written) if token >= first), first)] = -np.inf
        elif len(written) > 1 and written[-2] < first:  # a segment has closed, and the next may open at that time
            scores[: self.text] = scores[first : written[-1]] = -np.inf
        else:
            scores[first:] = -np.inf
        if log_total(scores[first:]) > scores[:first].max():
            scores[:first] = -np.inf
