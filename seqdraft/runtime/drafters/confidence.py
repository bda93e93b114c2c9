"""Estimating the probability that the verifier accepts a token which a draft model chose."""

import math
from collections.abc import Sequence

import numpy as np

from seqdraft.runtime.model.output import ModelOutput
from seqdraft.runtime.processors.logarithms import logsumexp

SCALES = (0.01, 0.02, 0.04, 0.08, 0.16, 0.32)  # the candidates for the size of quantisation's error in a logit
ERROR_FLOOR = 0.001  # the chance of a wrong token at any margin
CLEAR_MARGIN = 2.0  # above this margin between the top two logits, the chance of a wrong token is `ERROR_FLOOR`
DISCOUNT = 0.995  # the earlier evidence is discounted by this at each token whose margin is below `CLEAR_MARGIN`


class ProbabilityEstimator:
    """For a different model, the estimate is that model's own probability of the token."""

    output = "processed_logprobs"  # the head's output that holds the evidence
    certain = 0.0  # the evidence for a forced token

    def evidence(self, model_output: ModelOutput, node: int, scores: np.ndarray | None) -> float:
        """The number that the estimate is made from: here the token's log-probability, and in a subclass its margin.

        `scores` are the node's processed logits, if the logits processors ran on the host.
        """
        return (
            float(model_output.arrays[self.output][model_output.first + node])
            if scores is None
            else self._evidence_from_logits(scores)
        )

    def probability(self, evidence: float) -> float:
        """The probability that the verifier accepts a token with this evidence."""
        return math.exp(min(0.0, evidence))

    def learn(self, evidence: Sequence[float], drafted: Sequence[int], actual: Sequence[int]) -> None:
        """Learn from a draft, up to and including its first wrong token."""

    def _evidence_from_logits(self, scores: np.ndarray) -> float:
        return float(scores.max() - logsumexp(scores))


class MarginEstimator(ProbabilityEstimator):
    """For a quantised copy of the verifier, the estimate comes from the margin between its top two logits.

    How far quantisation moves logits differs severalfold between models, so the scale is learnt. The estimator keeps a
    posterior over scales s, where a token with margin m is wrong with probability exp(-m / s) / 2.
    """

    output, certain = "margins", math.inf

    def __init__(self) -> None:
        self._posterior = [1 / len(SCALES)] * len(SCALES)

    def probability(self, evidence: float) -> float:
        if not evidence < CLEAR_MARGIN:
            return 1 - ERROR_FLOOR
        return sum(
            belief * right for belief, right in zip(self._posterior, _probabilities_by_scale(evidence), strict=True)
        )

    def learn(self, evidence: Sequence[float], drafted: Sequence[int], actual: Sequence[int]) -> None:
        for margin, token, truth in zip(evidence, drafted, actual, strict=False):
            if margin < CLEAR_MARGIN:
                weights = [
                    belief**DISCOUNT * (right if token == truth else 1 - right)
                    for belief, right in zip(self._posterior, _probabilities_by_scale(margin), strict=True)
                ]
                total = sum(weights)
                self._posterior = [weight / total for weight in weights]
            if token != truth:
                return

    def _evidence_from_logits(self, scores: np.ndarray) -> float:
        best = scores.argmax()
        return float(scores[best] - max(scores[:best].max(initial=-np.inf), scores[best + 1 :].max(initial=-np.inf)))


def _probabilities_by_scale(margin: float) -> list[float]:
    return [1 - ERROR_FLOOR - 0.5 * math.exp(-margin / scale) for scale in SCALES]
