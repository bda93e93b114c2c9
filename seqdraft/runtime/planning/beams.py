"""Drafts for beam search. A level is gained only if all its beams were drafted, so levels are weighed whole."""

from collections.abc import Sequence

from seqdraft.runtime.draft import DeviceDraft, Draft, cut, pruned
from seqdraft.runtime.drafters.base import NO_BEAM_DRAFT, BeamDraft, by_beam
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.planning.policy import QUEUED_NODES, Candidate, Policy, Proposal
from seqdraft.runtime.planning.single import allowed, within
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.beams import BeamSearch


class BeamPolicy(Policy):
    _reached: Sequence[Sequence[set[Ids]]] = ()  # by each of the drafts that were `made`

    def breadth(self, searches: Sequence[BeamSearch]) -> int:
        return max(search.options.num_beams for search in searches)

    def adaptive(self, searches: Sequence[BeamSearch], most: int) -> None:
        if self.decoder.batch.takes_trees:  # or else the output would depend on the clock
            super().adaptive(searches, most)

    def ask(self, candidate: Candidate, searches: Sequence[BeamSearch], most: int) -> list[BeamDraft]:
        """`most` is the depth after each beam, as far as the bundle's largest block allows."""
        batch = self.decoder.batch
        for search in searches:
            search.make_room(batch)
        depth = min(most, (batch.max_block + 1) // self.breadth(searches) - 1)
        if depth <= 0 or (self.can_queue(searches) and self._queue(candidate, searches, depth)):
            return [NO_BEAM_DRAFT] * len(searches)
        return candidate.drafter.draft_beams(searches, depth)

    def give(self, search: BeamSearch, draft: BeamDraft, most: int) -> None:
        block, drafts = self.decoder.batch.max_block, []
        for row, tree in zip(search.beam_rows() if draft.drafts else (), draft.drafts, strict=False):
            shallow = pruned(tree, [node for node, level in enumerate(tree.depths()) if level <= most])
            drafts.append(allowed(row, within(row, shallow, block, block, trees=True)))
        search.drafts = drafts

    def weigh(self, price: float, most: int, earlier: list[Proposal] | None) -> list[Proposal]:
        calibration, drafts = self.made[-1]
        proposals = [Proposal(draft, calibration.chances(_levels(draft), price)) for draft in drafts]
        earlier = proposals if self.queued else earlier or proposals  # there is no room for both
        return [max(pair, key=lambda each: sum(each.chances)) for pair in zip(proposals, earlier, strict=True)]

    def gain(self, proposals: list[Proposal], price: float) -> float:
        return sum(chance - price for each in proposals for chance in each.chances) / len(proposals)

    def commit(self, searches: Sequence[BeamSearch], proposals: list[Proposal], price: float) -> bool:
        for search, (draft, chances) in zip(searches, proposals, strict=True):
            if chances:
                self.give(search, draft, len(chances))
        self._reached = [list(map(_reached, searches, drafts)) for _, drafts in self.made]
        return bool(self.queued) or any(each.chances for each in proposals)

    def review(self) -> float:
        """Even a draft that was not verified shows how far it was right."""
        for (calibration, drafts), reached in zip(self.made, self._reached, strict=True):
            for (search, _), draft, outputs in zip(self.starts, drafts, reached, strict=True):
                right = [at if outputs.issuperset(beams) else -1 for at, beams in enumerate(search.passed)]
                calibration.learn(_levels(draft), right)
        return sum(search.level - level + bool(search.hypotheses) for search, level in self.starts) / len(self.starts)

    def _queue(self, candidate: Candidate, searches: Sequence[BeamSearch], budget: int) -> bool:
        """Have the drafter go on from each beam in turn, all in the decoder's launch. Return whether it can."""
        depth, beam_rows = budget, [search.beam_rows() for search in searches]
        if not searches[0].row.fixed_block:
            budget = min(budget, max(1, QUEUED_NODES // self.breadth(searches) - 1))
            depth = self.queued_depth(candidate)
        drafts: dict[Row, DeviceDraft] = {}
        for rows in by_beam(beam_rows):
            if not (queued := candidate.drafter.queue(rows, budget, depth)):
                return False
            offset = sum(part.guesses for part in self.queued)
            drafts |= {row: cut(queued[0], budget, row.room(budget), offset) for row in rows}
            self.queued += queued[1]
        for search, rows in zip(searches, beam_rows, strict=True):
            search.device_drafts = [drafts[row] for row in rows]
        return True


def _levels(beam_draft: BeamDraft) -> Draft:
    """The levels as a chain, so that they are calibrated as tokens are."""
    return Draft(range(len(beam_draft.confidence)), beam_draft.confidence)


def _reached(search: BeamSearch, beam_draft: BeamDraft) -> set[Ids]:
    """Every output in a draft."""
    outputs = set()
    for beam, draft in zip(search.beams, beam_draft.drafts, strict=False):
        known = [beam.node.output or ()]
        for token, parent in zip(draft.tokens, draft.tree(), strict=True):
            known.append((*known[parent + 1], token))
        outputs.update(known)
    return outputs
