"""Numerically stable log-softmax and log-sum-exp."""

import numpy as np


def log_softmax(scores: np.ndarray) -> np.ndarray:
    shifted = scores - scores.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def logsumexp(scores: np.ndarray) -> float:
    """log(sum(exp(scores))), which is -inf if there are no scores."""
    best = float(scores.max(initial=-np.inf))
    return best if best == -np.inf else best + float(np.log(np.exp(scores - best).sum()))
