"""A block: one row's query tokens in one forward pass, and their attention mask."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from seqdraft.runtime.ids import Ids
from seqdraft.runtime.row import RowState


class WantedOutputs(NamedTuple):
    """The outputs that a search needs after each token. A call computes the union over its rows."""

    best: bool = False  # the best allowed id
    confidence: bool = False  # and its log-probability among those allowed, and its lead over the next
    ranked: bool = False  # the best few ids in order
    logprobs: bool = False  # the same with the model's own log-probabilities, and that of the block's `target`
    top_k: int = 0  # the same, to sample from this many
    mass: bool = False  # with those lists: the probability of all that is allowed
    beams: bool = False  # penalties apply to log-probabilities, and not to logits
    logits: bool = False  # every score, before any rule, since the host applies them all
    no_speech: int = 0  # the probability of the token with this id


BEST, LOGITS = WantedOutputs(best=True), WantedOutputs(logits=True)


class Block:
    """The tokens that are not yet in the KV cache, usually just the newest, and then a draft. Each token is a node.

    This class is a chain. Node i lies at place `start + i` of the cache, and its scores choose that output position.
    """

    __slots__ = ("first_choice", "row", "start", "tokens", "wanted")

    def __init__(self, row: RowState, tokens: Ids, start: int, first_choice: int, wanted: WantedOutputs = BEST) -> None:
        self.row = row
        self.tokens = tokens
        self.start = start
        # The node of the output's newest token. It lies past the block's end while a long forced prefix is being read.
        self.first_choice = first_choice
        self.wanted = wanted

    def chain_length(self) -> int:
        """How many nodes form a chain from the first node."""
        return len(self.tokens)

    def known_nodes(self) -> int:
        """How many nodes come before the first placeholder."""
        tokens = self.tokens
        return len(tokens) if tokens[-1] >= 0 else next(node for node, token in enumerate(tokens) if token < 0)

    def resolve(self, known: int, tokens: Ids) -> None:
        """Put real tokens in place of the placeholders, which follow the first `known` nodes."""
        self.tokens = self.tokens[:known] + tokens

    @property
    def positions(self) -> Sequence[int]:
        return range(self.start, self.start + len(self.tokens))

    def children(self, node: int) -> Sequence[int]:
        return range(node + 1, min(node + 2, len(self.tokens)))

    def path(self, node: int) -> Sequence[int]:
        return range(node + 1)

    def outputs(self) -> Iterator[tuple[int, Ids]]:
        """The nodes whose choices may be wanted and whose tokens the host knows, each with the output before it."""
        output = self.row.output
        for node in range(self.first_choice, self.known_nodes()):
            if node > self.first_choice:
                output += self.tokens[node : node + 1]
            yield node, output

    def target(self, node: int, known: int) -> int:
        """The token whose log-probability after a node is wanted. The host knows the tokens of `known` nodes."""
        following = self.tokens[node + 1] if node + 1 < known else 0
        return self.row.processors.forced.get(self.positions[node], following)

    def mark(self, distances: np.ndarray) -> None:
        """Correct `distances` [nodes, keys], which come as if the cache held one chain."""

    def write_parents(self, parents: np.ndarray) -> None:
        """Correct `parents` [keys], which come as if the cache held one chain."""


class TreeBlock(Block):
    """Each node sees the output so far and its own ancestors. A parent comes before its children."""

    __slots__ = ("parents",)

    def __init__(
        self, row: RowState, tokens: Ids, start: int, first_choice: int, parents: Ids, wanted: WantedOutputs = BEST
    ) -> None:
        super().__init__(row, tokens, start, first_choice, wanted)
        self.parents = parents

    def chain_length(self) -> int:
        return next((node for node, parent in enumerate(self.parents) if parent != node - 1), len(self.parents))

    @property
    def positions(self) -> Sequence[int]:
        return [self.start + depth for depth in tree_layout(self.parents)[0]]

    def children(self, node: int) -> Sequence[int]:
        return [child for child, parent in enumerate(self.parents) if parent == node]

    def path(self, node: int) -> Sequence[int]:
        path = [node]
        while (node := self.parents[node]) >= 0:
            path.append(node)
        return path[::-1]

    def outputs(self) -> Iterator[tuple[int, Ids]]:
        known = {self.first_choice: self.row.output}
        for node in range(self.first_choice + 1, self.known_nodes()):
            if self.parents[node] in known:
                known[node] = known[self.parents[node]] + self.tokens[node : node + 1]
        yield from known.items()

    def mark(self, distances: np.ndarray) -> None:
        mark_tree(distances, self.start, tree_layout(self.parents)[1])

    def write_parents(self, parents: np.ndarray) -> None:
        parents[self.start : self.start + len(self.parents)] = [self.start + parent for parent in self.parents]


@lru_cache(maxsize=256)
def tree_layout(parents: Ids, ahead: int = 0) -> tuple[list[int], np.ndarray]:
    """Each node's depth, and the distances [nodes, nodes] within the tree. A root's parent is -1."""
    depths: list[int] = []
    seen = np.eye(len(parents), dtype=np.int32)
    for node, parent in enumerate(parents):
        depths.append(depths[parent] + 1 if parent >= 0 else 0)
        if parent >= 0:
            seen[node] += seen[parent]
    return depths, seen * (np.subtract.outer(depths, depths) + 1 + ahead)


def mark_tree(distances: np.ndarray, start: int, inner: np.ndarray) -> None:
    """Write `inner` [..., queries, nodes] for the places from `start`, and hide all that lie after those."""
    count, end = inner.shape[-2], start + inner.shape[-1]
    distances[..., :count, start:end], distances[..., :count, end:] = inner, 0


@lru_cache(maxsize=256)
def chain_parents(keys: int) -> np.ndarray:
    """[key]: the place before each place."""
    return np.arange(-1, keys - 1, dtype=np.int32)


@lru_cache(maxsize=256)
def chain_distances(keys: int, ahead: int = 0) -> np.ndarray:
    """[position, key]: a causal mask and relative positions in one. 0 hides a key; else 1 + `ahead` + how far back."""
    ramp = np.concatenate([np.arange(keys + ahead, ahead, -1), np.zeros(keys - 1)]).astype(np.int32)
    return sliding_window_view(ramp, keys)[::-1]
