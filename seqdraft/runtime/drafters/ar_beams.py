"""`ar` as a decoder that a beam search can run on."""

from collections.abc import Sequence

import numpy as np

from seqdraft.bundle.graphs import Graph
from seqdraft.runtime.drafters.distilled import CachingDrafter
from seqdraft.runtime.model.block import Block
from seqdraft.runtime.model.decoder import Pending, Verdict, by_node
from seqdraft.runtime.search.branches import BranchBlock

FAINTEST = 1e-9  # probability, so that its logarithm is finite


class BeamScorer:
    """Its few alternatives stand for the `scores` head's list. Of the rules it keeps only the bans."""

    def __init__(self, drafter: CachingDrafter, graph: Graph) -> None:
        self._drafter, self._graph, self.batch = drafter, graph, drafter.batch

    def run(self, blocks: Sequence[Block], pending: Pending | None = None) -> list[Verdict]:
        drafter, batch, kind = self._drafter, self.batch, self._drafter.config.kind
        starts, tokens = drafter.unread((), 1)  # a dummy in every slot
        branching = {slot: block for slot, block in enumerate(blocks) if isinstance(block, BranchBlock)}
        for slot, block in branching.items():
            starts[slot] = block.start
            tokens[slot] = tuple([node.token if node.parent else drafter.start for node in block.nodes])
            block.row.held[kind] = (drafter.start,) * block.row.cached  # so that dummies land past the tree
        given, states = drafter.block_inputs((), starts, tokens, [0] * len(starts))
        width = given["tokens"].shape[1]
        given["picks"] = np.tile(np.arange(width), (batch.size, 1))
        for slot, block in branching.items():
            given["positions"][slot, : len(block.nodes)] = block.positions
            block.mark(distances := given["distances"][slot])
            distances[: len(block.nodes)] += drafter.reach * (distances[: len(block.nodes)] > 0)
        arrays = drafter.launch(self._graph, given, states)
        ids = by_node(arrays["draft.ids"])
        scores = np.log(np.fmax(by_node(arrays["draft.confidence"]), np.float32(FAINTEST)))
        for slot, block in branching.items():
            for node, output in block.outputs():
                if edits := block.row.rules.edits_after(output):
                    place = slot * width + node
                    scores[place, [token in edits.banned for token in ids[place].tolist()]] = -np.inf
        outputs = {"top_ids": ids, "top_scores": scores, "top_logprobs": scores}
        outputs |= {"mass": np.ones(len(ids), np.float32), "target_logprobs": np.zeros(len(ids), np.float32)}
        return [Verdict(block, [], slot * width, outputs, drafter.verifier) for slot, block in enumerate(blocks)]
