"""How many greedy steps to run in one launch, from what launches and the host's turns have cost."""

from dataclasses import dataclass

from seqdraft.runtime.costs import batch_class

COUNTS = (1, 4, 8, 16)  # each is a capture of its own at every shape
LONGEST_LAUNCH = 0.003  # seconds, so that streams, cancellations, deadlines and waiting rows get their turn
DRIFT = 1.02  # a least time rises by this at each launch, so that it follows a machine that has slowed
USUAL_RUN, MEMORY = 32, 512  # tokens: a first guess at how far a row gets uninterrupted, and how long that is averaged


@dataclass
class Measured:
    """Least times, since a shape's first launches include capturing it."""

    step: float
    turn: float  # the host's, and the wait for the device


class MultiStep:
    """More steps share one turn of the host, but those after a row's end, or after a rule sends it back, are wasted."""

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
        measured.step = max(1e-9, min(measured.step * DRIFT, device / count))
        measured.turn = max(0.0, min(measured.turn * DRIFT + 1e-7, total - count * measured.step))

    def observe_rows(self, tokens: int, interruptions: int) -> None:
        """Its rows kept so many tokens in all, and so many of them ended or went back."""
        fading = MEMORY / (MEMORY + tokens)
        self._tokens, self._interruptions = fading * self._tokens + tokens, fading * self._interruptions + interruptions
        self._interruptions = max(self._interruptions, 0.01)
