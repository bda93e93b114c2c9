"""Which tokens sampling may draw, in transformers' order of steps."""

import numpy as np

from seqdraft.runtime.request.options import Sampling


def candidates(options: Sampling, ids: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Ids [n] and their float64 scores [n] -> those that may be drawn, and their scores after the temperature.

    With `top_k`, the ids need only include the best k and all that tie with them. Tied ids come in rising order.
    """
    if 0 < options.top_k < len(scores):
        kept = np.flatnonzero(scores >= np.partition(scores, -options.top_k)[-options.top_k])
        ids, scores = ids[kept], scores[kept]
    scores = scores / options.temperature
    if options.top_p < 1 and scores.max() > -np.inf:  # the settings can ban every token
        order = np.argsort(-scores, kind="stable")
        mass = np.cumsum(np.exp(scores[order] - scores[order[0]]))
        order = order[: np.searchsorted(mass, options.top_p * mass[-1]) + 1]
        ids, scores = ids[order], scores[order]
    return ids, scores
