"""Maps a drafter's stated confidence to the recent acceptance rate of such tokens, by bins."""

import itertools
from bisect import bisect
from collections.abc import Sequence

from seqdraft.runtime.draft import Draft

EDGES = (0.02, 0.07, 0.15, 0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.82, 0.88, 0.92, 0.95, 0.975, 0.99)
PRIOR_WEIGHT = 4  # the stated confidence counts as this many observations
MEMORY = 200  # observations in a bin before old ones fade


class Calibration:
    def __init__(self) -> None:
        bounds = (0.0, *EDGES, 1.0)
        self._kept = [(low + high) / 2 for low, high in itertools.pairwise(bounds)]
        self._seen = [PRIOR_WEIGHT] * len(self._kept)

    def chances(self, draft: Draft, least: float) -> list[float]:
        """The chance that each token and all its ancestors are accepted. A chain is cut where that falls to `least`."""
        chances: list[float] = []
        for parent, confidence in zip(draft.tree(), draft.confidence, strict=False):
            chance = (chances[parent] if parent >= 0 else 1.0) * self._kept[bisect(EDGES, confidence)]
            if chance <= least and draft.parents is None:
                break
            chances.append(chance)
        return chances

    def learn(self, draft: Draft, added: Sequence[int]) -> None:
        """Each node whose parent was right is a trial."""
        right = {-1: 0}  # node -> its depth
        nodes = zip(draft.tokens, draft.tree(), draft.confidence, strict=False)
        for node, (token, parent, confidence) in enumerate(nodes):
            if (depth := right.get(parent, len(added))) >= len(added):
                if draft.parents is None:
                    break
                continue
            index = bisect(EDGES, confidence)
            self._seen[index] = min(self._seen[index] + 1, MEMORY)
            self._kept[index] += ((token == added[depth]) - self._kept[index]) / self._seen[index]
            if token == added[depth]:
                right[node] = depth + 1
