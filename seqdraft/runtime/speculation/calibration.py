"""Histogram calibration: from a drafter's stated confidence to the recent acceptance rate of such tokens."""

import itertools
from bisect import bisect
from collections.abc import Sequence

from seqdraft.runtime.draft import Draft
from seqdraft.runtime.model.latency import WINDOW

BIN_EDGES = (0.02, 0.07, 0.15, 0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.82, 0.88, 0.92, 0.95, 0.975, 0.99)
PRIOR_WEIGHT = 4  # the stated confidence counts as this many observations


class Calibration:
    def __init__(self) -> None:
        self._rates = [(low + high) / 2 for low, high in itertools.pairwise((0.0, *BIN_EDGES, 1.0))]
        self._counts = [PRIOR_WEIGHT] * len(self._rates)

    def probabilities(self, draft: Draft, floor: float) -> list[float]:
        """The probability that each token and all its ancestors are accepted. A chain is cut at `floor`."""
        probabilities: list[float] = []
        for parent, confidence in zip(draft.tree(), draft.confidence, strict=False):
            probability = (probabilities[parent] if parent >= 0 else 1.0) * self._rates[bisect(BIN_EDGES, confidence)]
            if probability <= floor and draft.parents is None:
                break
            probabilities.append(probability)
        return probabilities

    def learn(self, draft: Draft, added: Sequence[int]) -> None:
        """Compare a draft with the tokens that the step `added`. Each node whose parent was right is an observation."""
        right = {-1: 0}  # node -> its depth
        nodes = zip(draft.tokens, draft.tree(), draft.confidence, strict=False)
        for node, (token, parent, confidence) in enumerate(nodes):
            if (depth := right.get(parent, len(added))) >= len(added):
                if draft.parents is None:
                    break
                continue
            index = bisect(BIN_EDGES, confidence)
            self._counts[index] = min(self._counts[index] + 1, WINDOW)
            self._rates[index] += ((token == added[depth]) - self._rates[index]) / self._counts[index]
            if token == added[depth]:
                right[node] = depth + 1
