"""The base class of our own drafters."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from seqdraft.runtime.draft import Draft
from seqdraft.runtime.model.batch import Batch, DrafterCaches
from seqdraft.runtime.model.drafts import DeferredDraft
from seqdraft.runtime.model.encoder import Encoder
from seqdraft.runtime.model.runner import ModelRunner
from seqdraft.runtime.row import RowState
from seqdraft.runtime.search.base import Search
from seqdraft.runtime.search.beams import BeamSearch
from seqdraft.runtime.text.tokenizer import Text

__all__ = ["BaseDrafter", "BeamDraft", "Draft", "DrafterSet"]


class BeamDraft(NamedTuple):
    """A guess at a beam search's next levels."""

    drafts: Sequence[Draft]  # the draft after each beam
    confidence: Sequence[float]  # for each level: the chance that the drafts hold all its beams, given earlier levels


NO_BEAM_DRAFT = BeamDraft((), ())


class BaseDrafter(ABC):
    """A subclass needs only `draft`. A constructor must not use the engine, since another thread may be stepping."""

    encoders: Sequence[Encoder] = ()  # the drafter's graphs that must run on each source, beside the model's encoder
    batches: Sequence[Batch] = ()  # a draft model's own batches, which hold its caches
    predicts_matches = False  # the drafter overrides `expects_a_match` with a real prediction
    can_defer = False  # the drafter implements `defer`
    own_caches = False  # the drafter's KV cache holds one sequence per slot, so each beam needs a call of its own

    def __init__(self, verifier: ModelRunner, text: Text) -> None:
        """`verifier` runs the model that is drafted for, which may itself be a draft model."""
        self.verifier, self.batch, self.text = verifier, verifier.batch, text

    @abstractmethod
    def draft(self, rows: Sequence[RowState], block_size: int) -> list[Draft]:
        """A draft of up to `block_size` tokens for each row."""

    def load(self) -> None:
        """Load ahead of time whatever the first draft would have to load."""
        return

    def expects_a_match(self, searches: Sequence[Search]) -> bool:
        """Whether to resume this paused drafter early. The check runs at every paused step, so it must be cheap.

        By default, a drafter gets another chance whenever all the searches are new.
        """
        return not any(search.row.slot.filled for search in searches)

    def token_cost(self, slope: float, beams: int) -> float:
        """The time to draft one token after each beam, in plain steps, which are verifier passes with no draft.

        Verifying one more token takes `slope` plain steps.
        """
        return 0.4 * slope * beams  # a drafter is a small fraction of the verifier, but its operators are slower

    def defer(self, rows: Sequence[RowState], block_size: int, depth: int) -> tuple[Draft, list[DeferredDraft]] | None:
        """Prepare to draft in the verifier's launch, so that the drafted tokens never leave the device.

        -> one draft of placeholders that serves every row, and the graphs to run that make the tokens
        """
        return None

    def draft_beams(self, searches: Sequence[BeamSearch], depth: int) -> list[BeamDraft]:
        """By default, each beam gets the draft that it would get as a row of its own."""
        beam_rows = [search.beam_rows() for search in searches]
        drafts: dict[RowState, Draft] = {}
        for asked in by_beam(beam_rows) if self.own_caches else [[row for rows in beam_rows for row in rows]]:
            drafts |= zip(asked, self.draft(asked, depth), strict=True)
        found = [[drafts[row] for row in rows] for rows in beam_rows]
        return [BeamDraft(each, [min(level) for level in zip(*map(_by_level, each), strict=False)]) for each in found]

    def branches(self, row: RowState) -> bool:
        """Whether a row's draft may be a tree."""
        return self.batch.takes_trees and not row.lossy


class DrafterSet:
    """The drafters that one `drafter` argument stands for, cheapest first, and what they need for each row."""

    def __init__(self, members: Sequence[BaseDrafter], *, custom: bool = False) -> None:
        """`custom` marks a user's own drafter, which is asked at every step and whose errors fail only its calls."""
        self.members, self.custom = members, custom
        self.encoders = [encoder for drafter in members for encoder in drafter.encoders]
        fields = frozenset(field for encoder in self.encoders for field in encoder.fields)
        self.caches = DrafterCaches(fields, frozenset(batch for drafter in members for batch in drafter.batches))

    def load(self) -> None:
        for drafter in self.members:
            drafter.load()


def by_beam(beam_rows: Sequence[Sequence[RowState]]) -> list[list[RowState]]:
    """Group the rows by beam index: every search's first beam, then every search's second beam, and so on."""
    return [[rows[beam] for rows in beam_rows if beam < len(rows)] for beam in range(max(map(len, beam_rows)))]


def _by_level(draft: Draft) -> list[float]:
    """The confidence of the first token at each depth."""
    levels: dict[int, float] = {}
    for depth, confidence in zip(draft.depths(), draft.confidence, strict=False):
        levels.setdefault(depth, confidence)
    return list(levels.values())
