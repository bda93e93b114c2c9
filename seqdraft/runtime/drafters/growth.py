"""Growing a tree of guesses, likeliest first."""

import heapq
from collections.abc import Collection, Sequence

from seqdraft.runtime.draft import Draft, pruned


class Growth:
    """Node -1 is the output so far. A node's chance is that it and all its ancestors are right."""

    def __init__(self, depth: int, ends: Collection[int] = ()) -> None:
        """No node lies deeper than `depth`, and nothing follows one of `ends`."""
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.confidence: list[float] = []
        self.chances: dict[int, float] = {-1: 1.0}
        self.depths: dict[int, int] = {-1: 0}
        self._depth, self._ends = depth, ends
        self._open: list[tuple[float, int]] = []

    def add(self, parent: int, tokens: Sequence[int], confidence: Sequence[float]) -> None:
        goes_on = parent < 0 or (self.depths[parent] < self._depth and self.tokens[parent] not in self._ends)
        for token, value in zip(tokens, confidence, strict=False):
            node = len(self.tokens)
            value = value if value > 0 and goes_on else 0.0  # an overflow in a drafter should cost only time
            self.tokens.append(token)
            self.parents.append(parent)
            self.confidence.append(value)
            self.chances[node], self.depths[node] = self.chances[parent] * min(value, 1.0), self.depths[parent] + 1
            if self.depths[node] < self._depth and token not in self._ends:
                heapq.heappush(self._open, (-self.chances[node], node))

    def frontier(self, count: int) -> list[int]:
        """Take the likeliest nodes that have no children yet."""
        return [heapq.heappop(self._open)[1] for _ in range(min(count, len(self._open)))]

    def best_open(self) -> float:
        """The chance of the node that `frontier` would give first."""
        return -self._open[0][0] if self._open else 0.0

    def floor(self, budget: int) -> float:
        """The chance that a further node must beat to be among the best `budget`."""
        return heapq.nlargest(budget + 1, self.chances.values())[-1] if len(self.tokens) >= budget else 0.0

    def draft(self, budget: int, least: float = 0.0) -> Draft:
        """The likeliest nodes, with the best chain first so that it lies in line. `least` applies to the others."""
        whole = Draft(self.tokens, self.confidence, self.parents)
        best = [node for node in range(len(self.tokens)) if self.tokens[node] not in self._ends]
        if len(best) > budget:
            best = sorted(heapq.nlargest(budget, best, key=self.chances.__getitem__))
        trunk = [-1]
        for node in best:  # siblings are in order of chance
            if self.parents[node] == trunk[-1]:
                trunk.append(node)
        others = [node for node in best if self.chances[node] > least and node not in trunk]
        return pruned(whole, trunk[1:] + others)


def by_place(
    tokens: Sequence[Sequence[int]],
    confidence: Sequence[Sequence[float]],
    budget: int,
    least: float,
    ends: Collection[int],
) -> Draft:
    """The best tree where each place's alternatives [places, alternatives] do not depend on what comes before."""
    growth = Growth(len(tokens), ends)
    growth.add(-1, tokens[0], confidence[0])
    while growth.best_open() > max(least, growth.floor(budget)):
        (node,) = growth.frontier(1)
        growth.add(node, tokens[growth.depths[node]], confidence[growth.depths[node]])
    return growth.draft(budget, least)
