"""A block: one row's query tokens in one forward pass, and their attention mask."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from seqdraft.runtime.ids import Ids
from seqdraft.runtime.row import RowState


class WantedOutputs(NamedTuple):
    """The outputs that a search needs after each token. A forward pass computes the union over its rows."""

    best: bool = False  # the best allowed id
    confidence: bool = False  # the best id's log-probability among the allowed ids, and its lead over the next id
    ranked: bool = False  # the top few ids, in order
    # The top ids with the model's own log-probabilities, and the log-probability of the block's `target`.
    logprobs: bool = False
    top_k: int = 0  # the top ids and their scores, to sample from this many
    mass: bool = False  # beside the top ids, the total probability of all allowed ids
    beams: bool = False  # penalties apply to log-probabilities, and not to logits
    logits: bool = False  # all logits, unprocessed, since the host applies the logits processors
    no_speech: int = 0  # the id of Whisper's no-speech token if its probability is wanted, or 0


BEST, LOGITS = WantedOutputs(best=True), WantedOutputs(logits=True)


class Block:
    """The tokens that are not yet in the KV cache, usually just the newest, and then a draft. Each token is a node.

    This class is a chain. Node i lies at index `start + i` of the KV cache, its "place", and the node's logits choose
    the output token with that index.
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
        """Each node that makes a choice and is not a placeholder, with the output that leads to that choice."""
        output = self.row.output
        for node in range(self.first_choice, self.known_nodes()):
            if node > self.first_choice:
                output += self.tokens[node : node + 1]
            yield node, output

    def target(self, node: int, known: int) -> int:
        """The token whose log-probability after a node is wanted. Only the first `known` nodes have real tokens."""
        following = self.tokens[node + 1] if node + 1 < known else 0
        return self.row.processors.forced.get(self.positions[node], following)

    def write_mask(self, mask: np.ndarray) -> None:
        """Turn a causal `mask` [nodes, keys] into this block's attention mask and relative positions."""

    def write_parents(self, parents: np.ndarray) -> None:
        """Turn the `parents` [keys] of a plain chain into the parents of this block's nodes."""


class TreeBlock(Block):
    """Each node attends to the output so far and its own ancestors. A parent comes before its children."""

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

    def write_mask(self, mask: np.ndarray) -> None:
        write_tree_mask(mask, self.start, tree_layout(self.parents)[1])

    def write_parents(self, parents: np.ndarray) -> None:
        parents[self.start : self.start + len(self.parents)] = [self.start + parent for parent in self.parents]


@lru_cache(maxsize=256)
def tree_layout(parents: Ids, ahead: int = 0) -> tuple[list[int], np.ndarray]:
    """Each node's depth, and the tree's attention mask [nodes, nodes], coded as in `causal_mask`.

    A root's parent is -1. `ahead` is as in `causal_mask`.
    """
    depths: list[int] = []
    seen = np.eye(len(parents), dtype=np.int32)
    for node, parent in enumerate(parents):
        depths.append(depths[parent] + 1 if parent >= 0 else 0)
        if parent >= 0:
            seen[node] += seen[parent]
    return depths, seen * (np.subtract.outer(depths, depths) + 1 + ahead)


def write_tree_mask(mask: np.ndarray, start: int, inner: np.ndarray) -> None:
    """Write a tree's mask `inner` [..., queries, nodes] at the keys from `start`, and mask every later key."""
    count, end = inner.shape[-2], start + inner.shape[-1]
    mask[..., :count, start:end], mask[..., :count, end:] = inner, 0


@lru_cache(maxsize=256)
def chain_parents(keys: int) -> np.ndarray:
    """[key]: each cache place's parent in a plain chain, which is the place before it."""
    return np.arange(-1, keys - 1, dtype=np.int32)


@lru_cache(maxsize=256)
def causal_mask(keys: int, ahead: int = 0) -> np.ndarray:
    """[position, key]: the causal attention mask and the relative positions, in the one tensor that graphs take.

    A masked key has 0. Any other key has 1 + `ahead` + its distance behind the query. The offset `ahead` is for a
    drafter whose queries attend to later positions too, and keeps the values of those later keys positive.
    """
    ramp = np.concatenate([np.arange(keys + ahead, ahead, -1), np.zeros(keys - 1)]).astype(np.int32)
    return sliding_window_view(ramp, keys)[::-1]
