"""Scouts: a drafter's own run of a beam search, whose visited nodes become the draft."""

import math
from collections.abc import Sequence
from dataclasses import replace

from seqdraft.runtime.drafters.base import Forecast
from seqdraft.runtime.drafters.draft import Draft
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.caches import Field
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.beams import Beam, BeamSearch
from seqdraft.runtime.search.branches import Branches, Node

DISAGREEMENT = 1.0  # the usual difference between two models' log-probabilities of a beam


class Scout(BeamSearch):
    """A stand-in for a beam search, from where that has got to. It notes the beams of each level."""

    def __init__(self, search: BeamSearch, branches: Branches, nodes: Sequence[Node], *, clears: bool) -> None:
        """`nodes` stand for the search's beams in `branches`, which may be cleared only if they are not its own."""
        super().__init__(branches.row, search.options)
        self.branches, self._clears = branches, clears
        self.beams = [beam._replace(node=node) for beam, node in zip(search.beams, nodes, strict=True)]
        self.finished, self._roots = search.finished.copy(), nodes
        self._levels: list[list[Node]] = []
        self.clarities: list[float] = []
        self.catch_up()

    def make_room(self, batch: Batch) -> None:
        if self._clears:  # the roots' branches stay, since the verifier may go another way from there
            first = next(beam.node for beam in self.beams if beam.node.scores is None)
            self.branches.make_room(batch, self._roots, first)

    def can_go_on(self, batch: Batch) -> bool:
        """It must leave room for a whole block, even of dummy tokens, if it cannot clear any."""
        return self._clears or self.row.cached + len(self.beams) <= batch.last_start

    def retire(self, beams: Sequence[Beam]) -> None:
        """The verifier may yet come back to any of them."""

    def _next_level(self) -> None:
        super()._next_level()
        if not self.hypotheses:
            self._levels.append([beam.node for beam in self.beams])
            self.clarities.append(self.margin)

    def forecast(self, confidence: Sequence[float]) -> Forecast:
        """What it visited, as a tree after each beam."""
        trees: list[tuple[list[int], list[int]]] = [([], []) for _ in self._roots]
        places = {root: (index, -1) for index, root in enumerate(self._roots)}
        for node in (node for level in self._levels for node in dict.fromkeys(level)):
            assert node.parent is not None
            index, parent = places[node.parent]
            places[node] = index, len(trees[index][0])
            trees[index][0].append(node.token)
            trees[index][1].append(parent)
        return Forecast([Draft(tokens, [1.0] * len(tokens), parents) for tokens, parents in trees], confidence)


def scout_in_place(search: BeamSearch) -> Scout | None:
    """One that works past the end of the verifier's own cache, if that has all that leads to the beams."""
    if any(node.parent is not None and node.parent.place < 0 for _, node, _ in search.beams):
        return None
    nodes = []
    for _, node, _ in search.beams:
        nodes.append(stand_in := Node(node.parent, node.token, node.output))
        stand_in.place, stand_in.sees, stand_in.scores = node.place, node.sees, node.scores if node.place >= 0 else None
    scout = Scout(search, search.branches.beyond(replace(search.row)), nodes, clears=False)
    scout.lanes = search.lanes  # which hold the notes of the drafters that help it
    return scout


def scout_apart(search: BeamSearch, row: Row, cache: Sequence[Field] | None = None) -> Scout:
    """One that keeps a tree in a cache of its own, and looks each beam up there.

    `row` stands for the search in the drafter's batch, or else names a slot of the fields `cache`.
    """
    if Branches not in row.state:
        row.state[Branches] = Branches(row, cache), {}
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
    return Scout(search, branches, [mirrors[beam.node] for beam in search.beams], clears=True)


def order_holds(margin: float) -> float:
    """The chance that another model keeps the same beams, where the last of them leads the next by `margin`."""
    return 1 - 0.6 * math.exp(-margin / DISAGREEMENT)
