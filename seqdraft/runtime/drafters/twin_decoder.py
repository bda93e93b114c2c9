"""The twin as a decoder. It guesses from its best few ids, so it needs none of the verifier's heads."""

import numpy as np

from seqdraft.bundle.graphs import CANDIDATES, Graph
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.decoder import Decoder, Shape, by_node
from seqdraft.runtime.model.edits import EDITS
from seqdraft.runtime.model.launch import Arrays

FEW = 3  # tokens in a call, up to which the twin's narrow form is faster than its wide one
TOKEN_COST = 0.25  # of a call, for each further token
LOWEST = np.float32(-1e30)  # in place of a banned id's score, so that a margin is always a number


class TwinDecoder(Decoder):
    """A verdict for one output has `margin`: how far each node's best allowed id is ahead of the next."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch, batch.graphs["twin"], batch.graphs["wide_twin"], token_cost=TOKEN_COST)

    def _chain(self, shape: Shape) -> tuple[list[Graph], list[str]]:
        wanted = ["ranked", "ranked_logprobs" if "beams" in shape.needs else "ranked_scores"]
        wanted += [*["logits"] * ("logits" in shape.needs), *(EDITS if shape.edits else ())]
        # The narrow form takes one row, or one token from each. Only it reads the int8 copy of a window.
        fits = "beams" not in shape.needs and (shape.caches[0] == 1 or shape.width == 1)
        pays = shape.nodes[1] <= FEW or (shape.width == 1 and "twin_source" in self.batch.graphs)
        return [self.graphs[0 if fits and pays else 1]], wanted

    def _read(self, arrays: Arrays, shape: Shape) -> tuple[list[int], Arrays]:
        beams = "beams" in shape.needs
        ids, scores = by_node(arrays["ranked"]), by_node(arrays["ranked_logprobs" if beams else "ranked_scores"])
        if shape.edits:
            ids, scores = _edited(ids, scores, *(by_node(arrays[name]) for name in EDITS))
        best = np.fmax(scores[:, :2], LOWEST)
        outputs = self._candidates(ids, scores) if beams else {"margin": best[:, 0] - best[:, 1]}
        if "logits" in arrays:
            outputs["logits"] = by_node(arrays["logits"])
        return ids[:, 0].tolist(), outputs

    def _candidates(self, ids: np.ndarray, scores: np.ndarray) -> Arrays:
        """What the `scores` head would give, if no other id were possible."""
        nodes, count = ids.shape
        shape = nodes, min(CANDIDATES, self._architecture.decoder.vocab_size)
        top_ids, top_scores = np.zeros(shape, ids.dtype), np.full(shape, -np.inf, np.float32)
        top_ids[:, :count], top_scores[:, :count] = ids, scores
        outputs = {"top_ids": top_ids, "top_scores": top_scores, "top_logprobs": top_scores}
        return outputs | {"mass": np.ones(nodes, np.float32), "target_logprobs": np.zeros(nodes, np.float32)}


def _edited(
    ids: np.ndarray, scores: np.ndarray, edited: np.ndarray, penalties: np.ndarray, biases: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Ids and their scores [nodes, RANKED], in order again after each node's edits [nodes, edits]."""
    nodes, places, entries = np.nonzero(ids[:, :, None] == edited[:, None, :])
    if not len(nodes):
        return ids, scores
    shifted, penalty = scores[nodes, places] + biases[nodes, entries], penalties[nodes, entries]
    scores = scores.copy()
    scores[nodes, places] = np.where(shifted < 0, shifted * penalty, shifted / penalty)
    order = np.argsort(-scores, axis=1, kind="stable")
    return np.take_along_axis(ids, order, axis=1), np.take_along_axis(scores, order, axis=1)
