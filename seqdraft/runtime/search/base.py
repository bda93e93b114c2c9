"""A search is one input's decoding state. It builds each step's block, and accepts tokens from the model's output."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from seqdraft.runtime.draft import Draft
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.block import BEST, Block, WantedOutputs
from seqdraft.runtime.model.output import ModelOutput
from seqdraft.runtime.result import Step
from seqdraft.runtime.row import RowState


class Hypothesis(NamedTuple):
    output: Ids
    logprobs: tuple[float, ...]
    score: float | None = None


class Search(ABC):
    """One input's decoding state, in one row. A search is finished once it has `hypotheses`, best first."""

    takes_drafts = True
    idle = False  # the search only pads an unused slot of the batch, and ignores the model's output
    plain_greedy = False  # each next token is the argmax, and the search needs no other scores and keeps no trace
    renormalize_logits = False  # as in transformers: the search takes a log-softmax after the logits processors

    def __init__(self, row: RowState, wanted: WantedOutputs = BEST) -> None:
        self.row, self.wanted = row, wanted
        self.speculation: Any = None  # the `Speculation` of the search's call, or None for no drafts
        self.steps = 0  # the forward passes whose output the search has used
        self.logprobs: list[float] = []  # of each token of the output so far, if the call asks for them
        self.trace: list[Step] = []
        self.hypotheses: list[Hypothesis] = []

    @abstractmethod
    def block(self, batch: Batch, drafts: Sequence[Draft]) -> Block:
        """The tokens for the next forward pass. `drafts` is empty, or has a draft for each beam."""

    @abstractmethod
    def accept(self, model_output: ModelOutput) -> None:
        """Extend the output by the drafted tokens that the model agrees with, and by the model's next token."""

    @property
    def over(self) -> bool:
        return bool(self.hypotheses)

    def leading(self) -> Ids:
        """The output so far. With beams, this is the best beam's output."""
        return self.row.output

    def release(self) -> None:
        """Free everything but the results, since a large job holds its finished searches until its last one ends."""
        self.row.state.clear()
        self.row.slot.forget_drafts()
