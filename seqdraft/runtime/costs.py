"""How much longer a call takes for each token added to its block, learnt from the calls themselves."""

import math

# Drafting stops at a steep fit, and with it the calls that could correct one that noise had pushed there.
# So each call that brings no evidence takes such a fit this much of the way back to the first guess.
DRIFT = 0.005
PADDED_SHARE = 0.2  # of a token's cost is attention, which pads every row to the longest block even when packed
LARGEST_ERROR = 0.3  # the most that one call's surprise, as a logarithm, counts for
PRIOR_EVIDENCE, MOST_EVIDENCE = 0.25, 2.0  # the first guess is worth a few calls, and a fit stays able to move
FLATTEST, STEEPEST = 1e-3, 0.99  # a token is never free, and never costs as much as a call of its own
SATURATION = 1.3  # in a very large batch a drafted token costs the inverse of this, as measured on a CPU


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
