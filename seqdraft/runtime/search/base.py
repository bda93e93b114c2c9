"""A search is one input's decoding state. It builds each step's block, and accepts tokens from the verdict."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from seqdraft.runtime.draft import DeviceDraft, Draft
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.model.batch import UNLIMITED, Batch
from seqdraft.runtime.model.block import BEST, Block, Wanted
from seqdraft.runtime.model.decoder import Decoder, Verdict
from seqdraft.runtime.result import Step
from seqdraft.runtime.row import Row


class Hypothesis(NamedTuple):
    output: Ids
    logprobs: tuple[float, ...]
    score: float | None = None


class Search(ABC):
    """One input on its way through the loop, in one row. It is finished once it has `hypotheses`, best first."""

    def __init__(self, row: Row, wanted: Wanted = BEST) -> None:
        self.row, self.wanted = row, wanted
        # For the next block: none, or one for each output that is going on.
        self.drafts: Sequence[Draft] = ()
        self.device_drafts: Sequence[DeviceDraft] = ()
        self.steps = 0
        self.logprobs: list[float] = []  # of the row's output so far, where they are asked for
        self.trace: list[Step] = []
        self.hypotheses: list[Hypothesis] = []

    @abstractmethod
    def block(self, batch: Batch) -> Block:
        """The tokens for the next call. It uses up the drafts."""

    @abstractmethod
    def advance(self, verdict: Verdict) -> None: ...

    @property
    def over(self) -> bool:
        return bool(self.hypotheses)

    def leading(self) -> Ids:
        """The output so far, or the best of them."""
        return self.row.output

    def greedy_steps(self) -> int:
        """How many greedy steps in one launch it could use. 0 if it must see the host after each."""
        return 0

    def takes_device_drafts(self) -> bool:
        """Whether the host can apply its rules afterwards, to tokens that it had not seen."""
        return False

    def release(self) -> None:
        """Let go of all but the results. A large job holds its finished searches until its last."""
        self.row.state.clear()
        self.row.slot.forget_drafts()


def greedy_launch(decoder: Decoder, searches: Sequence[Search], most: int = UNLIMITED) -> tuple[int, float]:
    """-> the greedy steps for one launch, or 0 if a search needs the host, and their rate against single steps"""
    if len(decoder.multistep.counts) == 1 or decoder.observer:
        return 0, 1.0
    usable = [search.greedy_steps() for search in searches]
    return decoder.multistep.best(decoder.batch.size, min(most, max(usable))) if min(usable) else (0, 1.0)
