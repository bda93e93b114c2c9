"""What the speculator does differently for a single output and for beam search."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from seqdraft.runtime.draft import Draft
from seqdraft.runtime.drafters.base import BaseDrafter
from seqdraft.runtime.model.drafts import DeferredDraft
from seqdraft.runtime.model.latency import LatencyModel
from seqdraft.runtime.model.runner import ModelRunner
from seqdraft.runtime.speculation.calibration import Calibration

DEFERRED_NODES = 32  # the size of a block whose drafts are made on the device, where the host cannot prune them


class ScoredDraft(NamedTuple):
    """A search's draft, with the probability that each of its nodes, or each of its levels of beams, is accepted."""

    draft: Any  # a `Draft`, or a `BeamDraft`
    probabilities: list[float]


class Selector(ABC):
    """Asks drafters on behalf of one kind of search, and selects the part of each draft that is worth verifying.

    A selector has no state. Every list below has an entry for each search. `threshold` is the speculator's: the tokens
    that the loop could make in the time that verifying one more drafted position takes.
    """

    def __init__(self, runner: ModelRunner, latency: LatencyModel) -> None:
        self.runner, self.batch, self.latency = runner, runner.batch, latency

    @abstractmethod
    def nodes_per_position(self, searches: Sequence[Any]) -> int:
        """The nodes that one more drafted position adds to each row's block."""

    @abstractmethod
    def ask(self, drafter: BaseDrafter, searches: Sequence[Any], limit: int) -> list[Any]:
        """Drafts of up to `limit` tokens."""

    @abstractmethod
    def defer(
        self, drafter: BaseDrafter, searches: Sequence[Any], limit: int, depth: int
    ) -> tuple[list[Any], list[DeferredDraft]] | None:
        """Drafts of placeholders, and the work that makes their tokens. `depth` is as far as is worth drafting."""

    @abstractmethod
    def select_all(self, searches: Sequence[Any], drafts: Sequence[Any], limit: int) -> list[Sequence[Draft]]:
        """Select all of each draft, except for the tokens that the logits processors ban."""

    @abstractmethod
    def score(self, drafts: Sequence[Any], calibration: Calibration, threshold: float) -> list[ScoredDraft]: ...

    @abstractmethod
    def better(self, first: ScoredDraft, second: ScoredDraft) -> ScoredDraft: ...

    @abstractmethod
    def surplus(self, scored: list[ScoredDraft], threshold: float) -> float:
        """The tokens for each row that the selected drafts are expected to give, less the cost of verifying them."""

    @abstractmethod
    def select(self, searches: Sequence[Any], scored: list[ScoredDraft], threshold: float) -> list[Sequence[Draft]]: ...

    @abstractmethod
    def select_with_deferred(
        self, searches: Sequence[Any], scored: list[ScoredDraft], deferred: Sequence[Any], threshold: float, limit: int
    ) -> list[Sequence[Draft]]:
        """Select all of the `deferred` drafts, and as much of the `scored` drafts as is worth verifying and fits."""

    @abstractmethod
    def snapshot(self, searches: Sequence[Any], drafts: Sequence[Any]) -> Sequence[Any]:
        """Put drafts in the form that `learn` needs. This is called before the step changes the searches."""

    @abstractmethod
    def learn(
        self, searches: Sequence[Any], lengths: Sequence[int], snapshots: Sequence[Any], calibration: Calibration
    ) -> None:
        """Compare drafts with what the step added to outputs of these `lengths`. Unverified drafts count too."""

    @abstractmethod
    def tokens_added(self, searches: Sequence[Any], lengths: Sequence[int]) -> float:
        """The mean number of tokens that the step added to outputs of these `lengths`."""
