"""Selecting drafts for beam search.

A level is one step of beam search. A level is accepted only if all its beams were drafted, so drafts are selected in
whole levels.
"""

from collections.abc import Sequence

from seqdraft.runtime.draft import Draft, cut_placeholders, has_placeholders, pruned
from seqdraft.runtime.drafters.base import NO_BEAM_DRAFT, BaseDrafter, BeamDraft, by_beam
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.model.drafts import DeferredDraft
from seqdraft.runtime.row import RowState
from seqdraft.runtime.search.beams import BeamSearch
from seqdraft.runtime.speculation.calibration import Calibration
from seqdraft.runtime.speculation.selector import DEFERRED_NODES, ScoredDraft, Selector
from seqdraft.runtime.speculation.single import within_limits, without_banned

Remembered = tuple[Draft, set[Ids]]  # a draft's levels as a chain, and every output that the draft contains


class LevelSelector(Selector):
    """Here a `limit` is the depth of the draft after each beam."""

    def nodes_per_position(self, searches: Sequence[BeamSearch]) -> int:
        return max(search.options.num_beams for search in searches)

    def ask(self, drafter: BaseDrafter, searches: Sequence[BeamSearch], limit: int) -> list[BeamDraft]:
        depth = self._make_room(searches, limit)
        return drafter.draft_beams(searches, depth) if depth > 0 else [NO_BEAM_DRAFT] * len(searches)

    def defer(
        self, drafter: BaseDrafter, searches: Sequence[BeamSearch], limit: int, depth: int
    ) -> tuple[list[BeamDraft], list[DeferredDraft]] | None:
        """The drafter continues each beam in turn, all within one launch."""
        if (budget := self._make_room(searches, limit)) <= 0:
            return None
        if searches[0].row.fixed_block:
            depth = budget
        else:
            budget = min(budget, max(1, DEFERRED_NODES // self.nodes_per_position(searches) - 1))
        beam_rows, work = [search.beam_rows() for search in searches], list[DeferredDraft]()
        drafts: dict[RowState, Draft] = {}
        for rows in by_beam(beam_rows):
            if not (answer := drafter.defer(rows, budget, depth)):
                return None
            offset = sum(part.deferred_tokens for part in work)
            drafts |= {row: cut_placeholders(answer[0], budget, row.room(budget), offset) for row in rows}
            work += answer[1]
        return [BeamDraft([drafts[row] for row in rows], [1.0]) for rows in beam_rows], work

    def select_all(
        self, searches: Sequence[BeamSearch], drafts: Sequence[BeamDraft], limit: int
    ) -> list[Sequence[Draft]]:
        return [self._to_depth(search, draft, limit) for search, draft in zip(searches, drafts, strict=True)]

    def score(self, drafts: Sequence[BeamDraft], calibration: Calibration, threshold: float) -> list[ScoredDraft]:
        return [ScoredDraft(draft, calibration.probabilities(_levels(draft), threshold)) for draft in drafts]

    def better(self, first: ScoredDraft, second: ScoredDraft) -> ScoredDraft:
        return max(first, second, key=lambda scored: sum(scored.probabilities))

    def surplus(self, scored: list[ScoredDraft], threshold: float) -> float:
        return sum(probability - threshold for each in scored for probability in each.probabilities) / len(scored)

    def select(
        self, searches: Sequence[BeamSearch], scored: list[ScoredDraft], threshold: float
    ) -> list[Sequence[Draft]]:
        return [
            self._to_depth(search, draft, len(probabilities)) if probabilities else ()
            for search, (draft, probabilities) in zip(searches, scored, strict=True)
        ]

    def select_with_deferred(
        self,
        searches: Sequence[BeamSearch],
        scored: list[ScoredDraft],
        deferred: Sequence[BeamDraft],
        threshold: float,
        limit: int,
    ) -> list[Sequence[Draft]]:
        """A block of beams has no room for two drafts."""
        return [draft.drafts for draft in deferred]

    def snapshot(self, searches: Sequence[BeamSearch], drafts: Sequence[BeamDraft]) -> list[Remembered]:
        return [(_levels(draft), _outputs(search, draft)) for search, draft in zip(searches, drafts, strict=True)]

    def learn(
        self,
        searches: Sequence[BeamSearch],
        lengths: Sequence[int],
        snapshots: Sequence[Remembered],
        calibration: Calibration,
    ) -> None:
        for search, (levels, outputs) in zip(searches, snapshots, strict=True):
            right = [level if outputs.issuperset(beams) else -1 for level, beams in enumerate(search.passed)]
            calibration.learn(levels, right)

    def tokens_added(self, searches: Sequence[BeamSearch], lengths: Sequence[int]) -> float:
        return (sum(search.level + bool(search.hypotheses) for search in searches) - sum(lengths)) / len(searches)

    def _make_room(self, searches: Sequence[BeamSearch], limit: int) -> int:
        """Compact the caches before a drafter writes past their ends. -> the depth that fits in the largest block"""
        for search in searches:
            search.make_room(self.batch)
        return min(limit, (self.batch.max_block + 1) // self.nodes_per_position(searches) - 1)

    def _to_depth(self, search: BeamSearch, draft: BeamDraft, depth: int) -> Sequence[Draft]:
        if not draft.drafts or any(map(has_placeholders, draft.drafts)):
            return draft.drafts
        block, drafts = self.batch.max_block, []
        for row, tree in zip(search.beam_rows(), draft.drafts, strict=False):
            shallow = pruned(tree, [node for node, level in enumerate(tree.depths()) if level <= depth])
            drafts.append(without_banned(row, within_limits(row, shallow, block, block, trees=True)))
        return drafts


def _levels(beam_draft: BeamDraft) -> Draft:
    """The levels as a chain whose tokens are the levels' numbers, so that levels are calibrated as tokens are."""
    return Draft(range(len(beam_draft.confidence)), beam_draft.confidence)


def _outputs(search: BeamSearch, beam_draft: BeamDraft) -> set[Ids]:
    outputs = set()
    for beam, draft in zip(search.beams, beam_draft.drafts, strict=False):
        known = [beam.node.output or ()]
        for token, parent in zip(draft.tokens, draft.tree(), strict=True):
            known.append((*known[parent + 1], token))
        outputs.update(known)
    return outputs
