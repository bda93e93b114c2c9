"""What the speculator has measured. Times are in plain steps, and token counts are for each row."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from seqdraft.runtime.drafters.base import BaseDrafter
from seqdraft.runtime.model.latency import WINDOW, batch_class
from seqdraft.runtime.speculation.calibration import Calibration

MAX_BALANCE = 8.0  # a drafter is paused once it has lost this much time, however much it saved earlier
EXPLORATION = 0.005  # the share of the time that trying a paused drafter again may waste


@dataclass(slots=True)
class Throughput:
    """Moving averages of the tokens that a step gave and of the time that the step took."""

    tokens: float = 1.0
    time: float = 1.0
    steps: int = 0

    def add(self, tokens: float, time: float) -> None:
        self.steps += 1
        weight = 1 / min(self.steps, WINDOW)
        self.tokens += weight * (tokens - self.tokens)
        self.time += weight * (time - self.time)


@dataclass(slots=True)
class DrafterRecord:
    """How one drafter has done at one class of batch sizes."""

    drafter: BaseDrafter
    calibration: Calibration
    balance: float  # the time that the drafter has lately saved, or lost if negative, as of `asked_at`
    asked_at: float = 0.0
    mean_saved: float = 0.0  # a moving average of the time saved in a step
    # Averaged over the steps at which this drafter was the costliest one asked.
    throughput: Throughput = field(default_factory=Throughput)

    def is_paused(self, now: float) -> bool:
        """A single step may have been a stall, so no drafter is paused before its second step."""
        return self.throughput.steps >= 2 and self.balance + EXPLORATION * (now - self.asked_at) < 0

    def add(self, now: float, tokens: float, time: float, saved: float) -> None:
        """Account for a step that gave `tokens` in `time`, and so `saved` some time against the alternative."""
        self.throughput.add(tokens, time)
        self.mean_saved += (saved - self.mean_saved) / min(self.throughput.steps, WINDOW)
        if self.balance < 0:
            self.balance = min(0.0, self.balance + EXPLORATION * (now - self.asked_at))
        # The debt is at most the loss of an average step, so that one unlucky step cannot cause a long pause.
        self.balance = max(min(0.0, self.mean_saved), min(self.balance + saved, MAX_BALANCE))
        self.asked_at = now


@dataclass(slots=True)
class BatchStatistics:
    """The measurements at one class of batch sizes."""

    records: list[DrafterRecord]  # in the order of the drafters
    throughput: Throughput  # of the loop as a whole
    elapsed: float = 0.0

    def best_rate_without(self, record: DrafterRecord) -> float:
        """The highest recent throughput, in tokens per plain step, among the other drafters."""
        others = [each.throughput for each in self.records if each is not record and each.throughput.steps]
        return max([past.tokens / past.time for past in others], default=0.0)


class DrafterStatistics:
    """The measurements of one set of drafters on one kind of search. They carry over from call to call."""

    def __init__(self, drafters: Sequence[BaseDrafter]) -> None:
        self._calibrations = {drafter: Calibration() for drafter in drafters}
        self._by_class: dict[int, BatchStatistics] = {}
        self.loaded: set[BaseDrafter] = set()  # the drafters that have answered once, and so have loaded their graphs

    def at(self, batch: int, undrafted_time: float) -> BatchStatistics:
        """`undrafted_time` is the time of a step without drafts, from which the loop's average starts."""
        if (found := self._by_class.get(batch_class(batch))) is None:
            # A drafter with `predicts_matches` can end its own pause, so it starts with a small balance.
            records = [
                DrafterRecord(drafter, calibration, 1.0 if drafter.predicts_matches else MAX_BALANCE)
                for drafter, calibration in self._calibrations.items()
            ]
            found = BatchStatistics(records, Throughput(time=undrafted_time, steps=2))
            self._by_class[batch_class(batch)] = found
        return found
