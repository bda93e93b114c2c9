"""Another, smaller model with the same vocabulary as the drafter. It needs no training."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from seqdraft.bundle.folder import Bundle
from seqdraft.errors import OptionError
from seqdraft.runtime.draft import Draft
from seqdraft.runtime.drafters.base import NO_BEAM_DRAFT, BeamDraft
from seqdraft.runtime.drafters.draft_model import OTHER_MODEL_NOISE, DraftLoop, DraftModel, search_in_own_cache
from seqdraft.runtime.ids import shared_length
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.encoder import Encoder
from seqdraft.runtime.model.runner import ModelRunner
from seqdraft.runtime.row import Features, RowState, Slot, Source
from seqdraft.runtime.search.beams import BeamSearch
from seqdraft.runtime.text.tokenizer import Text


def check_compatible(small: Bundle, verifier: Batch, text: Text) -> None:
    ours, theirs = verifier.bundle.manifest, small.manifest
    windows = [each and (each.mels, each.positions) for each in (ours.architecture.audio, theirs.architecture.audio)]
    refusal = f"{theirs.origin.model} cannot draft for {ours.origin.model}"
    if windows[0] != windows[1]:
        fix = "Choose a model of the same family, and for speech one with as many mel bins."
        raise OptionError(f"{refusal}: their encoders read different inputs. {fix}")
    sizes = [(m.architecture.encoder.vocab_size, m.architecture.decoder.vocab_size) for m in (ours, theirs)]
    if sizes[0] != sizes[1] or Text(small).vocabularies() != text.vocabularies():
        raise OptionError(f"{refusal}: their vocabularies differ. Choose a model with the same tokenizer.")


class SmallerModelDrafter(DraftModel):
    """A draft model with its own batch and KV caches, which hold a copy of each row that it drafts for."""

    min_probability, noise = 0.45, OTHER_MODEL_NOISE
    helpers: Sequence[str] = ("input",)

    def __init__(self, verifier: ModelRunner, text: Text, draft_loop: DraftLoop) -> None:
        super().__init__(verifier, text, draft_loop)
        self.own = own = self.runner.batch
        self.batches = [own]
        self._copies: dict[RowState, RowState] = {}
        ours, theirs = (batch.bundle.manifest.architecture.audio for batch in (self.batch, own))
        self._shares_encoder = bool(ours and theirs and ours.encoder_sha256 == theirs.encoder_sha256)
        if self._shares_encoder:
            self.encoders = [*self.encoders, Encoder(self.batch.encoder.graph, (self.batch.memory,))]
            own.encoder = own.encoder._replace(graph=own.graphs["project"])

    def draft(self, rows: Sequence[RowState], block_size: int) -> list[Draft]:
        with self._with_slots(rows, lambda row: len(row.output)) as copies:
            for row, other in copies.items():
                other.slot.keep(min(other.slot.filled, len(row.output), shared_length(other.output, row.output) + 1))
                other.output = row.output
            depth = min(block_size, self.own.max_output - max((len(row.output) for row in copies), default=0))
            return self.draft_ahead(rows, copies, depth, helped=True)

    def draft_beams(self, searches: Sequence[BeamSearch], depth: int) -> list[BeamDraft]:
        by_row = {search.row: search for search in searches if not search.row.processors.calls_back}
        with self._with_slots(list(by_row), lambda row: by_row[row].level) as copies:
            ahead = {row: search_in_own_cache(by_row[row], other, self.noise) for row, other in copies.items()}
            depth = min(depth, self.own.max_output - max((by_row[row].level for row in copies), default=0))
            self.run_ahead(list(ahead.values()), depth, helped=False)
        return [ahead[search.row].draft() if search.row in ahead else NO_BEAM_DRAFT for search in searches]

    def can_draft_for(self, row: RowState) -> bool:
        return len(row.source) <= self.own.max_source

    @contextmanager
    def _with_slots(
        self, rows: Sequence[RowState], length: Callable[[RowState], int]
    ) -> Iterator[dict[RowState, RowState]]:
        """Give the copies of these rows slots in the draft model's batch.

        A row past the model's limits gets no copy.
        """
        own = self.own
        old = self._copies if own.rows else {}  # the caches may have been freed to make room for another drafter's
        able = [row for row in rows if self.can_draft_for(row) and length(row) < own.max_output][: own.max_rows]
        new = {row: old.get(row) or replace(row, source=self._source(row), slot=Slot(), lossy=False) for row in able}
        self._copies = new
        try:
            if old.keys() != new.keys():
                joining = [row for row in new.values() if row.slot.index < 0]
                own.assign_slots(set(old.values()) - set(new.values()), joining)
            yield new
        except BaseException:
            own.clear()
            raise

    def _source(self, row: RowState) -> Source:
        if not self._shares_encoder:
            return row.source
        memory = self.batch.engine.download(self.batch.pool.view(self.batch.memory).rows(row.slot.index, 1))
        return Features(memory[0, 0, : len(row.source)], len(row.source))
