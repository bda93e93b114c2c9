"""Another, smaller model with the same vocabulary as the drafter. It needs no training."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from seqdraft.bundle.folder import Bundle
from seqdraft.engines.base import Engine
from seqdraft.errors import OptionError
from seqdraft.runtime.drafters.ahead import run_ahead
from seqdraft.runtime.drafters.base import Draft
from seqdraft.runtime.drafters.input import InputDrafter
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.decoder import Decoder, Verdict
from seqdraft.runtime.planning.planner import Planner
from seqdraft.runtime.request.tokenizer import Text
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.rules import shared_length


def check_compatible(small: Bundle, verifier: Batch, text: Text) -> None:
    ours, theirs = verifier.bundle.manifest, small.manifest
    sizes = [(m.architecture.encoder.vocab_size, m.architecture.decoder.vocab_size) for m in (ours, theirs)]
    if sizes[0] != sizes[1] or Text(small).vocabularies() != text.vocabularies():
        raise OptionError(
            f"{theirs.origin.model} cannot draft for {ours.origin.model}: their vocabularies differ. "
            "Choose a model with the same tokenizer."
        )


class ModelDrafter:
    """Keeps a batch of its own, with a stand-in for each row that it is asked about."""

    def __init__(self, engine: Engine, bundle: Bundle, text: Text) -> None:
        self.batch = Batch(engine, bundle)
        self._decoder = Decoder(self.batch, bundle.graph("verify"))
        self._planner = Planner(self._decoder, InputDrafter(text.starts_word))
        self._stand_ins: dict[Row, Row] = {}

    def draft(self, rows: Sequence[Row], block_size: int) -> list[Draft]:
        try:
            return self._draft(rows, block_size)
        except BaseException:
            self._stand_ins = {}
            self.batch.clear()
            raise

    def _draft(self, rows: Sequence[Row], block_size: int) -> list[Draft]:
        batch, reach = self.batch, self.batch.bundle.manifest.capacity.output
        # Rows beyond the smaller model's own limits go without a draft.
        able = [row for row in rows if len(row.source) <= batch.max_source and len(row.output) < reach]
        if not (able := able[: batch.max_rows]):
            return [Draft((), ())] * len(rows)
        old = self._stand_ins
        self._stand_ins = {row: old.get(row) or replace(row, needs="scores", cached=0, slot=-1) for row in able}
        for row, stand_in in self._stand_ins.items():
            same = min(stand_in.cached, len(row.output), shared_length(stand_in.output, row.output) + 1)
            stand_in.output, stand_in.cached = row.output, same
        runners = list(self._stand_ins.values())
        if old.keys() != self._stand_ins.keys():
            batch.seat(set(old.values()) - set(runners), [[row] for row in runners if row.slot < 0])
        size = min(block_size, reach - max(len(row.output) for row in able))
        drafts = run_ahead(self._decoder, self._planner, batch.rows, runners, size, _probabilities, least=0.45)
        found = dict(zip(able, drafts, strict=True))
        return [found.get(row, Draft((), ())) for row in rows]


def _probabilities(row: Row, verdict: Verdict, count: int) -> list[float]:
    return list(np.exp(verdict.arrays["top_scores"][verdict.read : verdict.read + count, 0]).tolist())
