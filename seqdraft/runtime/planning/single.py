"""Drafts for searches with one output: which nodes are worth their place in the block."""

from collections.abc import Sequence
from itertools import repeat, zip_longest

from seqdraft.runtime.costs import PADDED_SHARE
from seqdraft.runtime.draft import NOTHING, Draft, cut, pruned
from seqdraft.runtime.ids import shared_length
from seqdraft.runtime.planning.policy import QUEUED_NODES, Candidate, Policy, Proposal
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.base import Search

NEGLIGIBLE = 0.25  # of the price: a chain's nodes below this are not even weighed


class SinglePolicy(Policy):
    def breadth(self, searches: Sequence[Search]) -> int:
        return 1

    def ask(self, candidate: Candidate, searches: Sequence[Search], most: int) -> list[Draft]:
        batch, drafter, rows = self.decoder.batch, candidate.drafter, [search.row for search in searches]
        if self.can_queue(searches):
            budget, depth = min(most, batch.engine.bucket("block", QUEUED_NODES) - 1), self.queued_depth(candidate)
            if queued := drafter.queue(rows, *((most, most) if rows[0].fixed_block else (budget, depth))):
                (tree, self.queued), is_chain = queued, queued[0].is_chain
                for search, row in zip(searches, rows, strict=True):
                    count = row.room(most) if is_chain else min(most, batch.max_block - row.behind)
                    fitted = cut(tree, count, min(row.left, count))
                    search.device_drafts = (fitted,) if fitted.places else ()
                return [NOTHING] * len(rows)
        drafts = zip(rows, drafter.draft(rows, most), strict=True)
        return [within(row, draft, most, batch.max_block, batch.takes_trees) for row, draft in drafts]

    def give(self, search: Search, draft: Draft, most: int) -> None:
        search.drafts = (allowed(search.row, draft),) if draft.tokens else ()

    def weigh(self, price: float, most: int, earlier: list[Proposal] | None) -> list[Proposal]:
        if self.queued:  # all of that is verified, beside whatever the host has that is worth it
            pairs = zip(self.starts, earlier or repeat(Proposal(NOTHING, [])), strict=False)
            return [_beside(search, proposal, price, most) for (search, _), proposal in pairs]
        calibration, drafts = self.made[-1]
        proposals = [Proposal(draft, calibration.chances(draft, NEGLIGIBLE * price)) for draft in drafts]
        return proposals if earlier is None else list(map(_better, proposals, earlier))

    def gain(self, proposals: list[Proposal], price: float) -> float:
        return sum(self._surpluses(proposals, price))

    def commit(self, searches: Sequence[Search], proposals: list[Proposal], price: float) -> bool:
        size = max(len(each.chances) for each in proposals) if self.queued else len(self._surpluses(proposals, price))
        size = self.decoder.batch.engine.bucket("block", size + 1) - 1  # padding would cost the same
        own, useful = price * (1 - PADDED_SHARE), bool(self.queued)
        for search, (draft, chances) in zip(searches, proposals, strict=True) if size else ():
            count = min(size, sum([chance > own for chance in chances])) if self.decoder.packed else size
            if count and draft.tokens:
                self.give(search, _likeliest(draft, chances, count), count)
                useful = True
        return useful

    def review(self) -> float:
        """A draft that was not verified still teaches: its first token can be compared with the step's."""
        added = [search.row.output[done:] for search, done in self.starts]
        for calibration, drafts in self.made:
            for draft, tokens in zip(drafts, added, strict=True):
                calibration.learn(draft, tokens)
        return sum(map(len, added)) / len(added)

    def _surpluses(self, proposals: list[Proposal], price: float) -> list[float]:
        """What each further node in a row would bring beyond its price, for as long as that is anything.

        Where tokens are packed, only the rows that want the node pay its own share of the price.
        """
        own, surpluses = price * (1 - PADDED_SHARE) if self.decoder.packed else 0.0, []
        for column in zip_longest(*[sorted(each.chances, reverse=True) for each in proposals], fillvalue=0.0):
            surplus = sum([chance - own for chance in column if chance > own]) / len(proposals) - price + own
            if surplus <= 0:
                break
            surpluses.append(surplus)
        return surpluses


def _beside(search: Search, proposal: Proposal, price: float, most: int) -> Proposal:
    """What is worth verifying of the host's draft, and fits beside the device's."""
    free = most - search.row.behind - sum(len(draft.places) for draft in search.device_drafts)
    room = min(sum(chance > price for chance in proposal.chances), free)
    draft = _likeliest(*proposal, room) if room > 0 else NOTHING
    return Proposal(draft, [1.0] * len(draft.tokens))


def within(row: Row, draft: Draft, block_size: int, max_block: int, trees: bool) -> Draft:
    """The verifier adds a token of its own to every block, so an end token need not be drafted."""
    tokens, ends, room = draft.tokens, row.rules.ends, row.room(block_size)
    if draft.parents is None:
        if len(tokens) <= room and ends.isdisjoint(tokens):
            return draft
        tokens = tokens[:room]
        for end in ends:
            tokens = tokens[: tokens.index(end)] if end in tokens else tokens
        return Draft(tokens, draft.confidence[: len(tokens)])
    kept: list[int] = []
    depths, deepest = {-1: 0}, row.left
    for node, parent in enumerate(draft.parents):
        chained = (trees and not row.lossy) or parent == (kept[-1] if kept else -1)
        if parent in depths and depths[parent] < deepest and tokens[node] not in ends and chained:
            depths[node] = depths[parent] + 1
            kept.append(node)
    # Tokens that are only read again do not count against a tree's size, but they must fit.
    kept = kept[: max(0, min(block_size, max_block - row.behind))]
    return draft if len(kept) == len(tokens) and trees and not row.lossy else pruned(draft, kept)


def allowed(row: Row, draft: Draft) -> Draft:
    """Without the tokens that the rules forbid, since nothing after one can be kept."""
    rules = row.rules
    if not rules.forced and not rules.edits(len(row.output)):
        return draft
    if draft.parents is None:
        tokens = rules.allowed(row.output, tuple(draft.tokens))
        return Draft(tokens, draft.confidence[: len(tokens)])
    outputs = {-1: row.output}
    for node, (token, parent) in enumerate(zip(draft.tokens, draft.parents, strict=True)):
        if parent in outputs and rules.allowed(outputs[parent], (token,)):
            outputs[node] = (*outputs[parent], token)
    return pruned(draft, list(outputs)[1:])


def _likeliest(draft: Draft, chances: Sequence[float], count: int) -> Draft:
    if count >= len(draft.tokens):
        return draft
    if draft.parents is None:
        return Draft(draft.tokens[:count], draft.confidence[:count])
    return pruned(draft, sorted(sorted(range(len(chances)), key=lambda node: -chances[node])[:count]))


def _better(first: Proposal, second: Proposal) -> Proposal:
    """Where two drafts part, the surer one wins however short it is, since at most one can be right."""
    if not first.draft.parents and not second.draft.parents:
        place = shared_length(tuple(first.draft.tokens), tuple(second.draft.tokens))
        if place < min(len(first.chances), len(second.chances)):
            return max(first, second, key=lambda proposal: proposal.chances[place])
    return max(first, second, key=lambda proposal: sum(proposal.chances))
