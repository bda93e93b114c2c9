"""The step of speculative decoding. The verifier and every draft model run this same step."""

from collections.abc import Sequence
from typing import Protocol

from seqdraft.runtime.model.batch import UNLIMITED
from seqdraft.runtime.model.drafts import Drafts
from seqdraft.runtime.model.runner import ModelRunner
from seqdraft.runtime.search.base import Search


class Proposer(Protocol):
    """What the loop needs of the speculator."""

    def propose(self, searches: Sequence[Search], max_tokens: int) -> Drafts: ...

    def update(self, drafts: Drafts) -> None: ...


class Loop:
    def __init__(self, runner: ModelRunner, speculator: Proposer) -> None:
        self.runner, self.speculator = runner, speculator

    def step(self, searches: Sequence[Search], max_tokens: int = UNLIMITED) -> Drafts:
        """Advance the search in each slot of the batch. No search has a use for more than `max_tokens` new tokens."""
        drafts = self.speculator.propose(searches, max_tokens)
        model_outputs = self.runner.execute(searches, drafts, max_tokens)
        for search, model_output in zip(searches, model_outputs, strict=True):
            search.accept(model_output)
        self.speculator.update(drafts)
        return drafts
