"""The twin on the CPU: the verifier's own decoder with quantised weights, which are several times faster to read."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from seqdraft.bundle.folder import DRAFTER_KINDS
from seqdraft.bundle.graphs import CANDIDATES, Graph
from seqdraft.engines.base import Tensor
from seqdraft.runtime.draft import Draft
from seqdraft.runtime.drafters.base import NO_FORECAST, Forecast
from seqdraft.runtime.drafters.confidence import ByMargin
from seqdraft.runtime.drafters.lookahead import LookaheadDrafter
from seqdraft.runtime.drafters.lookahead_beams import ROUNDING, search_in_place
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.block import Wanted
from seqdraft.runtime.model.caches import source_fields
from seqdraft.runtime.model.decoder import Decoder
from seqdraft.runtime.model.encoder import Encoder
from seqdraft.runtime.model.head import Head, HeadCall
from seqdraft.runtime.model.inputs import Layout
from seqdraft.runtime.model.launch import Arrays
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.beams import BeamSearch
from seqdraft.runtime.text.tokenizer import Text

LOWEST = np.float32(-1e30)  # in place of a banned id's score, so that a margin is always a number


class TwinDrafter(LookaheadDrafter):
    """Reads the verifier's caches and writes past their ends, where verifying then overwrites it."""

    least = 0.83  # stopping costs a verifier call, and running on past a wrong token costs about twenty of the twin's
    helpers = ("input", *DRAFTER_KINDS)

    def __init__(self, verifier: Decoder, text: Text) -> None:
        super().__init__(verifier, text)
        graphs, token_cost = self.batch.graphs, self.batch.engine.twin_token_cost
        self.decoder = Decoder(TwinHead(self.batch, graphs["twin"]), verifier.clock, token_cost)
        self.judge = ByMargin()
        if "twin_source" in graphs:
            self.encoders = [Encoder(graphs["twin_source"], source_fields(graphs["twin_source"]))]

    @classmethod
    def missing(cls, batch: Batch) -> str | None:
        if "twin" in batch.graphs or not (reason := batch.engine.twin_obstacle):
            return None
        here = f"{batch.bundle.manifest.precision} on {batch.engine.device}"
        return f"The twin cannot draft for this model in {here}, since {reason}. Use the drafter auto."

    def token_cost(self, slope: float, breadth: int) -> float:
        """It reads a quarter as much, and its arithmetic is about twice as fast."""
        return 0.2 + 0.5 * breadth * slope

    def draft(self, rows: Sequence[Row], block_size: int) -> list[Draft]:
        # A row that is still reading a forced prefix has no room, and the twin would read it all again at every step.
        stand_ins = {row: replace(row, slot=row.slot.fork(), lossy=False) for row in rows if row.room(block_size)}
        for row, other in stand_ins.items():
            other.state = row.state
        return self.draft_ahead(rows, stand_ins, block_size, helped=self.batch.size == 1)  # or it is all arithmetic

    def forecast(self, searches: Sequence[BeamSearch], depth: int) -> list[Forecast]:
        # It is several times noisier on the start token, and a slip there wastes every later level.
        able = (search for search in searches if search.row.slot.filled and not search.row.rules.calls_back)
        ahead = {search: other for search in able if (other := search_in_place(search, ROUNDING))}
        self.run_ahead(list(ahead.values()), depth, helped=self.batch.size == 1)
        return [ahead[search].forecast() if search in ahead else NO_FORECAST for search in searches]


class TwinHead(Head):
    """The twin only guesses, so it takes no id but its best few to be possible."""

    steps_on_device = False

    def edits_on_host(self, wanted: Wanted) -> bool:
        return True

    def chain(self, call: HeadCall, layout: Layout) -> tuple[list[Graph], list[str]]:
        wanted = call.wanted
        fetched = ["ranked", "ranked_logprobs" if wanted.beams else "ranked_scores", *["logits"] * wanted.logits]
        return list(self.graphs), fetched

    def read(self, outputs: Arrays, call: HeadCall, nodes: int, hidden: Tensor) -> list[int]:
        ids, scores = outputs["ranked"], outputs["ranked_logprobs" if call.wanted.beams else "ranked_scores"]
        for node, edits in call.listed:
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
