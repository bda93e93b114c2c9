"""Multi-step decoding: how many greedy steps to run on the device before returning to the host."""

from dataclasses import dataclass

from seqdraft.runtime.model.latency import batch_class

STEP_COUNTS = (
    1,
    4,
    8,
    16,
)  # the steps that a launch may have. Each count needs a CUDA graph of its own at every shape.
LONGEST_LAUNCH = 0.003  # seconds, so that streams, cancellations, deadlines and waiting rows get their turn
UPWARD_DRIFT = 1.02  # a minimum time rises by this factor at each launch, in case the machine has slowed
TOKEN_WINDOW = 512  # the rate of interruptions is averaged over about this many tokens


@dataclass
class LaunchTimes:
    """Minimum times in seconds, since the first launches at a shape include capturing its CUDA graph."""

    step: float  # one step on the device
    overhead: float  # the host's work for a launch, and synchronising


class MultiStep:
    """More steps amortise a launch's overhead, but the steps after an interruption are wasted.

    A row is interrupted where its output ends, or where a logits processor bans the token that the device chose.
    """

    def __init__(self, max_steps: int) -> None:
        self.counts = [count for count in STEP_COUNTS if count <= max_steps]
        self._times: dict[int, LaunchTimes] = {}  # by batch class
        self._tokens = self._interruptions = 0.0

    def best(self, batch: int, usable: int) -> tuple[int, float]:
        """-> the best count for rows that can use `usable` steps, and its speed-up over single steps"""
        if (times := self._times.get(batch_class(batch))) is None:
            return 1, 1.0
        step, overhead = times.step, times.overhead
        survival = 1 - max(self._interruptions, 0.01) / (self._tokens + 1)  # a row's chance to survive a step
        best = 1, 1.0
        for count in self.counts[1:]:
            tokens = (1 - survival ** min(count, usable)) / (1 - survival)
            speedup = tokens * (step + overhead) / (count * step + overhead)
            if count * step <= LONGEST_LAUNCH and speedup > best[1]:
                best = count, speedup
        return best

    def observe(self, batch: int, count: int, device: float, total: float) -> None:
        """A launch of `count` steps took `device` seconds in the engine, and `total` seconds with the host's work."""
        times = self._times.setdefault(batch_class(batch), LaunchTimes(device / count, total))
        times.step = max(1e-9, min(times.step * UPWARD_DRIFT, device / count))
        times.overhead = max(0.0, min(times.overhead * UPWARD_DRIFT + 1e-7, total - count * times.step))

    def observe_rows(self, tokens: int, interruptions: int) -> None:
        """The rows of a launch kept `tokens` tokens in all, and `interruptions` of the rows were interrupted."""
        decay = TOKEN_WINDOW / (TOKEN_WINDOW + tokens)
        self._tokens, self._interruptions = decay * self._tokens + tokens, decay * self._interruptions + interruptions
