"""Drafting with a cheaper decoder, which runs the same search in the same loop, ahead of the verifier."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from seqdraft.runtime.draft import NOTHING, Draft
from seqdraft.runtime.drafters.base import BaseDrafter
from seqdraft.runtime.drafters.confidence import ByProbability
from seqdraft.runtime.drafters.lookahead_beams import DraftBeamSearch
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.block import LOGITS, Block, Wanted
from seqdraft.runtime.model.decoder import Decoder, Verdict
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.acceptance import Exact
from seqdraft.runtime.search.base import Search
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
    """A greedy stand-in for one row. It is over once the chance that all its tokens are right falls below `least`."""

    def __init__(self, row: Row, judge: ByProbability, least: float) -> None:
        # A guess follows the rules that need every score too, but for those that are the caller's code.
        wanted = LOGITS if row.rules.on_host and not row.rules.calls_back else Wanted(best=True, confidence=True)
        self._choosing = KeepingScores()
        super().__init__(row, wanted, self._choosing)
        self._judge, self._least, self._chance, self._notes = judge, 0.0 if row.fixed_block else least, 1.0, True
        self.start = len(row.output)
        self.evidence: list[float] = []
        self.confidence: list[float] = []

    @property
    def over(self) -> bool:
        return bool(self.hypotheses) or self._chance < self._least

    def advance(self, verdict: Verdict) -> None:
        super().advance(verdict)
        # A full output stays seated, and its cache has no room for a block after it.
        self.row.slot.keep(min(self.row.slot.filled, verdict.decoder.batch.max_output - 1))

    def note(self, verdict: Verdict, tokens: Ids, nodes: Sequence[int]) -> None:
        judge, scores, forced = self._judge, self._choosing.scores, self.row.rules.forced
        for place, node in enumerate(nodes[: len(tokens)], len(self.row.output)):
            self.evidence.append(
                judge.certain if place in forced else judge.evidence(verdict, node, scores.pop(node, None))
            )
            self.confidence.append(judge.chance(self.evidence[-1]))
            self._chance *= self.confidence[-1]

    def can_go_on(self, batch: Batch) -> bool:
        return True


class LookaheadDrafter(BaseDrafter):
    decoder: Decoder
    judge: ByProbability
    least: float  # the chance of the whole draft below which a further token is not worth its time
    helpers: Sequence[str] = ()  # the first two of these that the bundle has draft for it in turn
    loop: InnerLoop  # which whoever makes it gives it, with those helpers
    _latest: Sequence[tuple[Row, DraftSearch]] = ()

    def load(self) -> None:
        self.decoder.head.load()
        self.loop.load()

    def draft_ahead(self, rows: Sequence[Row], stand_ins: dict[Row, Row], depth: int, *, helped: bool) -> list[Draft]:
        """A draft for each row that has a stand-in."""
        for row, search in self._latest:
            self.judge.learn(search.evidence, search.row.output[search.start :], row.output[search.start :])
        searches = {row: DraftSearch(other, self.judge, self.least) for row, other in stand_ins.items()}
        self._latest = [(row, search) for row, search in searches.items() if not row.fixed_block and not row.sampled]
        self.run_ahead(list(searches.values()), depth, helped=helped)
        drafts = {row: Draft(each.row.output[each.start :], each.confidence) for row, each in searches.items()}
        return [drafts.get(row, NOTHING) for row in rows]

    def run_ahead(self, searches: Sequence[DraftSearch | DraftBeamSearch], depth: int, *, helped: bool) -> None:
        """Extend each by up to `depth` tokens."""
        batch, going = self.decoder.batch, searches
        rows = {row.slot.index: row for row in (*batch.rows, *[search.row for search in searches])}
        while going := [
            each for each in going if len(each.confidence) < depth and not each.over and each.can_go_on(batch)
        ]:
            if 2 * len(going) <= len(searches) and not going[0].row.fixed_block:  # a call costs much the same for a few
                return
            busy: dict[int, Search] = {search.row.slot.index: search for search in going}
            room = min(depth - 1 - max(len(search.confidence) for search in going), batch.max_block)
            self.loop.step([busy.get(index) or Idle(row) for index, row in rows.items()], going, room, helped=helped)
