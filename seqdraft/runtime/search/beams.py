"""Beam search, with the same results as transformers.

What may follow a beam depends only on its tokens. So one forward pass scores the beams and a tree of likely
continuations, and ordinary beam search then runs on the host until it needs a node that has no scores. A
"level" is one step of that ordinary search, which makes every beam one token longer.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from seqdraft.runtime.draft import Draft
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.block import Block, WantedOutputs
from seqdraft.runtime.model.branches import BranchBlock, Branches, Node
from seqdraft.runtime.model.output import Candidates, ModelOutput
from seqdraft.runtime.processors.logarithms import log_softmax
from seqdraft.runtime.row import RowState
from seqdraft.runtime.search.base import Hypothesis, Search
from seqdraft.runtime.settings.groups import Beams

FOR_BEAMS = WantedOutputs(logprobs=True, mass=True, beams=True)


class Beam(NamedTuple):
    total: float  # the sum of the scores of the beam's tokens
    node: Node
    # The key of the beam's row in `drafter_rows`. The row holds the drafters' state for this beam, and the beam's first
    # child inherits the row.
    row_key: int


class BeamSearch(Search):
    def __init__(self, row: RowState, wanted: WantedOutputs, options: Beams) -> None:
        super().__init__(row, wanted)
        self.options, self.branches = options, Branches(row)
        self.renormalize_logits = options.renormalize_logits
        node = Node(None, row.processors.start)
        for token in row.output:
            node = node.child(token)
        node.output = row.output
        self.beams = [Beam(0.0, node, 0)]
        self.finished: list[Hypothesis] = []
        self.margin = math.inf  # at the latest level, the score gap between the last beam kept and the first dropped
        # This many candidates fill all the beams even if every beam's candidates include every end token.
        self._candidate_count = options.num_beams * max(2, 1 + len(row.processors.ends))
        self.drafter_rows: dict[int, RowState] = {}
        self.passed: list[list[Ids]] = []  # the beams' outputs at each level that the latest step went through

    @property
    def level(self) -> int:
        """The length of every beam."""
        return self.beams[0].node.position

    def leading(self) -> Ids:
        return self.beams[0].node.output or ()

    def beam_rows(self) -> list[RowState]:
        """The beams as rows, for a drafter."""
        rows = []
        for _, node, row_key in self.beams:
            if (row := self.drafter_rows.get(row_key)) is None:
                row = self.drafter_rows[row_key] = replace(self.row)
            row.output, row.slot = node.output or (), self.row.slot.fork(node.position)
            rows.append(row)
        return rows

    def make_room(self, batch: Batch) -> None:
        live = [beam.node for beam in self.beams]
        self.branches.make_room(batch, live, next(node for node in live if node.scores is None))

    def block(self, batch: Batch, drafts: Sequence[Draft]) -> Block:
        self.make_room(batch)
        needed = list(dict.fromkeys(beam.node for beam in self.beams if beam.node.scores is None))
        pairs = [(beam.node, draft) for beam, draft in zip(self.beams, drafts, strict=False)]
        return self.branches.block(batch, self.wanted, needed, pairs)

    def accept(self, model_output: ModelOutput) -> None:
        self.steps, self.passed = self.steps + 1, []
        self._record(model_output)
        self.advance()
        if not self.hypotheses and self.row.slot.filled > (batch := model_output.batch).last_start:
            # Compact now, since drafters write past the cache's end before the next block is built.
            self.make_room(batch)

    def release(self) -> None:
        super().release()
        self.beams, self.passed, self.branches, self.drafter_rows = [], [], Branches(self.row), {}

    def advance(self) -> None:
        """Advance level by level for as long as every beam has scores."""
        while not self.hypotheses and all(beam.node.scores is not None for beam in self.beams):
            self._next_level()

    def _record(self, model_output: ModelOutput) -> None:
        """Store the next tokens' scores in each node of the block: its top candidates, or else all its logits."""
        block, arrays, forced = model_output.block, model_output.arrays, self.row.processors.forced
        assert isinstance(block, BranchBlock)
        if on_host := block.wanted.logits:
            by_node: Sequence[object] = [model_output.logits(index).copy() for index in range(len(block.nodes))]
        else:
            by_node = model_output.candidates(self._candidate_count, renormalize=self.renormalize_logits)
        for index, (node, record) in enumerate(zip(block.nodes, by_node, strict=True)):
            if node.scores is not None:
                continue
            if (token := forced.get(node.position)) is not None:
                place = model_output.first + index
                value = float(log_softmax(np.asarray(record))[token] if on_host else arrays["target_logprobs"][place])
                record = Candidates([token], np.zeros(1, np.float32), [value])
                if node.position < len(self.row.output):
                    node.child(token).logprob = value
            node.scores = record
            if record is None and node.parent:  # if a beam reaches this token, the token is scored in a later step
                del node.parent.children[node.token]

    def _candidates(self, node: Node) -> Candidates:
        # The logits processors run on the host, and only for nodes that a beam reaches.
        if isinstance(node.scores, np.ndarray):
            logprobs = log_softmax(node.scores)
            scores = self.row.processors.process(node.output or (), logprobs)
            scores = log_softmax(scores) if self.renormalize_logits and scores.max() > -np.inf else scores
            best = np.argpartition(-scores, min(self._candidate_count, len(scores)) - 1)[: self._candidate_count]
            best = best[np.lexsort((best, -scores[best]))]
            node.scores = Candidates(best.tolist(), scores[best], logprobs[best].tolist())
        candidates: Candidates = node.scores
        return candidates

    def _next_level(self) -> None:
        width, processors, beams = self.options.num_beams, self.row.processors, self.beams
        candidates = [self._candidates(beam.node) for beam in beams]
        each = len(candidates[0].ids)  # the beams are equally long, so a token is forced after all of them or none
        so_far = np.array([[beam.total] for beam in beams], np.float32)  # in float32, as transformers adds them
        totals = np.array([entry.scores for entry in candidates]) + so_far
        order = np.argsort(-totals, axis=None, kind="stable")[: self._candidate_count].tolist()
        flat = totals.reshape(-1).tolist()
        # With few tokens allowed there are fewer beams. A banned token is taken only if no hypothesis exists otherwise.
        allowed = [index for index in order if flat[index] > -math.inf]
        running: list[Beam] = []
        self.margin = math.inf
        for rank, index in enumerate(allowed if allowed or self.finished else order[:1]):
            if len(running) == width:
                self.margin = running[-1].total - flat[index]
                break
            parent, place = divmod(index, each)
            node = beams[parent].node.child(candidates[parent].ids[place])
            node.logprob = candidates[parent].logprobs[place]
            if not processors.finished(node.output or ()):
                running.append(Beam(flat[index], node, beams[parent].row_key))
            elif rank < width:
                self._finish(flat[index], node)
        if not running or self._is_done(running[0]):
            self.hypotheses = self.finished
            return
        self.retire(beams)
        self.beams = _with_distinct_row_keys(running, width)
        self.passed.append([beam.node.output or () for beam in running])

    def retire(self, beams: Sequence[Beam]) -> None:
        """Free the parts of these beams' nodes that only a live beam needs."""
        for _, node, _ in beams:
            node.output, node.children, node.scores = None, {}, ()

    def _finish(self, total: float, node: Node) -> None:
        logprobs = tuple(each.logprob for each in node.lineage())[-2::-1]
        self.finished.append(Hypothesis(node.output or (), logprobs, self._score(total, node.position)))
        self.finished = sorted(self.finished, key=lambda hypothesis: -(hypothesis.score or 0))[: self.options.num_beams]

    def _score(self, total: float, length: int) -> float:
        new = max(1, length - len(self.row.processors.prefix))  # a forced prefix can be the whole output
        return float(total / new**self.options.length_penalty)

    def _is_done(self, best: Beam) -> bool:
        """Whether to stop, because the best unfinished beam is judged unable to displace a finished hypothesis."""
        options = self.options
        if len(self.finished) < options.num_beams:
            return False
        may_grow = options.early_stopping == "never" and options.length_penalty > 0
        possible = self._score(best.total, self.row.processors.limit if may_grow else best.node.position)
        return options.early_stopping is True or possible <= (self.finished[-1].score or 0)


def _with_distinct_row_keys(beams: list[Beam], width: int) -> list[Beam]:
    """Where siblings have inherited the same row, give each later sibling the row of a dropped beam."""
    inherited = {beam.row_key for beam in beams}
    if len(inherited) == len(beams):
        return beams
    spare = [row_key for row_key in range(width) if row_key not in inherited]
    keys: list[int] = []
    for beam in beams:
        keys.append(spare.pop() if beam.row_key in keys else beam.row_key)
    return [Beam(total, node, row_key) for (total, node, _), row_key in zip(beams, keys, strict=True)]
