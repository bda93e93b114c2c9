"""The twin: self-speculation, where the draft model is the verifier itself in a lower precision."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from seqdraft.bundle.folder import DRAFTER_KINDS
from seqdraft.bundle.graphs import CANDIDATES, Graph
from seqdraft.engines.base import OutOfMemory, Tensor
from seqdraft.runtime.draft import EMPTY_DRAFT, Draft
from seqdraft.runtime.drafters.base import NO_BEAM_DRAFT, BeamDraft
from seqdraft.runtime.drafters.draft_model import QUANTISATION_NOISE, DraftLoop, DraftModel, search_in_verifier_cache
from seqdraft.runtime.drafters.smaller_model import SmallerModelDrafter
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.block import WantedOutputs
from seqdraft.runtime.model.caches import source_fields
from seqdraft.runtime.model.encoder import Encoder
from seqdraft.runtime.model.head import Head, HeadCall, NotFinite
from seqdraft.runtime.model.launch import Arrays
from seqdraft.runtime.model.runner import ModelRunner
from seqdraft.runtime.row import RowState
from seqdraft.runtime.search.beams import BeamSearch
from seqdraft.runtime.text.tokenizer import Text

LOWEST = np.float32(-1e30)  # replaces a banned id's score of -inf, so that a margin is never NaN
log = logging.getLogger("seqdraft")

AnyDraft = TypeVar("AnyDraft")


class TwinDrafter(DraftModel):
    """On a CPU: the verifier's own decoder with quantised weights, which are several times faster to read.

    The twin reads the verifier's KV caches and writes past their ends, at places that the verifier then overwrites.
    """

    # The threshold balances two costs. Stopping a draft early costs a verifier pass, and drafting on past a wrong token
    # wastes about twenty of the twin's passes.
    min_probability = 0.83
    noise, helpers = QUANTISATION_NOISE, ("input", *DRAFTER_KINDS)

    def __init__(self, verifier: ModelRunner, text: Text, draft_loop: DraftLoop) -> None:
        super().__init__(verifier, text, draft_loop)
        graphs = self.batch.graphs
        if "twin_source" in graphs and graphs["twin_source"].outputs[0] in graphs["twin"].inputs:
            self.encoders = [*self.encoders, Encoder(graphs["twin_source"], source_fields(graphs["twin_source"]))]

    @staticmethod
    def missing(batch: Batch) -> str | None:
        if "twin" in batch.graphs or not (reason := batch.engine.twin_obstacle):
            return None
        here = f"{batch.bundle.manifest.precision} on {batch.engine.device}"
        return f"The twin cannot draft for this model in {here}, since {reason}. Use the drafter auto."

    def token_cost(self, slope: float, beams: int) -> float:
        """The twin reads a quarter as many bytes as the verifier, and its arithmetic is about twice as fast."""
        return 0.2 + 0.5 * beams * slope

    def draft(self, rows: Sequence[RowState], block_size: int) -> list[Draft]:
        # A row whose block is full of a forced prefix gets no draft, or the twin would read the prefix at every step.
        copies = {row: replace(row, slot=row.slot.fork(), lossy=False) for row in rows if row.room(block_size)}
        for row, other in copies.items():
            other.state = row.state
        # A larger batch is compute-bound, so drafting for the twin itself gives no speed-up.
        return self.draft_ahead(rows, copies, block_size, helped=self.batch.size == 1)

    def draft_beams(self, searches: Sequence[BeamSearch], depth: int) -> list[BeamDraft]:
        # The twin is several times noisier on the start token, and an error there wastes every later level.
        able = (search for search in searches if search.row.slot.filled and not search.row.processors.calls_back)
        ahead = {search: other for search in able if (other := search_in_verifier_cache(search, self.noise))}
        self.run_ahead(list(ahead.values()), depth, helped=self.batch.size == 1)
        return [ahead[search].draft() if search in ahead else NO_BEAM_DRAFT for search in searches]


def twin_runner(verifier: ModelRunner) -> ModelRunner:
    """A runner for the twin's graph on the verifier's own batch."""
    batch = verifier.batch
    return ModelRunner(TwinHead(batch, batch.graphs["twin"]), verifier.clock, batch.engine.twin_token_cost)


class TwinHead(Head):
    """The twin's head returns only its top k ids. Every other id is treated as impossible, which is safe in a draft."""

    steps_on_device = False

    def edits_on_host(self, wanted: WantedOutputs) -> bool:
        return True

    def graphs_and_outputs(self, call: HeadCall) -> tuple[list[Graph], list[str]]:
        wanted = call.wanted
        fetched = ["ranked", "ranked_logprobs" if wanted.beams else "ranked_scores", *["logits"] * wanted.logits]
        return list(self.graphs), fetched

    def read(self, outputs: Arrays, call: HeadCall, nodes: int, hidden: Tensor) -> list[int]:
        ids, scores = outputs["ranked"], outputs["ranked_logprobs" if call.wanted.beams else "ranked_scores"]
        for node, edits in call.node_edits:
            if any(map(edits.touches, listed := ids[node].tolist())):
                order, scores[node] = edits.rerank(listed, scores[node])
                ids[node] = ids[node, order]
        best = np.fmax(scores[:, :2], LOWEST)
        outputs["margins"] = best[:, 0] - best[:, 1]
        if call.wanted.beams:  # what the `scores` graph would give
            shape = nodes, min(CANDIDATES, self.batch.bundle.manifest.architecture.decoder.vocab_size)
            top_ids, top_scores = np.zeros(shape, ids.dtype), np.full(shape, -np.inf, np.float32)
            top_ids[:, : ids.shape[1]], top_scores[:, : ids.shape[1]] = ids, scores
            outputs |= {"top_ids": top_ids, "top_scores": top_scores, "top_logprobs": top_scores}
            outputs |= {"mass": np.ones(nodes, np.float32), "target_logprobs": np.zeros(nodes, np.float32)}
        return ids[:, 0].tolist()


class HalfTwinDrafter(SmallerModelDrafter):
    """On a GPU: the same model in half precision on our kernels."""

    min_probability, noise, helpers = (
        0.5,
        QUANTISATION_NOISE,
        (),
    )  # a verifier pass costs only a few of the twin's steps

    def token_cost(self, slope: float, beams: int) -> float:
        return 0.25 + 0.25 * beams * slope

    def draft(self, rows: Sequence[RowState], block_size: int) -> list[Draft]:
        return self._or_empty_on_failure(rows, lambda: SmallerModelDrafter.draft(self, rows, block_size), EMPTY_DRAFT)

    def draft_beams(self, searches: Sequence[BeamSearch], depth: int) -> list[BeamDraft]:
        rows = [search.row for search in searches]
        return self._or_empty_on_failure(
            rows, lambda: SmallerModelDrafter.draft_beams(self, searches, depth), NO_BEAM_DRAFT
        )

    def can_draft_for(self, row: RowState) -> bool:
        return super().can_draft_for(row) and NotFinite not in row.state

    def _or_empty_on_failure(
        self, rows: Sequence[RowState], draft: Callable[[], list[AnyDraft]], none: AnyDraft
    ) -> list[AnyDraft]:
        try:
            return draft()
        except (NotFinite, OutOfMemory) as error:
            cause = "overflowed in half precision" if isinstance(error, NotFinite) else "ran out of memory"
            log.info("The twin %s, so %d input(s) go on without it.", cause, len(rows))
            for row in rows:
                row.state[NotFinite] = True
            return [none] * len(rows)
