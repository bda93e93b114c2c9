"""`ar`: a tiny decoder. A first round reads the output so far, and each later one extends a few nodes of its tree.

Which nodes those are is settled beforehand, so no round needs the host. On a GPU they all go in the verifier's launch.
Where looking costs nothing, the host runs them one by one and stops when another would not pay.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from operator import add
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seqdraft.bundle.graphs import ALTERNATIVES, CPU_WEIGHTS, Graphs
from seqdraft.runtime.draft import NOTHING, DeviceDraft, Draft
from seqdraft.runtime.drafters.distilled import NOWHERE, CachingDrafter
from seqdraft.runtime.drafters.growth import Growth
from seqdraft.runtime.drafters.trained import CHAIN, USUAL
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.model.block import chain_distances, mark_tree, tree_layout
from seqdraft.runtime.model.caches import INT
from seqdraft.runtime.model.decoder import Decoder, QueuedDraft
from seqdraft.runtime.model.launch import Arrays, Tensors
from seqdraft.runtime.row import Row
from seqdraft.runtime.text.tokenizer import Text

LONGEST = 24  # tokens in a draft that stops when it is unsure
FEW = 4  # rows up to which 8-bit weights are the faster
ONE_THREAD_BYTES = 4 << 20  # of weights that one thread reads in less time than it takes to share them out
BROAD = 4  # nodes extended in a round, where verifying them is nearly free


class Shape(NamedTuple):
    """A tree before it has tokens. Nodes are numbered as the rounds give them, `ALTERNATIVES` after each one read."""

    depth: int  # which is also its rounds
    broad: int
    read: Ids  # the nodes that the later rounds read, in the order of the cache
    parents: Ids  # of each of those, by its place among them
    in_line: int  # how many of them follow the output as a chain


class ArDrafter(CachingDrafter):
    def __init__(self, verifier: Decoder, text: Text, folder: Path, graphs: Graphs) -> None:
        super().__init__(verifier, text, folder, graphs)
        self._for_few = self.graph
        if "quantised" in graphs:
            small = (folder / CPU_WEIGHTS).stat().st_size < ONE_THREAD_BYTES
            self._for_few = graphs["quantised"]._replace(single_threaded=small)

    def load(self) -> None:
        super().load()
        self.batch.engine.load(self._for_few)

    def draft(self, rows: Sequence[Row], block_size: int) -> list[Draft]:
        fixed, least = rows[0].fixed_block, self.least_alternative(rows[0], block_size)
        rooms = [row.room(block_size if fixed else min(block_size, LONGEST)) for row in rows]
        if not max(rooms):
            return [NOTHING] * len(rows)
        shape = self._shape(max(rooms), branching=not least)
        # A further token costs a call of the drafter and a place in the verifier's block.
        enough = -1.0 if fixed else min(0.75, 0.3 + 2.5 * self.verifier.costs.slope(self.batch.size))
        graph = self._for_few if self.batch.size <= FEW else self.graph
        tokens: list[list[int]] = [[] for _ in range(self.batch.size)]
        confidence: list[list[float]] = [[] for _ in tokens]
        chances = [1.0] * len(rows)
        for done, (given, others, read) in enumerate(self._rounds(rows, shape, reserve_all=fixed), 1):
            if read:
                given["tokens"][:] = [[own[node] for node in read] for own in tokens]
            newest = len(tokens[0])
            ids, sure = (made.reshape(len(tokens), -1).tolist() for made in self.run(self.part(graph, given, others)))
            tokens, confidence = list(map(add, tokens, ids)), list(map(add, confidence, sure))
            for at, (row, room) in enumerate(zip(rows, rooms, strict=True)):
                goes_on = done < room and tokens[row.slot.index][newest] not in row.rules.ends
                chances[at] *= confidence[row.slot.index][newest] if goes_on else 0.0
            if not sum(chances) > enough * len(rows):
                break
        self._note_read(rows, shape._replace(in_line=min(shape.in_line, done - 1)), tokens)
        return [
            _likeliest(shape, tokens[row.slot.index], confidence[row.slot.index], row, block_size, least)
            if least < 1 and self.branches(row)
            else _best_chain(shape, tokens[row.slot.index], confidence[row.slot.index])
            for row in rows
        ]

    def queue(self, rows: Sequence[Row], block_size: int, depth: int) -> tuple[DeviceDraft, list[QueuedDraft]]:
        shape = self._shape(min(depth, block_size), branching=self.least_alternative(rows[0], block_size) < 1)
        parts: list[QueuedDraft] = []
        for given, others, read in self._rounds(rows, shape, reserve_all=True):
            places = [_place(node, shape.broad) for node in read]
            parts.append(self.part(self.graph, given, others, [(len(parts) - made, at) for made, at in places]))
        parts[0] = parts[0]._replace(done=partial(self._note_read, rows, shape))
        return _usual_tree(shape, block_size), parts

    def _shape(self, depth: int, *, branching: bool) -> Shape:
        broad = min(BROAD, self.batch.max_block) if branching else 1
        return _shape(max(1, min(depth, self.batch.max_block // broad + 1, self.reach if branching else depth)), broad)

    def _rounds(self, rows: Sequence[Row], shape: Shape, *, reserve_all: bool) -> Iterator[tuple[Arrays, Tensors, Ids]]:
        """Each round's inputs, and the nodes that it reads, whose tokens are still to be put in."""
        batch, broad = self.batch, shape.broad
        starts, unread = self.unread(rows, batch.max_block + 1)
        ahead = len(shape.read) if reserve_all else min(len(shape.read), self.reach)
        given, others = self.block_inputs(rows, starts, unread, [len(tokens) - 1 for tokens in unread], ahead)
        yield given, others, ()
        bases, (depths, inner) = given["starts"] + given["picks"][:, 0] + 1, tree_layout(shape.parents, self.reach)
        given = given | {"stated": np.full(batch.size, NOWHERE, INT), "tokens": np.zeros((batch.size, broad), INT)}
        given["picks"], furthest = given["tokens"] + batch.counting[:broad], int(bases.max())
        for first in range(0, len(shape.read), broad):
            positions, end = bases[:, None] + depths[first : first + broad], first + broad
            distances = chain_distances(batch.reserve(furthest + end), self.reach)[positions]
            for index, base in enumerate(bases.tolist() if broad > 1 else ()):
                mark_tree(distances[index], base, inner[first:end, :end])
            inputs = {"starts": bases + first, "positions": positions, "distances": distances}
            yield given | inputs, others, shape.read[first:end]

    def _note_read(self, rows: Sequence[Row], shape: Shape, tokens: Sequence[Sequence[int]]) -> None:
        for row in rows:
            in_line = tuple([tokens[row.slot.index][node] for node in shape.read[: shape.in_line]])
            row.slot.drafter_wrote(self.config.kind, row.output, in_line)


def _place(node: int, broad: int) -> tuple[int, int]:
    """The round that gives a node, and its place among that round's tokens."""
    later, place = divmod(node - ALTERNATIVES, broad * ALTERNATIVES)
    return (0, node) if node < ALTERNATIVES else (1 + later, place)


@lru_cache(maxsize=256)
def _shape(depth: int, broad: int) -> Shape:
    """Each round reads the tip of the best chain, and the other nodes that usual chances favour."""
    growth, read, tip = Growth(depth), list[int](), 0
    growth.add(-1, range(ALTERNATIVES), USUAL)
    for _ in range(depth - 1):
        others = sorted({*range(len(growth.tokens))} - {tip, *read}, key=lambda node: (-growth.chances[node], node))
        nodes, tip = [tip, *others[: broad - 1]], len(growth.tokens)
        for node in nodes:
            growth.add(node, range(len(growth.tokens), len(growth.tokens) + ALTERNATIVES), USUAL)
        read += nodes
    parents = tuple(read.index(parent) if (parent := growth.parents[node]) >= 0 else -1 for node in read)
    in_line = next((place for place, parent in enumerate(parents) if parent != place - 1), len(parents))
    return Shape(depth, broad, tuple(read), parents, in_line)


def _grown(shape: Shape, tokens: Sequence[int], confidence: Sequence[float], growth: Growth) -> Growth:
    for first, parent in zip(range(0, len(tokens), ALTERNATIVES), (-1, *shape.read), strict=False):
        growth.add(parent, tokens[first : first + ALTERNATIVES], confidence[first : first + ALTERNATIVES])
    return growth


def _likeliest(shape: Shape, tokens: list[int], confidence: list[float], row: Row, budget: int, least: float) -> Draft:
    return _grown(shape, tokens, confidence, Growth(row.room(budget), row.rules.ends)).draft(budget, least)


def _best_chain(shape: Shape, tokens: list[int], confidence: list[float]) -> Draft:
    nodes = [0, *range(ALTERNATIVES, len(tokens), shape.broad * ALTERNATIVES)]
    return Draft(tuple([tokens[node] for node in nodes]), [max(0.0, confidence[node]) for node in nodes])


@lru_cache(maxsize=256)
def _usual_tree(shape: Shape, budget: int) -> DeviceDraft:
    count, usual = 1 + len(shape.read), USUAL if shape.broad > 1 else CHAIN
    tree = _grown(shape, range(count * ALTERNATIVES), usual * count, Growth(shape.depth)).draft(budget)
    return DeviceDraft(tuple(tree.tokens), tuple(tree.tree()))
