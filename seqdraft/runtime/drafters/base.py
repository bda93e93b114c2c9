"""The base class of our own drafters."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from seqdraft.runtime.draft import DeviceDraft, Draft
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.decoder import Decoder, QueuedDraft
from seqdraft.runtime.model.encoder import Encoder
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.base import Search
from seqdraft.runtime.search.beams import BeamSearch
from seqdraft.runtime.text.tokenizer import Text

__all__ = ["BaseDrafter", "BeamDraft", "Draft"]


class BeamDraft(NamedTuple):
    """A guess at a beam search's next levels."""

    drafts: Sequence[Draft]  # after each beam
    confidence: Sequence[float]  # for each level, that all its beams are in the drafts if those before it were


NO_BEAM_DRAFT = BeamDraft((), ())


class BaseDrafter(ABC):
    """Only `draft` must be written. Making one must not use the engine, since another thread may be stepping."""

    encoders: Sequence[Encoder] = ()  # its own graphs that must run on each source, beside the model's encoder
    batches: Sequence[Batch] = ()  # a draft model's own caches
    foresees = False  # `expects_a_match` tells when it is worth asking again
    own_caches = False  # it holds one output in each slot, so it cannot be asked about two beams of a row at once

    def __init__(self, verifier: Decoder, text: Text) -> None:
        """`verifier` is the decoder that it drafts for, which may be another drafter's."""
        self.verifier, self.batch, self.text = verifier, verifier.batch, text

    @abstractmethod
    def draft(self, rows: Sequence[Row], block_size: int) -> list[Draft]:
        """For each row, up to `block_size` tokens."""

    def load(self) -> None:
        """Do ahead of time whatever the first draft would have to."""
        return

    def expects_a_match(self, searches: Sequence[Search]) -> bool:
        """Whether its drafts would now be kept, although lately they have not paid. This must cost next to nothing."""
        return False

    def token_cost(self, slope: float, breadth: int) -> float:
        """The time for a token after each of `breadth` beams, in plain steps, where verifying one takes `slope`."""
        return 0.4 * slope * breadth  # a small fraction of the verifier, but with less efficient operators

    def queue(self, rows: Sequence[Row], block_size: int, depth: int) -> tuple[DeviceDraft, list[QueuedDraft]] | None:
        """Draft in the verifier's own launch, if it can. -> the shape of every row's draft, and its parts of that"""
        return None

    def draft_beams(self, searches: Sequence[BeamSearch], depth: int) -> list[BeamDraft]:
        """By default, each beam goes on as it would alone."""
        beam_rows = [search.beam_rows() for search in searches]
        drafts: dict[Row, Draft] = {}
        for asked in by_beam(beam_rows) if self.own_caches else [[row for rows in beam_rows for row in rows]]:
            drafts |= zip(asked, self.draft(asked, depth), strict=True)
        found = [[drafts[row] for row in rows] for rows in beam_rows]
        return [BeamDraft(each, [min(level) for level in zip(*map(_by_level, each), strict=False)]) for each in found]

    def branches(self, row: Row) -> bool:
        """Whether a row's draft may be a tree."""
        return self.batch.takes_trees and not row.lossy


def by_beam(beam_rows: Sequence[Sequence[Row]]) -> list[list[Row]]:
    """Each search's first beam, then each one's second, and so on."""
    return [[rows[beam] for rows in beam_rows if beam < len(rows)] for beam in range(max(map(len, beam_rows)))]


def _by_level(draft: Draft) -> list[float]:
    """The confidence of the first token at each depth."""
    levels: dict[int, float] = {}
    for depth, confidence in zip(draft.depths(), draft.confidence, strict=False):
        levels.setdefault(depth, confidence)
    return list(levels.values())
