"""From a drafter's stated confidence to how often such tokens have lately been kept."""

import itertools
from bisect import bisect
from collections.abc import Sequence

from seqdraft.runtime.drafters.base import Draft

EDGES = (0.15, 0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.82, 0.88, 0.92, 0.95, 0.975, 0.99)
PRIOR_WEIGHT = 4  # the drafter's own word counts as this many observations
MEMORY = 200  # observations in a bin before old ones fade


class Calibration:
    def __init__(self) -> None:
        bounds = (0.05, *EDGES, 1.0)
        self._kept = [(low + high) / 2 for low, high in itertools.pairwise(bounds)]
        self._seen = [PRIOR_WEIGHT] * len(self._kept)

    def chances(self, draft: Draft, least: float) -> list[float]:
        """The chance that each token is kept with all before it, for as long as that exceeds `least`."""
        chance, chances = 1.0, []
        for _, confidence in zip(draft.tokens, draft.confidence, strict=False):
            if (chance := chance * self._kept[bisect(EDGES, confidence)]) <= least:
                break
            chances.append(chance)
        return chances

    def learn(self, draft: Draft, added: Sequence[int]) -> None:
        for token, confidence, actual in zip(draft.tokens, draft.confidence, added, strict=False):
            index = bisect(EDGES, confidence)
            self._seen[index] = min(self._seen[index] + 1, MEMORY)
            self._kept[index] += ((token == actual) - self._kept[index]) / self._seen[index]
            if token != actual:
                break
