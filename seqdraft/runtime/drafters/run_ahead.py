"""Drafting with a cheaper model, which runs the same search in the same loop, ahead of the verifier."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from seqdraft.runtime.drafters.scouts import Scout
from seqdraft.runtime.loop import Drafting, step
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.block import Block
from seqdraft.runtime.model.decoder import Scorer, Verdict
from seqdraft.runtime.planning.planner import Planner
from seqdraft.runtime.row import Needs, Row
from seqdraft.runtime.search.acceptance import Exact
from seqdraft.runtime.search.base import Search
from seqdraft.runtime.search.rules import Ids
from seqdraft.runtime.search.single import SingleSearch


class Idle(Search):
    """A slot with nothing to do. Its dummy token lands past all that its cache holds."""

    def block(self, batch: Batch) -> Block:
        # A full cache that cannot grow is a drafter's own, where overwriting a few keys costs only a worse draft.
        start = min(self.row.cached, batch.last_start) if batch.engine.limit("capacity") else self.row.cached
        return Block(self.row, (0,), start, 1)

    def advance(self, verdict: Verdict) -> None:
        return


class Greedy(Exact):
    """Applies the host's rules only to a stand-in that has asked for its logits, and keeps their results."""

    def __init__(self) -> None:
        self.scores: dict[int, np.ndarray] = {}  # by node

    def choose(self, verdict: Verdict, node: int, output: Ids) -> int:
        if (row := verdict.block.row).needs != "logits":
            return verdict.ids[node]
        self.scores[node] = row.rules.process(output, verdict.logits(node))
        return int(self.scores[node].argmax())


class Runner(SingleSearch):
    """A stand-in for one row, which notes how clear each of its choices was."""

    def __init__(self, row: Row, clarity: Callable[[Verdict, int, np.ndarray | None], float], certain: float) -> None:
        """`clarity` is also given the node's scores, if rules on the host made them.

        A forced token is not chosen from any scores, so its clarity is `certain`.
        """
        self._greedy = Greedy()
        super().__init__(row, self._greedy)
        self._clarity, self._certain, self.start, self._notes = clarity, certain, len(row.output), True
        self.clarities: list[float] = []

    def note(self, verdict: Verdict, tokens: Ids, nodes: Sequence[int]) -> None:
        scores, forced = self._greedy.scores, self.row.rules.forced
        self.clarities += [
            self._certain if place in forced else self._clarity(verdict, node, scores.pop(node, None))
            for place, node in enumerate(nodes[: len(tokens)], len(self.row.output))
        ]

    def guesses(self) -> Ids:
        return self.row.output[self.start :]


def guessing_needs(row: Row, usual: Needs) -> Needs:
    """A guess follows the rules that need every score too, but for those that are the caller's code."""
    return "logits" if row.rules.on_host and not row.rules.foreign else usual


def run_ahead(
    decoder: Scorer,
    planner: Planner | None,
    runners: Sequence[Runner] | Sequence[Scout],
    depth: int,
    confidence: Callable[[float], float],
    least: float,
) -> list[list[float]]:
    """Extend each runner by up to `depth` tokens, and return its confidence in each.

    A runner stops once the chance that all of them are right falls below `least`.
    """
    batch, fixed = decoder.batch, runners[0].row.fixed_block
    sure: dict[Search, list[float]] = {runner: [] for runner in runners}
    chances, rows = dict.fromkeys(sure, 1.0), batch.rows.copy()
    for runner in runners:
        rows[runner.row.slot] = runner.row
    going: Sequence[Runner | Scout] = runners
    while True:
        for runner in going:
            for clarity in runner.clarities[len(sure[runner]) :]:
                sure[runner].append(confidence(clarity))
                chances[runner] *= sure[runner][-1]
            if isinstance(runner, Runner):  # a full output stays seated, and its cache has no room for a block after it
                runner.row.cached = min(runner.row.cached, batch.bundle.manifest.capacity.output - 1)
        going = [
            runner
            for runner in going
            if len(sure[runner]) < depth and not runner.hypotheses and (fixed or chances[runner] >= least)
            if isinstance(runner, Runner) or runner.can_go_on(batch)
        ]
        if not going or (2 * len(going) <= len(runners) and not fixed):  # a call costs much the same for a few rows
            return list(sure.values())
        busy: dict[int, Search] = {runner.row.slot: runner for runner in going}
        searches = [busy.get(row.slot) or Idle(replace(row, needs="ids", top_k=0)) for row in rows]
        # With a fixed block the helper's drafts are fixed too, so that nothing depends on timing.
        room = min(depth - 1 - max(len(sure[runner]) for runner in going), batch.max_block)
        drafting = [Drafting(planner, room if fixed else None, going, most=room)] if planner and room > 0 else []
        step(decoder, searches, drafting)
