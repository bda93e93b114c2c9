"""Drafting with a cheaper model, which runs the same search in the same loop, ahead of the verifier."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from seqdraft.runtime.drafters.base import Forecast
from seqdraft.runtime.drafters.draft import Draft
from seqdraft.runtime.loop import Drafting, step
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.block import Block
from seqdraft.runtime.model.decoder import Decoder, Verdict
from seqdraft.runtime.planning.planner import Planner
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.acceptance import Exact
from seqdraft.runtime.search.base import Search
from seqdraft.runtime.search.beams import Beam, BeamSearch
from seqdraft.runtime.search.branches import Branches, Node
from seqdraft.runtime.search.rules import Ids
from seqdraft.runtime.search.single import SingleSearch


class Idle(Search):
    """A slot with nothing to do. Its dummy token lands past all that its cache holds."""

    def block(self, batch: Batch) -> Block:
        return Block(self.row, (0,), self.row.cached, 1)

    def advance(self, verdict: Verdict) -> None:
        return


class Greedy(Exact):
    """Applies the host's rules only to a stand-in that has asked for its logits."""

    def choose(self, verdict: Verdict, node: int, output: Ids) -> int:
        row = verdict.block.row
        return super().choose(verdict, node, output) if row.needs == "logits" else verdict.ids[node]


class Runner(SingleSearch):
    """A stand-in for one row, which notes how clear each of its choices was."""

    def __init__(self, row: Row, clarity: Callable[[Verdict, int], float]) -> None:
        super().__init__(row, Greedy())
        self._clarity, self.start, self._notes = clarity, len(row.output), True
        self.clarities: list[float] = []

    def note(self, verdict: Verdict, tokens: Ids, nodes: Sequence[int]) -> None:
        self.clarities += [self._clarity(verdict, node) for node in nodes[: len(tokens)]]

    def guesses(self) -> Ids:
        return self.row.output[self.start :]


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


def run_ahead(
    decoder: Decoder,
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
