"""Another, smaller model with the same vocabulary as the drafter. It needs no training."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from seqdraft.bundle.folder import Bundle
from seqdraft.errors import OptionError
from seqdraft.runtime.drafters.base import NO_FORECAST, BaseDrafter, Forecast
from seqdraft.runtime.drafters.draft import NOTHING, Draft
from seqdraft.runtime.drafters.input import InputDrafter
from seqdraft.runtime.drafters.run_ahead import Runner, guessing_needs, run_ahead
from seqdraft.runtime.drafters.scouts import order_holds, scout_apart
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.caches import Field, memory_field
from seqdraft.runtime.model.decoder import Decoder, Verdict
from seqdraft.runtime.model.encoder import Encoder
from seqdraft.runtime.model.verifier import open_verifier
from seqdraft.runtime.planning.planner import Planner
from seqdraft.runtime.request.tokenizer import Text
from seqdraft.runtime.row import Features, Needs, Row, Source, shared_length
from seqdraft.runtime.search.beams import BeamSearch
from seqdraft.runtime.search.logarithms import log_total

LEAST = 0.45  # the chance of the whole draft below which a further token is not worth a call of the model


def check_compatible(small: Bundle, verifier: Batch, text: Text) -> None:
    ours, theirs = verifier.bundle.manifest, small.manifest
    heard = [audio and (audio.mels, audio.positions) for audio in (ours.architecture.audio, theirs.architecture.audio)]
    if heard[0] != heard[1]:
        raise OptionError(
            f"{theirs.origin.model} cannot draft for {ours.origin.model}: their encoders read different inputs. "
            "Choose a model of the same family, and for speech one with as many mel bins."
        )
    sizes = [(m.architecture.encoder.vocab_size, m.architecture.decoder.vocab_size) for m in (ours, theirs)]
    if sizes[0] != sizes[1] or Text(small).vocabularies() != text.vocabularies():
        raise OptionError(
            f"{theirs.origin.model} cannot draft for {ours.origin.model}: their vocabularies differ. "
            "Choose a model with the same tokenizer."
        )


class ModelDrafter(BaseDrafter):
    """Keeps a batch of its own, with a stand-in for each row that it is asked about."""

    def __init__(self, verifier: Decoder, text: Text, own: Batch) -> None:
        super().__init__(verifier, text)
        self.own, self.batches, self._decoder = own, [own], open_verifier(own)
        self._planner = Planner(self._decoder, [InputDrafter(self._decoder, text)])
        self._reach = own.bundle.manifest.capacity.output
        self._stand_ins: dict[Row, Row] = {}
        ours, theirs = (batch.bundle.manifest.architecture for batch in (self.batch, own))
        self._memory: Field | None = None  # the verifier's encoding, where this model's would be the same
        if ours.audio and theirs.audio and ours.audio.encoder_sha256 == theirs.audio.encoder_sha256:
            self._memory = memory_field(ours.width)
            self.encoders = [Encoder(self.batch.encoder.graph, (self._memory,))]
            own.encoder = own.encoder._replace(graph=own.graphs["project"])

    def draft(self, rows: Sequence[Row], block_size: int) -> list[Draft]:
        with self._seated(rows, "scores", lambda row: len(row.output)) as stand_ins:
            for row, other in stand_ins.items():
                other.cached = min(other.cached, len(row.output), shared_length(other.output, row.output) + 1)
                other.output = row.output
            runners = [Runner(other, _probability, 1.0) for other in stand_ins.values()]
            depth = min(block_size, self._reach - max((len(row.output) for row in stand_ins), default=0))
            sure = run_ahead(self._decoder, self._planner, runners, depth, float, LEAST) if runners else []
        drafts = {
            row: Draft(runner.guesses(), each) for row, runner, each in zip(stand_ins, runners, sure, strict=True)
        }
        return [drafts.get(row, NOTHING) for row in rows]

    def forecast(self, searches: Sequence[BeamSearch], depth: int) -> list[Forecast]:
        by_row = {search.row: search for search in searches if not search.row.rules.foreign}
        with self._seated(list(by_row), "beams", lambda row: by_row[row].level) as stand_ins:
            scouts = [scout_apart(by_row[row], other) for row, other in stand_ins.items()]
            depth = min(depth, self._reach - max((by_row[row].level for row in stand_ins), default=0))
            sure = run_ahead(self._decoder, None, scouts, depth, order_holds, LEAST) if scouts else []
        found = {row: scout.forecast(each) for row, scout, each in zip(stand_ins, scouts, sure, strict=True)}
        return [found.get(search.row, NO_FORECAST) for search in searches]

    @contextmanager
    def _seated(self, rows: Sequence[Row], needs: Needs, length: Callable[[Row], int]) -> Iterator[dict[Row, Row]]:
        """Rows beyond the smaller model's own limits get no stand-in."""
        own = self.own
        old = self._stand_ins if own.rows else {}  # its caches may have been freed for another drafter's
        able = [row for row in rows if len(row.source) <= own.max_source and length(row) < self._reach][: own.max_rows]
        fresh: dict[str, Any] = {"top_k": 0, "lossy": False, "cached": 0, "slot": -1, "newest_state": None}
        new = {
            row: old.get(row) or replace(row, source=self._source(row), needs=guessing_needs(row, needs), **fresh)
            for row in able
        }
        self._stand_ins = new
        try:
            if old.keys() != new.keys():
                own.seat(set(old.values()) - set(new.values()), [row for row in new.values() if row.slot < 0])
            yield new
        except BaseException:
            own.clear()
            raise

    def _source(self, row: Row) -> Source:
        if self._memory is None:
            return row.source
        memory = self.batch.engine.download(self.batch.pool.view(self._memory).rows(row.slot, 1))
        return Features(memory[0, 0, : len(row.source)], len(row.source))


def _probability(verdict: Verdict, node: int, scores: np.ndarray | None) -> float:
    if scores is not None:
        return math.exp(scores.max() - log_total(scores))
    return math.exp(min(0.0, verdict.arrays["top_scores"][verdict.first + node, 0]))
