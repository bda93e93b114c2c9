"""Selecting drafted tokens for searches with a single output."""

from collections.abc import Sequence
from itertools import zip_longest

from seqdraft.runtime.draft import Draft, cut_placeholders, has_placeholders, joined, pruned
from seqdraft.runtime.drafters.base import BaseDrafter
from seqdraft.runtime.ids import shared_length
from seqdraft.runtime.model.drafts import DeferredDraft
from seqdraft.runtime.model.latency import PADDED_SHARE
from seqdraft.runtime.row import RowState
from seqdraft.runtime.search.base import Search
from seqdraft.runtime.speculation.calibration import Calibration
from seqdraft.runtime.speculation.selector import DEFERRED_NODES, ScoredDraft, Selector


class TokenSelector(Selector):
    def nodes_per_position(self, searches: Sequence[Search]) -> int:
        return 1

    def ask(self, drafter: BaseDrafter, searches: Sequence[Search], limit: int) -> list[Draft]:
        rows, max_block, trees = [search.row for search in searches], self.batch.max_block, self.batch.takes_trees
        drafts = zip(rows, drafter.draft(rows, limit), strict=True)
        return [within_limits(row, draft, limit, max_block, trees) for row, draft in drafts]

    def defer(
        self, drafter: BaseDrafter, searches: Sequence[Search], limit: int, depth: int
    ) -> tuple[list[Draft], list[DeferredDraft]] | None:
        batch, rows = self.batch, [search.row for search in searches]
        budget = min(limit, batch.bucket("block", DEFERRED_NODES) - 1)
        if not (answer := drafter.defer(rows, *((limit, limit) if rows[0].fixed_block else (budget, depth)))):
            return None
        (tree, work), drafts = answer, []
        for row in rows:
            count = row.room(limit) if tree.parents is None else min(limit, batch.max_block - row.behind)
            drafts.append(cut_placeholders(tree, count, min(row.left, count)))
        return drafts, work

    def select_all(self, searches: Sequence[Search], drafts: Sequence[Draft], limit: int) -> list[Sequence[Draft]]:
        selected: list[Sequence[Draft]] = []
        for search, draft in zip(searches, drafts, strict=True):
            if search.row.processors.may_ban:
                draft = without_banned(search.row, draft)
            selected.append((draft,) if draft.tokens else ())
        return selected

    def score(self, drafts: Sequence[Draft], calibration: Calibration, threshold: float) -> list[ScoredDraft]:
        # A chain is cut where its tokens can no longer count towards `_surpluses`, or hardly can.
        floor = self._row_threshold(threshold) or threshold / len(drafts)
        return [ScoredDraft(draft, calibration.probabilities(draft, floor)) for draft in drafts]

    def better(self, first: ScoredDraft, second: ScoredDraft) -> ScoredDraft:
        """At most one of two chains is right at their first difference, so the chain that is likelier there wins."""
        if not first.draft.parents and not second.draft.parents:
            place = shared_length(tuple(first.draft.tokens), tuple(second.draft.tokens))
            if place < min(len(first.probabilities), len(second.probabilities)):
                return max(first, second, key=lambda scored: scored.probabilities[place])
        return max(first, second, key=lambda scored: sum(scored.probabilities))

    def surplus(self, scored: list[ScoredDraft], threshold: float) -> float:
        return sum(self._surpluses(scored, threshold))

    def select(self, searches: Sequence[Search], scored: list[ScoredDraft], threshold: float) -> list[Sequence[Draft]]:
        # The block is filled up to the engine's bucket, since padding would cost as much as drafted tokens do.
        size = self.batch.bucket("block", len(self._surpluses(scored, threshold)) + 1) - 1
        selected: list[Sequence[Draft]] = [()] * len(searches)
        row_threshold = self._row_threshold(threshold)
        for index, (draft, probabilities) in enumerate(scored) if size else ():
            count = (
                min(size, sum([probability > row_threshold for probability in probabilities]))
                if row_threshold
                else size
            )
            if count and draft.tokens:
                selected[index] = (without_banned(searches[index].row, _likeliest(draft, probabilities, count)),)
        return selected

    def select_with_deferred(
        self,
        searches: Sequence[Search],
        scored: list[ScoredDraft],
        deferred: Sequence[Draft],
        threshold: float,
        limit: int,
    ) -> list[Sequence[Draft]]:
        selected: list[Sequence[Draft]] = []
        for search, (known, probabilities), draft in zip(searches, scored, deferred, strict=True):
            free = limit - search.row.behind - len(draft.tokens)
            if (count := min(sum(probability > threshold for probability in probabilities), free)) > 0:
                draft = joined(without_banned(search.row, _likeliest(known, probabilities, count)), draft)
            selected.append((draft,) if draft.tokens else ())
        return selected

    def snapshot(self, searches: Sequence[Search], drafts: Sequence[Draft]) -> Sequence[Draft]:
        return drafts

    def learn(
        self, searches: Sequence[Search], lengths: Sequence[int], snapshots: Sequence[Draft], calibration: Calibration
    ) -> None:
        for search, length, draft in zip(searches, lengths, snapshots, strict=True):
            calibration.learn(draft, search.row.output[length:])

    def tokens_added(self, searches: Sequence[Search], lengths: Sequence[int]) -> float:
        return (sum([len(search.row.output) for search in searches]) - sum(lengths)) / len(searches)

    def _row_threshold(self, threshold: float) -> float:
        """The part of `threshold` that is charged only to the rows that have a drafted token at a position.

        This is 0 for padded batches, where every row is charged for the longest block.
        """
        return threshold * (1 - PADDED_SHARE) if self.runner.packed else 0.0

    def _surpluses(self, scored: list[ScoredDraft], threshold: float) -> list[float]:
        """The expected surplus of each further node in the rows' blocks, for as long as the surplus is positive."""
        row_threshold, surpluses = self._row_threshold(threshold), []
        for column in zip_longest(*[sorted(each.probabilities, reverse=True) for each in scored], fillvalue=0.0):
            surplus = sum([probability - row_threshold for probability in column if probability > row_threshold]) / len(
                scored
            )
            if surplus <= threshold - row_threshold:
                break
            surpluses.append(surplus - (threshold - row_threshold))
        return surpluses


def within_limits(row: RowState, draft: Draft, block_size: int, max_block: int, trees: bool) -> Draft:
    """Cut a draft to the block and to the output's limit, and to a chain unless `trees` are allowed.

    End tokens are cut as well, since the verifier adds a token of its own to every block.
    """
    tokens, ends = draft.tokens, row.processors.ends
    if draft.parents is None:
        if len(tokens) <= (room := row.room(block_size)) and ends.isdisjoint(tokens):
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
    # Output tokens that must be read again do not count against a tree's size, but they must fit in the block too.
    kept = kept[: max(0, min(block_size, max_block - row.behind))]
    return draft if len(kept) == len(tokens) and trees and not row.lossy else pruned(draft, kept)


def without_banned(row: RowState, draft: Draft) -> Draft:
    """Drop each token that the logits processors ban, and every token that follows a banned one."""
    processors = row.processors
    if (not processors.forced and len(row.output) >= processors.edits_until) or has_placeholders(draft):
        return draft
    if draft.parents is None:
        tokens = processors.allowed(row.output, tuple(draft.tokens))
        return Draft(tokens, draft.confidence[: len(tokens)])
    outputs = {-1: row.output}
    for node, (token, parent) in enumerate(zip(draft.tokens, draft.parents, strict=True)):
        if parent in outputs and processors.allowed(outputs[parent], (token,)):
            outputs[node] = (*outputs[parent], token)
    return pruned(draft, list(outputs)[1:])


def _likeliest(draft: Draft, probabilities: Sequence[float], count: int) -> Draft:
    if count >= len(draft.tokens):
        return draft
    if draft.parents is None:
        return Draft(draft.tokens[:count], draft.confidence[:count])
    return pruned(draft, sorted(sorted(range(len(probabilities)), key=lambda node: -probabilities[node])[:count]))
