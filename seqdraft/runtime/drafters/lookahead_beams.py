"""A drafter's own run of a beam search, whose visited nodes become the draft."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from seqdraft.runtime.draft import Draft
from seqdraft.runtime.drafters.base import Forecast
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.beams import Beam, BeamSearch
from seqdraft.runtime.search.branches import Branches, Node


class Noise(NamedTuple):
    """How a drafter's ranking of beams differs from the verifier's."""

    at_a_tie: float  # the chance that it keeps other beams, where the last one that goes on is level with the next
    scale: float  # how far it usually moves the difference between two beams
    least: float  # the chance of the whole forecast below which it goes no deeper


ROUNDING = Noise(0.5, 0.05, 0.6)  # of a copy of the verifier
DISAGREEMENT = Noise(0.6, 1.0, 0.45)  # of another model


class DraftBeamSearch(BeamSearch):
    """A stand-in for a beam search, from where that has got to. It notes the beams of each level."""

    def __init__(
        self, search: BeamSearch, branches: Branches, nodes: Sequence[Node], noise: Noise, *, clears: bool
    ) -> None:
        """`nodes` stand for the search's beams in `branches`, which may be cleared only if they are not its own."""
        super().__init__(branches.row, search.wanted, search.options)
        self.branches, self._noise, self._clears = branches, noise, clears
        self.beams = [beam._replace(node=node) for beam, node in zip(search.beams, nodes, strict=True)]
        self.finished, self._roots = search.finished.copy(), nodes
        self._levels: list[list[Node]] = []
        self.confidence: list[float] = []  # for each level, that the verifier keeps the same beams
        self.catch_up()

    @property
    def over(self) -> bool:
        return bool(self.hypotheses) or (not self.row.fixed_block and math.prod(self.confidence) < self._noise.least)

    def make_room(self, batch: Batch) -> None:
        if self._clears:  # the roots' branches stay, since the verifier may go another way from there
            first = next(beam.node for beam in self.beams if beam.node.scores is None)
            self.branches.make_room(batch, self._roots, first)

    def can_go_on(self, batch: Batch) -> bool:
        """It must leave room for a whole block, even of dummy tokens, if it cannot clear any."""
        return self._clears or self.row.slot.filled + len(self.beams) <= batch.last_start

    def retire(self, beams: Sequence[Beam]) -> None:
        """The verifier may yet come back to any of them."""

    def _next_level(self) -> None:
        super()._next_level()
        if not self.hypotheses:
            self._levels.append([beam.node for beam in self.beams])
            self.confidence.append(1 - self._noise.at_a_tie * math.exp(-self.margin / self._noise.scale))

    def forecast(self) -> Forecast:
        """What it visited, as a tree after each beam."""
        trees: list[tuple[list[int], list[int]]] = [([], []) for _ in self._roots]
        places = {root: (index, -1) for index, root in enumerate(self._roots)}
        for node in (node for level in self._levels for node in dict.fromkeys(level)):
            assert node.parent is not None
            index, parent = places[node.parent]
            places[node] = index, len(trees[index][0])
            trees[index][0].append(node.token)
            trees[index][1].append(parent)
        return Forecast([Draft(tokens, [1.0] * len(tokens), parents) for tokens, parents in trees], self.confidence)


def search_in_place(search: BeamSearch, noise: Noise) -> DraftBeamSearch | None:
    """One that works past the end of the verifier's own cache, if that has all that leads to the beams."""
    if any(node.parent is not None and node.parent.place < 0 for _, node, _ in search.beams):
        return None
    nodes = []
    for _, node, _ in search.beams:
        nodes.append(stand_in := Node(node.parent, node.token, node.output))
        stand_in.place, stand_in.sees, stand_in.scores = node.place, node.sees, node.scores if node.place >= 0 else None
    branches = search.branches.beyond(replace(search.row, slot=search.row.slot.fork()))
    other = DraftBeamSearch(search, branches, nodes, noise, clears=False)
    other.lanes = search.lanes  # which hold the notes of the drafters that help it
    return other


def search_apart(search: BeamSearch, row: Row, noise: Noise) -> DraftBeamSearch:
    """One that keeps a tree in the drafter's own batch, where `row` stands for it, and looks each beam up there."""
    if Branches not in row.state:
        row.state[Branches] = Branches(row), {}
    branches, mirrors = row.state[Branches]
    for _, tip, _ in search.beams:
        unknown = []
        for node in tip.lineage():
            if node in mirrors:
                break
            unknown.append(node)
        for node in reversed(unknown):
            mirrors[node] = mirrors[node.parent].child(node.token) if node.parent else Node(None, node.token)
            if node.parent:
                mirrors[node.parent].output = None
        mirrors[tip].output = tip.output
    return DraftBeamSearch(search, branches, [mirrors[beam.node] for beam in search.beams], noise, clears=True)
