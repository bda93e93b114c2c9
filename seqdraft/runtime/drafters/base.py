"""The protocol that a user's drafter follows, and the base class of our own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from seqdraft.runtime.drafters.draft import Draft
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.decoder import Decoder, Pending
from seqdraft.runtime.model.encoder import Encoder
from seqdraft.runtime.request.tokenizer import Text
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.beams import BeamSearch

__all__ = ["BaseDrafter", "Draft", "Drafter", "Forecast"]


class Drafter(Protocol):
    def draft(self, rows: Sequence[Row], block_size: int) -> Sequence[Sequence[int] | Draft]:
        """For each row, guess the tokens that follow `row.output`: a list of ids, or a `Draft`.

        Any number will do; those past `block_size` are dropped. A wrong guess costs only time.
        """
        ...


class Forecast(NamedTuple):
    """Where a beam search will go."""

    drafts: Sequence[Draft]  # after each beam
    confidence: Sequence[float]  # for each level, that all its beams are in the drafts if those before it were


NO_FORECAST = Forecast((), ())


class BaseDrafter(ABC):
    """Only `draft` must be written. Making one must not use the engine, since another thread may be stepping."""

    encoders: Sequence[Encoder] = ()  # that must run for each source that it may draft for
    batches: Sequence[Batch] = ()  # in which it keeps caches apart from the verifier's
    own_caches = False  # it holds one output in each slot, so it cannot be asked about two beams of a row at once

    def __init__(self, verifier: Decoder, text: Text) -> None:
        """`verifier` is the decoder that it drafts for, which may be another drafter's."""
        self.verifier, self.batch, self.text = verifier, verifier.batch, text

    @classmethod
    def missing(cls, batch: Batch) -> str | None:
        """Why it cannot be used with this bundle and engine, and the fix."""
        return None

    @abstractmethod
    def draft(self, rows: Sequence[Row], block_size: int) -> list[Draft]:
        """For each row, up to `block_size` tokens."""

    def load(self) -> None:
        """Do ahead of time whatever the first draft would have to."""
        return

    def token_cost(self, slope: float, breadth: int) -> float:
        """The time for a token after each of `breadth` beams, in plain steps, where verifying one takes `slope`."""
        return 0.4 * slope * breadth  # a small fraction of the verifier, but with less efficient operators

    def queue(self, rows: Sequence[Row], block_size: int, depth: int) -> tuple[Draft, Pending] | None:
        """Draft in the verifier's own launch, if it can. -> the shape of every row's draft, and the work"""
        return None

    def forecast(self, searches: Sequence[BeamSearch], depth: int) -> list[Forecast]:
        """By default, each beam goes on as it would alone."""
        tips = [search.tips() for search in searches]
        lanes = [[rows[lane] for rows in tips if lane < len(rows)] for lane in range(max(map(len, tips)))]
        drafts: dict[Row, Draft] = {}
        for asked in lanes if self.own_caches else [[row for rows in tips for row in rows]]:
            drafts |= zip(asked, self.draft(asked, depth), strict=True)
        found = [[drafts[row] for row in rows] for rows in tips]
        return [Forecast(each, [min(level) for level in zip(*map(_by_level, each), strict=False)]) for each in found]

    def branches(self, row: Row) -> bool:
        """Whether a row's draft may be a tree."""
        return self.batch.takes_trees and not row.lossy


def _by_level(draft: Draft) -> list[float]:
    levels: dict[int, float] = {}
    depths = {-1: -1}
    for node, (parent, confidence) in enumerate(zip(draft.tree(), draft.confidence, strict=False)):
        depths[node] = depths[parent] + 1
        levels.setdefault(depths[node], confidence)
    return list(levels.values())
