"""Whisper's timestamp rules, as a logits processor."""

from typing import NamedTuple

import numpy as np

from seqdraft.bundle.graphs import CLOSED, IN_TEXT, NEVER, OPENED, OPENING
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.processors.logarithms import logsumexp


class Timestamps(NamedTuple):
    text: int  # every id below this is text
    first: int  # the id of time 0. Later ids are later times, and the id before means "no timestamps"
    latest_opening: int | None  # the latest time, in ticks, at which a window's output may start
    end: int | None = None  # the first id after the timestamps, where fine-tuning has added tokens there

    def state(self, written: Ids) -> tuple[int, ...]:
        """The state that the graphs take as input, after `written`, which are the tokens that follow the prompt."""
        first, end = self.first, self.end or NEVER
        latest = next((token for token in reversed(written) if first <= token < end), first - 1)
        if not written:
            phase = OPENING
        elif not first <= written[-1] < end:
            phase = IN_TEXT
        else:
            phase = CLOSED if len(written) > 1 and not first <= written[-2] < end else OPENED
        opening_end = end if self.latest_opening is None else min(end, first + self.latest_opening + 1)
        return phase, latest, self.text, first, opening_end, end

    def apply(self, written: Ids, scores: np.ndarray) -> None:
        """Ban in `scores` [vocabulary] the tokens that may not follow `written`."""
        phase, latest, text, first, opening_end, end = self.state(written)
        words, times, added = scores[:first], scores[first:end], scores[end:]
        words[-1] = -np.inf
        if phase == OPENING:
            words[:] = scores[opening_end:] = -np.inf
        elif phase == IN_TEXT:
            scores[first : latest + 1] = -np.inf
        elif phase == CLOSED:  # the next segment may open at the time when the last one closed
            words[:text] = scores[first:latest] = added[:] = -np.inf
        else:
            times[:] = -np.inf
        if logsumexp(times) > max(words.max(), added.max(initial=-np.inf)):
            words[:] = added[:] = -np.inf
