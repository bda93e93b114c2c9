"""From a trained drafter's output to a draft: the tree of its likeliest tokens."""

import heapq
from collections.abc import Collection, Sequence
from functools import lru_cache

from seqdraft.bundle.graphs import ALTERNATIVES
from seqdraft.runtime.draft import Draft, placeholder, pruned

# The typical acceptance rate of a position's top-k tokens by rank, for shaping a tree before its tokens are known.
TYPICAL_ACCEPTANCE, CHAIN = (0.62, 0.12, 0.05, 0.03), (1.0, 0.0, 0.0, 0.0)


class TreeShape:
    """The static tree in a drafter's flat output. Siblings come in groups of `ALTERNATIVES`, the root's first."""

    def __init__(self, groups: int, steps: int, after: dict[int, int]) -> None:
        """`after` maps a token's index in the output to the index of the group of its children."""
        self.groups, self.steps, self.after = groups, steps, after
        self.chain = [0]  # the indices of the greedy chain, which takes each first alternative
        while self.chain[-1] in after:
            self.chain.append(after[self.chain[-1]])

    def best_chain(self, tokens: Sequence[int], confidence: Sequence[float]) -> Draft:
        """The greedy chain. Here and in `best_tree`, `tokens` may hold only the first few steps."""
        places = [place for place in self.chain if place < len(tokens)]
        return Draft(tuple([tokens[place] for place in places]), [confidence[place] for place in places])

    def best_tree(
        self,
        tokens: Sequence[int],
        confidence: Sequence[float],
        budget: int,
        depth: int,
        least: float = 0.0,
        ends: Collection[int] = (),
    ) -> Draft:
        """The likeliest nodes, with the best chain first so that its keys need no moving if it is accepted.

        A node on a side branch must be likelier than `least`.
        """
        places, parents, trunk, branches = list[int](), list[int](), [-1], list[int]()
        # A heap of each node's negated probability, index, parent and depth.
        frontier: list[tuple[float, int, int, int]] = []

        def expand(first: int, parent: int, chance: float, level: int) -> None:
            for place in range(first, first + ALTERNATIVES) if level <= depth and first < len(tokens) else ():
                if tokens[place] not in ends:
                    heapq.heappush(frontier, (chance * min(confidence[place], 1.0), place, parent, level))

        expand(0, -1, -1.0, 1)
        while frontier and len(places) < budget:
            chance, place, parent, level = heapq.heappop(frontier)
            if parent == trunk[-1] or -chance > least:
                (trunk if parent == trunk[-1] else branches).append(len(places))
                expand(self.after.get(place, len(tokens)), len(places), chance, level + 1)
                places.append(place)
                parents.append(parent)
        whole = Draft([tokens[place] for place in places], [confidence[place] for place in places], parents)
        return pruned(whole, trunk[1:] + branches)


@lru_cache(maxsize=256)
def static_tree(shape: TreeShape, budget: int, branching: bool) -> Draft:
    """The best tree of placeholders, for tokens that the host will not see before they are verified."""
    usual = (TYPICAL_ACCEPTANCE if branching else CHAIN) * shape.groups
    return shape.best_tree([placeholder(index) for index in range(len(usual))], usual, budget, budget)
