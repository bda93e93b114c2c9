"""Draft models: a cheaper decoder runs the same search ahead of the verifier, on copies of the verifier's rows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from seqdraft.runtime.draft import EMPTY_DRAFT, Draft
from seqdraft.runtime.drafters.base import BaseDrafter, BeamDraft, DrafterSet
from seqdraft.runtime.drafters.confidence import MarginEstimator, ProbabilityEstimator
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.loop import Loop
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.block import LOGITS, Block, WantedOutputs
from seqdraft.runtime.model.branches import Branches, Node
from seqdraft.runtime.model.output import ModelOutput
from seqdraft.runtime.model.runner import ModelRunner
from seqdraft.runtime.row import RowState
from seqdraft.runtime.search.acceptance import GreedyAcceptance
from seqdraft.runtime.search.base import Search
from seqdraft.runtime.search.beams import Beam, BeamSearch
from seqdraft.runtime.search.single import SingleSearch
from seqdraft.runtime.text.tokenizer import Text


class DraftLoop(NamedTuple):
    """The loop on a draft model's own runner, and the smaller drafters that speed the draft model up in turn."""

    loop: Loop
    helpers: DrafterSet | None = None
    adaptive: Any = None  # the helpers' `Speculation` when the speculator chooses the draft length
    fixed: Any = None  # the helpers' `Speculation` when the caller has set `block_size`


class IdleSearch(Search):
    """Pads an idle slot with a dummy token, which is written after the valid part of the slot's KV cache."""

    idle = True

    def block(self, batch: Batch, drafts: Sequence[Draft]) -> Block:
        # A full cache that cannot grow is a draft model's own, where overwriting a few keys costs only a worse draft.
        filled = self.row.slot.filled
        return Block(self.row, (0,), min(filled, batch.last_start) if batch.engine.limit("capacity") else filled, 1)

    def accept(self, model_output: ModelOutput) -> None:
        """The dummy token's output is of no use."""


class ScoreRecordingAcceptance(GreedyAcceptance):
    """Greedy acceptance that keeps the processed logits wherever the logits processors ran on the host."""

    def __init__(self) -> None:
        self.scores: dict[int, np.ndarray] = {}  # by node

    def choose(self, model_output: ModelOutput, node: int, output: Ids) -> int:
        if not model_output.block.wanted.logits:
            return model_output.ids[node]
        self.scores[node] = model_output.block.row.processors.process(output, model_output.logits(node))
        return int(self.scores[node].argmax())


class DraftSearch(SingleSearch):
    """The draft model's greedy search. It stops once its whole draft is less likely than `min_probability`."""

    def __init__(self, row: RowState, estimator: ProbabilityEstimator, min_probability: float) -> None:
        # Logits processors that need all the logits apply to a draft too, unless they call the caller's own code.
        wanted = (
            LOGITS
            if row.processors.on_host and not row.processors.calls_back
            else WantedOutputs(best=True, confidence=True)
        )
        self._acceptance = ScoreRecordingAcceptance()
        super().__init__(row, wanted, self._acceptance)
        self._estimator, self._min_probability = estimator, 0.0 if row.fixed_block else min_probability
        self._probability, self._records_tokens = 1.0, True
        self.start = len(row.output)
        self.evidence: list[float] = []  # for each drafted token, the estimator's input
        self.confidence: list[float] = []

    @property
    def over(self) -> bool:
        return bool(self.hypotheses) or self._probability < self._min_probability

    def accept(self, model_output: ModelOutput) -> None:
        super().accept(model_output)
        # A finished draft keeps its slot, so its cache must keep room for a dummy block.
        self.row.slot.keep(min(self.row.slot.filled, model_output.batch.max_output - 1))

    def record_tokens(self, model_output: ModelOutput, tokens: Ids, nodes: Sequence[int]) -> None:
        estimator, scores, forced = self._estimator, self._acceptance.scores, self.row.processors.forced
        for place, node in enumerate(nodes[: len(tokens)], len(self.row.output)):
            found = (
                estimator.certain if place in forced else estimator.evidence(model_output, node, scores.pop(node, None))
            )
            self.evidence.append(found)
            self.confidence.append(estimator.probability(found))
            self._probability *= self.confidence[-1]

    def can_continue(self, batch: Batch) -> bool:
        return not self.over


class BeamNoise(NamedTuple):
    """How a drafter's ranking of beams differs from the verifier's."""

    # The probability that the drafter keeps different beams from the verifier, when the last beam kept ties with the
    # first beam dropped.
    at_a_tie: float
    scale: float  # the usual error in the score gap between two beams
    min_probability: float  # drafting stops once the whole draft is less likely than this


QUANTISATION_NOISE = BeamNoise(0.5, 0.05, 0.6)  # for a quantised copy of the verifier
OTHER_MODEL_NOISE = BeamNoise(0.6, 1.0, 0.45)  # for a different model


class DraftBeamSearch(BeamSearch):
    """The draft model's continuation of a beam search. The visited nodes become the draft."""

    def __init__(
        self, search: BeamSearch, branches: Branches, nodes: Sequence[Node], noise: BeamNoise, *, compacts: bool
    ) -> None:
        """`nodes` stand for the search's beams in `branches`.

        With `compacts`, the draft model owns the KV cache of `branches`, and may compact it.
        """
        super().__init__(branches.row, search.wanted, search.options)
        self.branches, self._noise, self._compacts = branches, noise, compacts
        self.beams = [beam._replace(node=node) for beam, node in zip(search.beams, nodes, strict=True)]
        self.finished, self._roots = search.finished.copy(), nodes
        self._levels: list[list[Node]] = []
        self.confidence: list[float] = []  # for each level, the chance that the verifier keeps the same beams
        self.advance()

    @property
    def over(self) -> bool:
        return bool(self.hypotheses) or (
            not self.row.fixed_block and math.prod(self.confidence) < self._noise.min_probability
        )

    def make_room(self, batch: Batch) -> None:
        if self._compacts:  # the roots' branches stay, since the verifier may go on from any root
            first = next(beam.node for beam in self.beams if beam.node.scores is None)
            self.branches.make_room(batch, self._roots, first)

    def can_continue(self, batch: Batch) -> bool:
        """In a cache that the draft model cannot compact, room must remain for a whole block, even of dummy tokens."""
        return not self.over and (self._compacts or self.row.slot.filled + len(self.beams) <= batch.last_start)

    def retire(self, beams: Sequence[Beam]) -> None:
        """Keep every node, since the verifier may yet reach any of them."""

    def _next_level(self) -> None:
        super()._next_level()
        if not self.hypotheses:
            self._levels.append([beam.node for beam in self.beams])
            self.confidence.append(1 - self._noise.at_a_tie * math.exp(-self.margin / self._noise.scale))

    def draft(self) -> BeamDraft:
        """The visited nodes, as a tree after each of the verifier's beams."""
        trees: list[tuple[list[int], list[int]]] = [([], []) for _ in self._roots]
        places = {root: (index, -1) for index, root in enumerate(self._roots)}
        for node in (node for level in self._levels for node in dict.fromkeys(level)):
            assert node.parent is not None
            index, parent = places[node.parent]
            places[node] = index, len(trees[index][0])
            trees[index][0].append(node.token)
            trees[index][1].append(parent)
        return BeamDraft([Draft(tokens, [1.0] * len(tokens), parents) for tokens, parents in trees], self.confidence)


def search_in_verifier_cache(search: BeamSearch, noise: BeamNoise) -> DraftBeamSearch | None:
    """A draft search that writes past the end of the verifier's own cache. None if a beam's ancestor is not cached."""
    if any(node.parent is not None and node.parent.place < 0 for _, node, _ in search.beams):
        return None
    nodes = []
    for _, node, _ in search.beams:
        nodes.append(copy := Node(node.parent, node.token, node.output))
        copy.place, copy.ancestor_mask = node.place, node.ancestor_mask
        copy.scores = node.scores if node.place >= 0 else None
    branches = search.branches.fork(replace(search.row, slot=search.row.slot.fork()))
    other = DraftBeamSearch(search, branches, nodes, noise, compacts=False)
    other.drafter_rows = search.drafter_rows  # these rows hold the state of the draft model's helpers
    return other


def search_in_own_cache(search: BeamSearch, row: RowState, noise: BeamNoise) -> DraftBeamSearch:
    """A draft search in the draft model's own batch, where `row` is the copy of the search's row.

    The draft model keeps a tree of its own, in which each of the verifier's nodes has a mirror.
    """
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
    return DraftBeamSearch(search, branches, [mirrors[beam.node] for beam in search.beams], noise, compacts=True)


class DraftModel(BaseDrafter):
    """A drafter that runs the same step as the verifier does, on a runner of its own."""

    min_probability: float  # drafting stops once the probability that the whole draft is accepted falls below this
    noise: BeamNoise
    helpers: Sequence[str] = ()  # the names of drafters that may draft for the draft model itself

    def __init__(self, verifier: ModelRunner, text: Text, draft_loop: DraftLoop) -> None:
        super().__init__(verifier, text)
        self.runner, self._draft_loop = draft_loop.loop.runner, draft_loop
        self.encoders = draft_loop.helpers.encoders if draft_loop.helpers else []
        self.estimator = MarginEstimator() if self.noise is QUANTISATION_NOISE else ProbabilityEstimator()
        self._latest: Sequence[tuple[RowState, DraftSearch]] = ()  # the previous step's drafts, to learn from

    def load(self) -> None:
        self.runner.head.load()
        if self._draft_loop.helpers:
            self._draft_loop.helpers.load()

    def draft_ahead(
        self, rows: Sequence[RowState], copies: dict[RowState, RowState], depth: int, *, helped: bool
    ) -> list[Draft]:
        """A draft for each row. `copies` has the draft model's copy of every row that it can draft for."""
        for row, search in self._latest:
            self.estimator.learn(search.evidence, search.row.output[search.start :], row.output[search.start :])
        searches = {row: DraftSearch(copy, self.estimator, self.min_probability) for row, copy in copies.items()}
        self._latest = [(row, search) for row, search in searches.items() if not row.fixed_block and not row.sampled]
        self.run_ahead(list(searches.values()), depth, helped=helped)
        drafts = {row: Draft(each.row.output[each.start :], each.confidence) for row, each in searches.items()}
        return [drafts.get(row, EMPTY_DRAFT) for row in rows]

    def run_ahead(self, searches: Sequence[DraftSearch | DraftBeamSearch], depth: int, *, helped: bool) -> None:
        """Extend each search by up to `depth` tokens. If `helped`, the helpers draft for the draft model."""
        batch, running, loop = self.runner.batch, searches, self._draft_loop.loop
        rows = {row.slot.index: row for row in (*batch.rows, *[search.row for search in searches])}
        for search in searches if helped else ():
            search.speculation = self._speculation(search.row.fixed_block)
        while running := [each for each in running if len(each.confidence) < depth and each.can_continue(batch)]:
            if 2 * len(running) <= len(searches) and not running[0].row.fixed_block:
                return  # a pass for a few rows costs nearly as much as a pass for all of them
            busy: dict[int, Search] = {search.row.slot.index: search for search in running}
            max_tokens = min(depth - max(len(search.confidence) for search in running), batch.max_block + 1)
            loop.step([busy.get(index) or IdleSearch(row) for index, row in rows.items()], max_tokens)

    def _speculation(self, fixed_block: bool) -> Any:
        if not fixed_block:
            return self._draft_loop.adaptive
        # With a fixed block nothing may depend on timing, so the helpers draft either at every step or never.
        return None if self.runner.fast_without_drafts else self._draft_loop.fixed
