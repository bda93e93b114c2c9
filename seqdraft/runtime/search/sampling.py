"""Sampling by the Gumbel-max trick, with noise that depends only on the seed, the position and the token.

The sample at each position is then a fixed function of the verifier's scores there. A drafted token is accepted
where it equals the sample, so drafting changes neither the distribution nor a seed's text.
"""

import hashlib

import numpy as np

from seqdraft.runtime.ids import Ids
from seqdraft.runtime.model.output import ModelOutput
from seqdraft.runtime.processors.logarithms import log_softmax
from seqdraft.runtime.search.acceptance import GreedyAcceptance
from seqdraft.runtime.settings.groups import Sampling

# SplitMix64's increment and final shift, and the low bits that are dropped to leave a float64's 52.
GOLDEN, LAST_SHIFT, SPARE_BITS = np.array([0x9E3779B97F4A7C15, 31, 12], np.uint64)
MIXING = [tuple(pair) for pair in np.array([(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)], np.uint64)]


def noise_key(seed: int, source: Ids | bytes, repeat: int) -> int:
    """A seed for one sample. It does not depend on the source's index in the call, and differs for each repeat."""
    return int.from_bytes(hashlib.sha256(repr((seed, tuple(source), repeat)).encode()).digest()[:8])


class SampledAcceptance(GreedyAcceptance):
    keep = GreedyAcceptance.walk

    def __init__(self, options: Sampling, key: int) -> None:
        self._options, self._key = options, key

    def choose(self, model_output: ModelOutput, node: int, output: Ids) -> int:
        row, arrays, place = model_output.block.row, model_output.arrays, model_output.first + node
        if model_output.block.wanted.top_k and not (
            arrays["tied"][place] and arrays["top_scores"][place, -1] > -np.inf
        ):
            ids, scores = arrays["top_ids"][place], arrays["top_scores"][place]
            if self._options.top_p < 1:  # top-p cuts between tied ids by their order
                ids, scores = ids[order := np.argsort(ids)], scores[order]
            scores = scores.astype(np.float64)
        else:
            scores = row.processors.process(output, model_output.logits(node).astype(np.float64))
            ids = np.arange(len(scores))
        ids, scores = candidates(self._options, ids, scores)
        return int(ids[(scores + _gumbel(self._key, len(output), ids)).argmax()])


def _gumbel(key: int, place: int, ids: np.ndarray) -> np.ndarray:
    """Standard Gumbel noise for these tokens, from the SplitMix64 generator read at their own counters."""
    bits = ids.astype(np.uint64)
    bits *= GOLDEN
    bits += np.uint64((key + (place << 32) * int(GOLDEN)) % 2**64)
    for shift, factor in MIXING:
        bits ^= bits >> shift
        bits *= factor
    bits ^= bits >> LAST_SHIFT
    return -np.log(-np.log(((bits >> SPARE_BITS) + 0.5) * 2.0**-52))


def candidates(options: Sampling, ids: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Apply top-k, temperature, top-p, min-p and typical-p to `ids` [n] and their float64 `scores` [n].

    With `top_k`, the ids need only include the best k and all that tie with them. Tied ids come in rising order.
    """
    if 0 < options.top_k < len(scores):
        kept = np.flatnonzero(scores >= np.partition(scores, -options.top_k)[-options.top_k])
        ids, scores = ids[kept], scores[kept]
    scores = scores / options.temperature
    if (best := scores.max()) == -np.inf:  # the settings can ban every token
        return ids, scores
    if options.top_p < 1:
        order = np.argsort(-scores, kind="stable")
        mass = np.cumsum(np.exp(scores[order] - best))
        order = order[: np.searchsorted(mass, options.top_p * mass[-1]) + 1]
        ids, scores = ids[order], scores[order]
    if options.min_p > 0:
        kept = np.flatnonzero(np.exp(scores - best) >= options.min_p)
        ids, scores = ids[kept], scores[kept]
    if options.typical_p < 1:
        kept = np.flatnonzero(scores > -np.inf)
        kept = kept[_typical(scores[kept] - best, options.typical_p)]
        ids, scores = ids[kept], scores[kept]
    return ids, scores


def _typical(scores: np.ndarray, mass: float) -> np.ndarray:
    """Finite scores [n] -> bool [n]: the tokens whose surprisal is nearest the entropy, up to a total of `mass`."""
    logprobs = log_softmax(scores)
    probabilities = np.exp(logprobs)
    distance = np.abs(logprobs - probabilities @ logprobs)
    order = np.argsort(distance)
    last = min(int(np.searchsorted(np.cumsum(probabilities[order]), mass)), len(order) - 1)
    return distance <= distance[order[last]]
