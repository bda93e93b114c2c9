"""Latency models, fitted online: the cost of verifying one more token, and of one more greedy step in a launch."""

import math
from dataclasses import dataclass

# If noise makes tokens look expensive, drafting stops, and no further measurements come to correct the estimate.
# So each call that brings none moves a high estimate this share of the way back to the prior.
DRIFT = 0.005
PADDED_SHARE = 0.2  # of a token's cost is attention, which pads every row to the longest block even when packed
LARGEST_ERROR = 0.3  # one call's log-error is clipped to this
PRIOR_EVIDENCE, MOST_EVIDENCE = 0.25, 2.0  # the prior is worth a few calls, and the cap keeps the fit adapting
FLATTEST, STEEPEST = 1e-3, 0.99  # a token is never free, and never costs as much as a call of its own
SATURATION = 1.3  # in a very large batch a drafted token costs the inverse of this, as measured on a CPU

COUNTS = (1, 4, 8, 16)  # of steps in a launch. Each needs a CUDA graph of its own at every shape
LONGEST_LAUNCH = 0.003  # seconds, so that streams, cancellations, deadlines and waiting rows get their turn
SLOWING = 1.02  # a minimum time rises by this factor at each launch, in case the machine has slowed
USUAL_RUN, MEMORY = 32, 512  # tokens: a first guess at how far a row gets uninterrupted, and how long that is averaged


def batch_class(batch: int) -> int:
    """Batches within a factor of two of each other share their statistics."""
    return batch.bit_length()


class Costs:
    """A call costs `1 + slope * (block - 1)` units, where a unit is a plain step of the same batch.

    The slope is fitted to the ratio between neighbouring calls, never to their times, so that another
    program taking the machine for a while does not distort it.
    """

    def __init__(self, token_cost: float) -> None:
        """`token_cost` is a first guess at the slope for one row."""
        self._token_cost = token_cost
        self._fits: dict[int, tuple[float, float]] = {}  # batch class -> slope, and the evidence for it
        self._previous: tuple[int, float, float] = (0, 0, 0.0)
        self.latest = 1.0  # the latest call, in units
        self.unit = 0.0  # in seconds, as of the latest call

    def slope(self, batch: int) -> float:
        if fit := self._fits.get(batch_class(batch)):
            return fit[0]
        return self._guess(batch)

    def units(self, seconds: float) -> float:
        return seconds / max(self.unit, 1e-9)

    def observe(self, batch: int, block: float, seconds: float, *, alone: bool = True) -> None:
        """`block` is the mean of the rows'. A call that was not `alone` had a drafter's work in it."""
        if not alone and self.unit:
            self.latest = seconds / self.unit
            return
        slope, (old_batch, old_block, old_seconds) = self.slope(batch), self._previous
        self._previous = (batch, block, seconds)
        self.latest = 1 + slope * (block - 1)
        self.unit = seconds / self.latest
        if batch != old_batch or block == old_block or min(seconds, old_seconds) <= 0:
            if (fit := self._fits.get(batch_class(batch))) and slope > self._guess(batch):
                self._fits[batch_class(batch)] = (slope + DRIFT * (self._guess(batch) - slope), fit[1])
            return
        # One step of recursive least squares on log(slope). Clipping keeps a stall from counting for much.
        before = 1 + slope * (old_block - 1)
        error = max(-LARGEST_ERROR, min(LARGEST_ERROR, math.log(seconds / old_seconds * before / self.latest)))
        gradient = 1 / before - 1 / self.latest
        evidence = min(self._fits.get(batch_class(batch), (slope, PRIOR_EVIDENCE))[1], MOST_EVIDENCE) + gradient**2
        slope *= math.exp(gradient * error / evidence)
        self._fits[batch_class(batch)] = (max(FLATTEST, min(STEEPEST, slope)), evidence)

    def _guess(self, batch: int) -> float:
        """It stays below 1, since however large the batch, a row's caches are read once for its whole block."""
        return self._token_cost * batch / (1 + SATURATION * self._token_cost * (batch - 1))


@dataclass
class Measured:
    """Minimum times in seconds, since a shape's first launches include capturing its CUDA graph."""

    step: float  # on the device
    turn: float  # the overhead of a launch: the host's work, and synchronising


class MultiStep:
    """Multi-step decoding: how many greedy steps to run on the device before returning to the host.

    More steps spread the launch's overhead, but those after a row's end, or after a token that a rule bans, are wasted.
    """

    def __init__(self, most: int) -> None:
        self.counts = [count for count in COUNTS if count <= most]
        self._measured: dict[int, Measured] = {}  # by batch class
        self._tokens, self._interruptions = float(USUAL_RUN), 1.0

    def best(self, batch: int, most: int) -> tuple[int, float]:
        """-> the count, for rows that can use `most` steps, and its rate as a multiple of single steps'"""
        if (measured := self._measured.get(batch_class(batch))) is None:
            return 1, 1.0
        step, turn, going_on = measured.step, measured.turn, 1 - self._interruptions / (self._tokens + 1)
        best = 1, 1.0
        for count in self.counts[1:]:
            tokens = (1 - going_on ** min(count, most)) / (1 - going_on)
            if count * step <= LONGEST_LAUNCH and (rate := tokens * (step + turn) / (count * step + turn)) > best[1]:
                best = count, rate
        return best

    def observe(self, batch: int, count: int, device: float, total: float) -> None:
        """A launch of `count` plain steps took `device` seconds, of a `total` for the loop."""
        measured = self._measured.setdefault(batch_class(batch), Measured(device / count, total))
        measured.step = max(1e-9, min(measured.step * SLOWING, device / count))
        measured.turn = max(0.0, min(measured.turn * SLOWING + 1e-7, total - count * measured.step))

    def observe_rows(self, tokens: int, interruptions: int) -> None:
        """Its rows kept so many tokens in all, and so many of them ended or went back."""
        fading = MEMORY / (MEMORY + tokens)
        self._tokens, self._interruptions = fading * self._tokens + tokens, fading * self._interruptions + interruptions
        self._interruptions = max(self._interruptions, 0.01)
