"""Beams as one tree in one row's KV cache, kept apart by the attention mask. Forking a beam copies nothing."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from seqdraft.runtime.draft import Draft, has_placeholders
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.block import Block, WantedOutputs
from seqdraft.runtime.row import RowState

# The cache places that are filled between one compaction of dead branches and the next. Attention reads dead places
# until then. Where keys cannot be moved, compacting means recomputing the live branches, so it is done less often.
COMPACT_EVERY, COMPACT_UNMOVABLE = 24, 256


class Node:
    """A token after its ancestors. The root is the start token."""

    __slots__ = ("ancestor_mask", "children", "logprob", "output", "parent", "place", "position", "scores", "token")

    def __init__(self, parent: "Node | None", token: int, output: Ids | None = None) -> None:
        self.parent, self.token, self.output = parent, token, output  # the path's tokens, kept only while needed
        self.position: int = parent.position + 1 if parent else 0
        self.children: dict[int, Node] = {}
        self.place = -1  # the node's place in the KV cache, or -1
        self.ancestor_mask = 0  # the node's attention mask, with a bit for its own place and for each ancestor's
        self.scores: Any = None  # the scores of the next tokens. None until scored, and () if they are not needed
        self.logprob = 0.0

    def child(self, token: int) -> "Node":
        if (node := self.children.get(token)) is None:
            node = self.children[token] = Node(self, token, None if self.output is None else (*self.output, token))
        return node

    def lineage(self) -> Iterator["Node"]:
        """This node, and then its ancestors."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent


class BranchBlock(Block):
    __slots__ = ("_parents", "_positions", "nodes")

    def __init__(
        self, row: RowState, nodes: Sequence[Node], start: int, ancestry: np.ndarray, wanted: WantedOutputs
    ) -> None:
        """`ancestry` [2, places] has each cache place's position in the output, and its parent's place."""
        super().__init__(row, tuple([node.token for node in nodes]), start, 0, wanted)
        self.nodes, (self._positions, self._parents) = nodes, ancestry

    def resolve(self, known: int, tokens: Ids) -> None:
        """Attach the nodes to the tree. A duplicate of an existing child stays detached, and needs no scores."""
        super().resolve(known, tokens)
        for node, token in zip(self.nodes[known:], tokens, strict=True):
            node.token, parent = token, node.parent
            if parent and parent.output is not None and parent.children.setdefault(token, node) is node:
                node.output = (*parent.output, token)
            else:
                node.scores = ()

    @property
    def positions(self) -> Sequence[int]:
        return [node.position for node in self.nodes]

    def outputs(self) -> Iterator[tuple[int, Ids]]:
        return iter([(index, node.output) for index, node in enumerate(self.nodes) if node.output is not None])

    def target(self, node: int, known: int) -> int:
        return self.row.processors.forced.get(self.nodes[node].position, 0)

    def write_mask(self, mask: np.ndarray) -> None:
        count, end = len(self.nodes), self.start + len(self.nodes)
        bits = b"".join([node.ancestor_mask.to_bytes(-(-end // 8), "little") for node in self.nodes])
        seen = np.unpackbits(np.frombuffer(bits, np.uint8).reshape(count, -1), axis=1, count=end, bitorder="little")
        positions = self._positions
        mask[:count, :end] = seen * (positions[self.start : end, None] + 1 - positions[:end])
        mask[:count, end:] = 0

    def write_parents(self, parents: np.ndarray) -> None:
        end = self.start + len(self.nodes)
        parents[:end] = self._parents[:end]


class Branches:
    """Which node lies at each place of a row's cache."""

    def __init__(self, row: RowState) -> None:
        self.row = row
        self._nodes: list[Node] = []
        self._ancestry = np.zeros((2, 256), np.int32)  # each place's position, and its parent's place
        self._shared_prefix = 0  # the length of the cache's prefix that all live branches share
        self._size_after_compaction = 0  # the number of places in use after the latest compaction

    def fork(self, row: RowState) -> "Branches":
        """The same cache for a draft model's copy of the row, which writes past the used places and never compacts."""
        other = Branches(row)
        other._nodes, other._ancestry = self._nodes.copy(), self._ancestry.copy()
        other._shared_prefix = other._size_after_compaction = len(self._nodes)
        return other

    def block(
        self, batch: Batch, wanted: WantedOutputs, needed: Sequence[Node], drafts: Sequence[tuple[Node, Draft]]
    ) -> BranchBlock:
        """A block of the `needed` nodes with any uncached ancestors, and then the drafts, as far as there is room.

        Each draft comes with the node that the draft continues.
        """
        start, most = len(self._nodes), batch.max_block + 1
        for node in needed:
            missing = [node]
            while (parent := missing[-1].parent) is not None and parent.place < 0:
                missing.append(parent)
            for each in missing[::-1][: start + most - len(self._nodes)]:
                self._add(each)
        for node in _drafted_nodes(drafts) if drafts else ():
            if len(self._nodes) < start + most and node.place < 0 and node.parent and node.parent.place >= 0:
                self._add(node)
        self.row.slot.keep(len(self._nodes))
        return BranchBlock(self.row, self._nodes[start:], start, self._ancestry, wanted)

    def make_room(self, batch: Batch, live: Sequence[Node], first: Node) -> None:
        """Compact the cache once dead branches have piled up. If the live branches do not fit, keep only `first`'s."""
        interval = COMPACT_UNMOVABLE if batch.engine.synchronises else COMPACT_EVERY
        if len(self._nodes) > min(self._size_after_compaction + interval, batch.last_start):
            self._compact(batch, live, live)
        if len(self._nodes) > batch.last_start:
            self._compact(batch, live, [first])

    def _compact(self, batch: Batch, live: Sequence[Node], kept: Sequence[Node]) -> None:
        """Drop every node from the cache except the ancestors and descendants of the `kept` nodes."""
        wanted: set[Node] = set()
        for tip in kept:
            for node in tip.lineage():
                if node in wanted or 0 <= node.place < self._shared_prefix:
                    break
                wanted.add(node)
        ahead = list(kept)
        for node in ahead:  # scored nodes beyond a live branch may yet be reached
            wanted.update(node.children.values())
            ahead += node.children.values()
        start = self._shared_prefix
        while start < len(self._nodes) and self._nodes[start] in wanted:
            start += 1
        moved = [node for node in self._nodes[start:] if node in wanted]
        if moved and not batch.reorder(self.row, start, [node.place for node in moved]):
            moved = []
        for node in self._nodes[start:]:
            node.place = -1
        del self._nodes[start:]
        for node in moved:
            self._add(node)
        common = -1
        for tip in live:
            common &= next((node.ancestor_mask for node in tip.lineage() if node.place >= 0 and node is not tip), 0)
        self._shared_prefix = max(self._shared_prefix, (~common & (common + 1)).bit_length() - 1)
        self._size_after_compaction = len(self._nodes)
        self.row.slot.keep(self._size_after_compaction)

    def _add(self, node: Node) -> None:
        node.place = place = len(self._nodes)
        node.ancestor_mask = (node.parent.ancestor_mask if node.parent else 0) | 1 << place
        if place == self._ancestry.shape[1]:
            self._ancestry = np.tile(self._ancestry, 2)
        self._ancestry[0, place] = node.position
        self._ancestry[1, place] = node.parent.place if node.parent else -1
        self._nodes.append(node)


def _drafted_nodes(drafts: Sequence[tuple[Node, Draft]]) -> list[Node]:
    """The drafts' nodes that need scores, with each parent before its children."""
    if any(has_placeholders(draft) for _, draft in drafts):
        return [node for root, draft in drafts for node in _detached_nodes(root, draft)]
    nodes = [node for root, draft in drafts for node in _attached_nodes(root, draft) if node.scores is None]
    return sorted(nodes, key=attrgetter("position"))


def _attached_nodes(root: Node, draft: Draft) -> list[Node]:
    """A node for each token of a draft that follows `root`. Nodes that the tree already has are reused."""
    nodes = [root]
    for token, parent in zip(draft.tokens, draft.tree(), strict=True):
        nodes.append(nodes[parent + 1].child(token))
    return nodes[1:]


def _detached_nodes(root: Node, draft: Draft) -> list[Node]:
    """A node for each placeholder of a draft. `BranchBlock.resolve` attaches the nodes once their tokens are known."""
    nodes = [root]
    for token, parent in zip(draft.tokens, draft.tree(), strict=True):
        nodes.append(Node(nodes[parent + 1], token))
    return nodes[1:]
