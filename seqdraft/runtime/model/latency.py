"""A latency model of the decoder's forward pass, fitted while the model runs."""

import math

PADDED_SHARE = 0.2  # attention's share of a token's cost. Attention pads every row to the longest block.
SATURATION = 1.3  # in a very large batch, a drafted token costs the inverse of this many steps, as measured on a CPU
# The observations in each moving average, here and in the speculator. The window is several times the twenty steps that
# one hard input can take.
WINDOW = 96
MAX_LOG_ERROR = 0.3  # one pass's error is clipped to this, so that a stall counts for little
DAMPING = 0.25  # the regulariser of the fit: a larger one gives a steadier slope that adapts more slowly
MIN_SLOPE = 1e-3  # a token is never free, and is always at least this much cheaper than a pass of its own


def batch_class(batch: int) -> int:
    """Batch sizes within a factor of two of each other share their statistics."""
    return batch.bit_length()


class LatencyModel:
    """A pass over `block` tokens a row takes `1 + slope * (block - 1)` plain steps, which are passes with no draft.

    The slope is fitted to the ratio between the times of neighbouring passes, and never to the times themselves.
    Another program that takes the machine for a while therefore does not distort the slope.
    """

    def __init__(self, token_cost: float) -> None:
        """`token_cost` is the prior for the slope at a batch of one row."""
        self._token_cost = token_cost
        self._slopes: dict[int, float] = {}  # by batch class
        self._previous: tuple[int, float, float] = (0, 0, 0.0)  # the batch, block and seconds of the latest pass
        self.latest_steps = 1.0  # the duration of the latest pass, in plain steps
        self.step_seconds = 0.0  # the duration of a plain step, as of the latest pass

    def slope(self, batch: int) -> float:
        return self._slopes.get(batch_class(batch)) or self._prior(batch)

    def in_steps(self, seconds: float) -> float:
        return seconds / max(self.step_seconds, 1e-9)

    def observe_mixed(self, seconds: float) -> None:
        """Record a launch that held more than one pass, and so says nothing about the slope."""
        self.latest_steps = seconds / self.step_seconds

    def observe(self, batch: int, block: float, seconds: float) -> None:
        """Record a pass whose rows had `block` tokens on average."""
        key, prior = batch_class(batch), self._prior(batch)
        slope = self._slopes.get(key, prior)
        old_batch, old_block, old_seconds = self._previous
        self._previous = (batch, block, seconds)
        self.latest_steps = steps = 1 + slope * (block - 1)
        self.step_seconds = seconds / steps
        if block == old_block or batch != old_batch or seconds <= 0 or old_seconds <= 0:
            # If noise makes tokens look expensive, drafting stops, and no measurement comes to correct the slope. So a
            # pass that measures nothing counts as an observation of the prior.
            if slope > prior:
                self._slopes[key] = slope + (prior - slope) / WINDOW
            return
        # One step of normalised least mean squares on log(slope).
        old_steps = 1 + slope * (old_block - 1)
        error = max(-MAX_LOG_ERROR, min(MAX_LOG_ERROR, math.log(seconds / old_seconds * old_steps / steps)))
        gradient = 1 / old_steps - 1 / steps
        slope *= math.exp(gradient * error / (DAMPING + gradient**2))
        self._slopes[key] = max(MIN_SLOPE, min(1 - MIN_SLOPE, slope))

    def _prior(self, batch: int) -> float:
        """The slope stays below 1 in any batch, since a row's KV cache is read only once for its whole block."""
        return self._token_cost * batch / (1 + SATURATION * self._token_cost * (batch - 1))
