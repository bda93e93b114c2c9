"""What draft models share: a cheaper decoder runs the same search ahead of the verifier, on copies of its rows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from seqdraft.runtime.draft import NOTHING, Draft
from seqdraft.runtime.drafters.base import BaseDrafter, BeamDraft
from seqdraft.runtime.drafters.confidence import ByMargin, ByProbability
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.block import LOGITS, Block, Wanted
from seqdraft.runtime.model.decoder import Decoder, Verdict
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.acceptance import Exact
from seqdraft.runtime.search.base import Search
from seqdraft.runtime.search.beams import Beam, BeamSearch
from seqdraft.runtime.search.branches import Branches, Node
from seqdraft.runtime.search.single import SingleSearch


class InnerLoop(Protocol):
    """The loop, on a drafter's own decoder."""

    def load(self) -> None: ...

    def step(self, searches: Sequence[Search], going: Sequence[Search], room: int, *, helped: bool) -> None:
        """A search in each slot. Those `going` have `room` for more tokens after their next."""


class Idle(Search):
    """A slot with nothing to do. Its dummy token lands past all that its cache holds."""

    def block(self, batch: Batch) -> Block:
        # A full cache that cannot grow is a drafter's own, where overwriting a few keys costs only a worse draft.
        filled = self.row.slot.filled
        return Block(self.row, (0,), min(filled, batch.last_start) if batch.engine.limit("capacity") else filled, 1)

    def advance(self, verdict: Verdict) -> None:
        self.steps = len(verdict.ids)  # none was wasted

    def greedy_steps(self) -> int:
        return 1


class KeepingScores(Exact):
    """Greedy decoding that keeps the scores wherever the host applied the rules."""

    def __init__(self) -> None:
        self.scores: dict[int, np.ndarray] = {}  # by node

    def choose(self, verdict: Verdict, node: int, output: Ids) -> int:
        if not verdict.block.wanted.logits:
            return verdict.ids[node]
        self.scores[node] = verdict.block.row.rules.process(output, verdict.logits(node))
        return int(self.scores[node].argmax())


class DraftSearch(SingleSearch):
    """The draft model's greedy search. It stops once the chance that all its tokens are accepted is below `least`."""

    def __init__(self, row: Row, estimator: ByProbability, least: float) -> None:
        # A guess follows the rules that need every score too, but for those that are the caller's code.
        wanted = LOGITS if row.rules.on_host and not row.rules.calls_back else Wanted(best=True, confidence=True)
        self._choosing = KeepingScores()
        super().__init__(row, wanted, self._choosing)
        self._estimator, self._least = estimator, 0.0 if row.fixed_block else least
        self._chance, self._notes = 1.0, True
        self.start = len(row.output)
        self.evidence: list[float] = []
        self.confidence: list[float] = []

    @property
    def over(self) -> bool:
        return bool(self.hypotheses) or self._chance < self._least

    def advance(self, verdict: Verdict) -> None:
        super().advance(verdict)
        # A full output keeps its slot, and its cache has no room for a block after it.
        self.row.slot.keep(min(self.row.slot.filled, verdict.decoder.batch.max_output - 1))

    def note(self, verdict: Verdict, tokens: Ids, nodes: Sequence[int]) -> None:
        estimator, scores, forced = self._estimator, self._choosing.scores, self.row.rules.forced
        for place, node in enumerate(nodes[: len(tokens)], len(self.row.output)):
            found = estimator.certain if place in forced else estimator.evidence(verdict, node, scores.pop(node, None))
            self.evidence.append(found)
            self.confidence.append(estimator.chance(found))
            self._chance *= self.confidence[-1]

    def can_go_on(self, batch: Batch) -> bool:
        return not self.over


class Noise(NamedTuple):
    """How a drafter's ranking of beams differs from the verifier's."""

    at_a_tie: float  # the chance that it keeps other beams, where the last one that goes on is level with the next
    scale: float  # how far it usually moves the difference between two beams
    least: float  # the chance of the whole draft below which it goes no deeper


ROUNDING = Noise(0.5, 0.05, 0.6)  # of a copy of the verifier
DISAGREEMENT = Noise(0.6, 1.0, 0.45)  # of another model


class DraftBeamSearch(BeamSearch):
    """The draft model's continuation of a beam search. The nodes that it visits become the draft."""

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
        return not self.over and (self._clears or self.row.slot.filled + len(self.beams) <= batch.last_start)

    def retire(self, beams: Sequence[Beam]) -> None:
        """The verifier may yet come back to any of them."""

    def _next_level(self) -> None:
        super()._next_level()
        if not self.hypotheses:
            self._levels.append([beam.node for beam in self.beams])
            self.confidence.append(1 - self._noise.at_a_tie * math.exp(-self.margin / self._noise.scale))

    def draft(self) -> BeamDraft:
        """What it visited, as a tree after each beam."""
        trees: list[tuple[list[int], list[int]]] = [([], []) for _ in self._roots]
        places = {root: (index, -1) for index, root in enumerate(self._roots)}
        for node in (node for level in self._levels for node in dict.fromkeys(level)):
            assert node.parent is not None
            index, parent = places[node.parent]
            places[node] = index, len(trees[index][0])
            trees[index][0].append(node.token)
            trees[index][1].append(parent)
        return BeamDraft([Draft(tokens, [1.0] * len(tokens), parents) for tokens, parents in trees], self.confidence)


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


class LookaheadDrafter(BaseDrafter):
    decoder: Decoder
    least: float  # the chance of the whole draft below which a further token is not worth its time
    noise: Noise
    helpers: Sequence[str] = ()  # drafters for the draft model itself. It uses the first two that are available
    loop: InnerLoop  # set by `Planners`, since the loop lies in a layer above
    _latest: Sequence[tuple[Row, DraftSearch]] = ()

    @cached_property
    def estimator(self) -> ByProbability:
        return ByMargin() if self.noise is ROUNDING else ByProbability()

    def load(self) -> None:
        self.decoder.head.load()
        self.loop.load()

    def draft_ahead(self, rows: Sequence[Row], stand_ins: dict[Row, Row], depth: int, *, helped: bool) -> list[Draft]:
        """A draft for each row that has a stand-in."""
        for row, search in self._latest:
            self.estimator.learn(search.evidence, search.row.output[search.start :], row.output[search.start :])
        searches = {row: DraftSearch(other, self.estimator, self.least) for row, other in stand_ins.items()}
        self._latest = [(row, search) for row, search in searches.items() if not row.fixed_block and not row.sampled]
        self.run_ahead(list(searches.values()), depth, helped=helped)
        drafts = {row: Draft(each.row.output[each.start :], each.confidence) for row, each in searches.items()}
        return [drafts.get(row, NOTHING) for row in rows]

    def run_ahead(self, searches: Sequence[DraftSearch | DraftBeamSearch], depth: int, *, helped: bool) -> None:
        """Extend each by up to `depth` tokens."""
        batch, going = self.decoder.batch, searches
        rows = {row.slot.index: row for row in (*batch.rows, *[search.row for search in searches])}
        while going := [each for each in going if len(each.confidence) < depth and each.can_go_on(batch)]:
            if 2 * len(going) <= len(searches) and not going[0].row.fixed_block:  # a call costs much the same for a few
                return
            busy: dict[int, Search] = {search.row.slot.index: search for search in going}
            room = min(depth - 1 - max(len(search.confidence) for search in going), batch.max_block)
            self.loop.step([busy.get(index) or Idle(row) for index, row in rows.items()], going, room, helped=helped)
