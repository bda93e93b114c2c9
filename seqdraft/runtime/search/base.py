"""The search for one input's output: it makes each block, and does all that is done with its verdict."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from seqdraft.runtime.drafters.draft import Draft
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.block import Block
from seqdraft.runtime.model.decoder import Verdict
from seqdraft.runtime.row import Row
from seqdraft.runtime.search import Step
from seqdraft.runtime.search.rules import Ids


class Hypothesis(NamedTuple):
    output: Ids
    logprobs: tuple[float, ...]
    score: float | None = None


class Search(ABC):
    """One input on its way through the loop, in one row. It is finished once it has `hypotheses`, best first."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.drafts: Sequence[Draft] = ()  # for the next block: none, or one for each output that is going on
        self.steps = 0
        self.logprobs: list[float] = []  # of the row's output so far, where they are asked for
        self.trace: list[Step] = []
        self.hypotheses: list[Hypothesis] = []

    @abstractmethod
    def block(self, batch: Batch) -> Block:
        """The tokens for the next call. It uses up `drafts`."""

    @abstractmethod
    def advance(self, verdict: Verdict) -> None: ...

    def release(self) -> None:
        """Let go of all but the results. A large job holds its finished searches until its last."""
        self.row.state.clear()
        self.row.held.clear()
