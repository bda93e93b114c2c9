"""Which tokens sampling may draw, in transformers' order of steps."""

import numpy as np

from seqdraft.runtime.settings.groups import Sampling


def candidates(options: Sampling, ids: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Ids [n] and their float64 scores [n] -> those that may be drawn, and their scores after the temperature.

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
    """Finite scores [n] -> bool [n]: the tokens whose surprise is nearest the entropy, up to this much probability."""
    logprobs = scores - np.log(np.exp(scores).sum())
    chances = np.exp(logprobs)
    distance = np.abs(logprobs - chances @ logprobs)
    order = np.argsort(distance)
    last = min(int(np.searchsorted(np.cumsum(chances[order]), mass)), len(order) - 1)
    return distance <= distance[order[last]]
