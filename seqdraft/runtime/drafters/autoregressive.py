"""`ar`: a tiny decoder. Each round extends the likeliest few nodes of the tree so far."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from seqdraft.bundle.graphs import ALTERNATIVES, CPU_WEIGHTS, Graphs
from seqdraft.engines.base import Copy, Operation
from seqdraft.runtime.drafters.ar_beams import BeamScorer
from seqdraft.runtime.drafters.base import Forecast
from seqdraft.runtime.drafters.distilled import NOWHERE, CachingDrafter
from seqdraft.runtime.drafters.draft import NOTHING, Draft
from seqdraft.runtime.drafters.growth import Growth
from seqdraft.runtime.drafters.run_ahead import run_ahead
from seqdraft.runtime.drafters.scouts import order_holds, scout_apart
from seqdraft.runtime.drafters.trained import USUAL, write_inputs
from seqdraft.runtime.model.block import chain_distances, mark_tree, tree_layout
from seqdraft.runtime.model.caches import FLOAT, INT, INT32
from seqdraft.runtime.model.decoder import Decoder, Pending
from seqdraft.runtime.model.launch import Arrays, Spec, Tensors, Work
from seqdraft.runtime.request.tokenizer import Text
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.beams import BeamSearch
from seqdraft.runtime.search.rules import Ids

LONGEST = 24  # tokens in a draft that stops when it is unsure
FEW = 4  # rows up to which 8-bit weights are the faster
SLIGHT = 4 << 20  # bytes of weights that one thread reads in less time than it takes to share them out
LEAST_FOR_BEAMS = 0.3  # the chance of a forecast below which it goes no deeper
BROAD = 4  # nodes extended in a round, where verifying them is nearly free


class ArDrafter(CachingDrafter):
    def __init__(self, verifier: Decoder, text: Text, folder: Path, graphs: Graphs) -> None:
        super().__init__(verifier, text, folder, graphs)
        self._for_few = self.graph
        if "quantised" in graphs:
            self._for_few = graphs["quantised"]._replace(slight=(folder / CPU_WEIGHTS).stat().st_size < SLIGHT)

    def load(self) -> None:
        super().load()
        self.batch.engine.load(self._for_few)

    def draft(self, rows: Sequence[Row], block_size: int) -> list[Draft]:
        """The host looks at every round, and stops when another would not pay."""
        batch, fixed = self.batch, rows[0].fixed_block
        if not (depth := max(row.room(block_size if fixed else min(block_size, LONGEST)) for row in rows)):
            return [NOTHING] * len(rows)
        least = self.least_alternative(rows[0], block_size)
        broad = min(BROAD, batch.max_block) if not least else 1
        rounds = min(depth - 1, batch.max_block // broad)
        # A further token costs a call of the drafter and a place in the verifier's block.
        enough = -1.0 if fixed else min(0.75, 0.3 + 2.5 * self.verifier.costs.slope(batch.size))
        graph, kept = self._for_few if batch.size <= FEW else self.graph, ALTERNATIVES if least < 1 else 1
        starts, unread = self.unread(rows, batch.max_block + 1)
        ahead = rounds * broad if fixed else min(rounds, self.reach)
        given, states = self.block_inputs(rows, starts, unread, [len(tokens) - 1 for tokens in unread], ahead)
        bases = [start + len(tokens) for start, tokens in zip(starts, unread, strict=True)]
        trees = [_Tree(row.room(depth), row.rules.ends) for row in rows]
        for done in range(rounds + 1):
            arrays = self.launch(graph, given, states)
            ids, confidence = arrays["draft.ids"].tolist(), arrays["draft.confidence"].tolist()
            for row, tree in zip(rows, trees, strict=True):
                for node, tokens, sure in zip(tree.latest, ids[row.slot], confidence[row.slot], strict=False):
                    tree.add(node, tokens[: kept if self.branches(row) else 1], sure)
            hopes = [tree.hope() for tree in trees]
            full = broad > 1 and all(hope <= tree.floor(block_size) for hope, tree in zip(hopes, trees, strict=True))
            if done == rounds or full or sum(hopes) <= enough * len(rows):
                break
            given = self._next_round(given, rows, trees, bases, done, broad)
        for row, tree in zip(rows, trees, strict=True):
            row.held[self.config.kind] += tree.in_line()
        return [tree.draft(block_size, least) for tree in trees]

    def queue(self, rows: Sequence[Row], block_size: int, depth: int) -> tuple[Draft, Pending]:
        """The tree's shape is set beforehand, and each round's tokens are copied on the device from earlier ones."""
        batch, size = self.batch, self.batch.size
        branching = self.least_alternative(rows[0], block_size) < 1
        broad = min(BROAD, batch.max_block) if branching else 1
        depth = max(1, min(depth, block_size, batch.max_block // broad + 1, self.reach if branching else depth))
        shape, tree = _unseen(depth, block_size, broad)
        rounds, guesses = depth - 1, (1 + (depth - 1) * broad) * ALTERNATIVES
        starts, unread = self.unread(rows, batch.max_block + 1)
        first, states = self.block_inputs(rows, starts, unread, [len(tokens) - 1 for tokens in unread], rounds * broad)
        bases = first["starts"] + first["picks"][:, 0] + 1

        def write(arrays: Arrays) -> None:
            write_inputs(first, arrays)
            if not rounds:
                return
            depths, inner = tree_layout(tuple(tree.places), self.reach)
            arrays["round.stated"][:], arrays["round.picks"][:] = NOWHERE, range(broad)
            arrays["round.starts"][:] = bases + broad * np.arange(rounds)[:, None]
            arrays["round.positions"][:] = positions = bases[:, None] + np.reshape(depths, (rounds, 1, broad))
            arrays["round.distances"][:] = chain_distances(arrays["draft.distances"].shape[2], self.reach)[positions]
            for slot, base in enumerate(bases.tolist() if broad > 1 else ()):
                arrays["round.distances"][:, slot, :, base:][..., : len(inner)] = inner.reshape(rounds, broad, -1)

        def operations(tensors: Tensors) -> list[Operation]:
            drafted, pitch = tensors["drafted"].address, guesses * INT.itemsize
            listed: list[Operation] = []
            for done in range(rounds + 1):
                count, at = (broad, 1 + (done - 1) * broad) if done else (1, 0)
                own = {
                    name: batch.scratch.get(f"draft.{name}", (size, broad, ALTERNATIVES), dtype).view(
                        size, count, ALTERNATIVES
                    )
                    for name, dtype in (("ids", INT), ("confidence", FLOAT))
                }
                if done:
                    own |= {name: tensors[f"round.{name}.{done - 1}"] for name in ("starts", "positions", "distances")}
                    own |= {name: tensors[f"round.{name}"] for name in ("stated", "picks")}
                    own["tokens"] = tokens = batch.scratch.get("draft.tokens", (size, broad), INT)
                    for place, token in enumerate(tree.read[(done - 1) * broad : done * broad]):
                        ends = drafted + (-1 - token) * INT.itemsize, pitch, tokens.address + place * INT.itemsize
                        listed.append(Copy(*ends, broad * INT.itemsize, INT.itemsize, size))
                width = count * ALTERNATIVES * INT.itemsize
                gather = Copy(own["ids"].address, width, drafted + at * ALTERNATIVES * INT.itemsize, pitch, width, size)
                listed += [self.run(self.graph, tensors, states=states, **own), gather]
            return listed

        def work() -> Work:
            inputs = self.specs(first)
            keys = inputs["draft.distances"].shape[2]
            if rounds:
                inputs |= {"round.stated": Spec((size,), INT), "round.picks": Spec((size, broad), INT)}
                inputs |= {
                    "round.starts": Spec((size,), INT, rounds),
                    "round.positions": Spec((size, broad), INT, rounds),
                }
                inputs["round.distances"] = Spec((size, broad, keys), INT32, rounds)
            return Work(inputs, {"drafted": Spec((size, guesses), INT)}, operations)

        def done(drafted: list[list[int]]) -> None:
            for row in rows:
                row.held[self.config.kind] += tuple([drafted[row.slot][-1 - token] for token in tree.in_line()])

        key = (self.graph, batch.shape(), first["distances"].shape, states, depth, broad)
        return shape, Pending(key, work, write, done)

    def forecast(self, searches: Sequence[BeamSearch], depth: int) -> list[Forecast]:
        scouts = []
        for search in searches:
            if (stand_in := search.row.state.get(self.graph)) is None:
                stand_in = search.row.state[self.graph] = replace(search.row, needs="beams", cached=0)
            stand_in.slot = search.row.slot
            scouts.append(scout_apart(search, stand_in, self.own_cache))
        scorer = BeamScorer(self, self._for_few if self.batch.size == 1 else self.graph)
        sure = run_ahead(scorer, None, scouts, depth, order_holds, LEAST_FOR_BEAMS)
        return [scout.forecast(each) for scout, each in zip(scouts, sure, strict=True)]

    def _next_round(
        self, given: Arrays, rows: Sequence[Row], trees: Sequence["_Tree"], bases: list[int], done: int, broad: int
    ) -> Arrays:
        size, starts = self.batch.size, np.array(bases, INT) + done * broad
        if not done:
            given = given | {"stated": np.full(size, NOWHERE, INT), "picks": np.tile(np.arange(broad), (size, 1))}
        tokens, positions = np.zeros((size, broad), INT), np.repeat(starts[:, None], broad, axis=1)
        for row, tree in zip(rows, trees, strict=True):
            tree.extend(broad)
            tokens[row.slot] = tree.read[-broad:]
            if not tree.straight:
                positions[row.slot] = [bases[row.slot] + depth for depth in tree_layout(tuple(tree.places))[0][-broad:]]
        distances = chain_distances(self.batch.reserve(max(bases) + (done + 1) * broad), self.reach)[positions]
        for row, tree in zip(rows, trees, strict=True):
            if not tree.straight:
                mark_tree(distances[row.slot], bases[row.slot], tree_layout(tuple(tree.places), self.reach)[1][-broad:])
        return given | {"tokens": tokens, "starts": starts, "positions": positions, "distances": distances}


class _Tree(Growth):
    """Also notes the nodes that the drafter has read, in the order of its cache."""

    def __init__(self, depth: int, ends: frozenset[int] = frozenset()) -> None:
        super().__init__(depth, ends)
        self.latest = [-1]  # the nodes that the latest round read
        self.read: list[int] = []  # each place's token
        self.places: list[int] = []  # each place's parent, or -1
        self.straight = True  # they are a chain
        self._place_of = {-1: -1}

    def extend(self, count: int) -> None:
        """Choose the next round's nodes. Where there are too few, a dummy takes the place."""
        self.latest = self.frontier(count)
        for node in self.latest:
            self._place_of[node] = len(self.read)
            self.places.append(self._place_of[self.parents[node]])
            self.read.append(self.tokens[node])
        for _ in range(count - len(self.latest)):
            self.places.append(len(self.read) - 1)
            self.read.append(self.tokens[0])
        self.straight = self.straight and count == 1 and self.places[-1] == len(self.places) - 2

    def in_line(self) -> Ids:
        """The tokens that lie in the cache as a chain after the output."""
        count = next((place for place, parent in enumerate(self.places) if parent != place - 1), len(self.places))
        return tuple(self.read[:count])


@lru_cache(maxsize=256)
def _unseen(depth: int, budget: int, broad: int) -> tuple[Draft, _Tree]:
    """The tree that usual chances would grow, whose tokens are places in `drafted`."""
    tree, kept = _Tree(depth), ALTERNATIVES if broad > 1 else 1
    for done in range(depth):
        if done:
            tree.extend(broad)
        for place, node in enumerate(tree.latest, 1 + (done - 1) * broad if done else 0):
            tree.add(node, [-1 - place * ALTERNATIVES - rank for rank in range(kept)], USUAL)
    return tree.draft(budget), tree
