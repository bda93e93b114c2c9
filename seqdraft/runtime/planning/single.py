"""Drafts for searches with one output: which nodes are worth their place in the block."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from seqdraft.runtime.drafters.draft import Draft, joined, pruned
from seqdraft.runtime.planning.calibration import Calibration
from seqdraft.runtime.planning.costs import PADDED_SHARE, batch_class
from seqdraft.runtime.planning.policy import Policy, Stage
from seqdraft.runtime.row import Row, shared_length
from seqdraft.runtime.search.base import Search

SURE = 0.8  # with a fixed block, a first token less sure than this sends its row on to the next drafter
QUEUED = 32  # nodes of a draft that is made on the device, where the host cannot weigh them
FAINT = 0.25  # of the price: a chain's nodes below this are not even weighed


class Offer(NamedTuple):
    draft: Draft
    chances: list[float]  # that each of its first so many nodes, and all that lead to it, will be kept


class SinglePolicy(Policy):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._made: list[tuple[Row, int, Draft, Calibration]] = []
        self._before: list[tuple[Row, int]] = []

    def breadth(self, searches: Sequence[Search]) -> int:
        return 1

    def fixed(self, searches: Sequence[Search], block_size: int) -> None:
        rows = [search.row for search in searches]
        drafts = self._ask(self.stages[0], rows, block_size, block_size)
        if len(self.stages) > 1:
            unsure = [index for index, draft in enumerate(drafts) if not draft.tokens or draft.confidence[0] < SURE]
            better = self._ask(self.stages[1], [rows[i] for i in unsure], block_size, block_size) if unsure else ()
            for index, draft in zip(unsure, better, strict=True):
                drafts[index] = draft if draft.tokens else drafts[index]
        for search, row, draft in zip(searches, rows, drafts, strict=True):
            search.drafts = (allowed(row, draft),)

    def offer(
        self, stage: Stage, searches: Sequence[Search], price: float, most: int, earlier: Any = None
    ) -> list[Offer]:
        rows = [search.row for search in searches]
        if earlier is None:
            self._made, self._before = [], [(row, len(row.output)) for row in rows]
        # Each round of a drafter on the device takes time, so it goes only a little further than has been kept.
        record = stage.records.get(batch_class(self.decoder.batch.size))
        depth = 2 * math.ceil(record.tokens / 2 + 0.25) if record and record.steps else 4
        drafts = self._ask(stage, rows, most, depth)
        if self.pending:  # all of it is verified, beside whatever the host has that is worth it
            return [
                self._beside(row, draft, offer, price, most)
                for row, draft, offer in zip_longest(rows, drafts, earlier or ())
            ]
        self._made += [
            (row, len(row.output), draft, stage.calibration) for row, draft in zip(rows, drafts, strict=True)
        ]
        offers = [Offer(draft, stage.calibration.chances(draft, FAINT * price)) for draft in drafts]
        return offers if earlier is None else list(map(_better, offers, earlier))

    def gain(self, offers: Sequence[Offer], price: float) -> float:
        return sum(self._surpluses(offers, price))

    def commit(self, searches: Sequence[Search], offers: Sequence[Offer], price: float) -> bool:
        size = max(len(offer.draft.tokens) for offer in offers) if self.pending else len(self._surpluses(offers, price))
        size = self.decoder.batch.engine.bucket("block", size + 1) - 1  # padding would cost the same
        own, useful = price * (1 - PADDED_SHARE), False
        for search, (draft, chances) in zip(searches, offers, strict=True) if size else ():
            count = min(size, sum([chance > own for chance in chances])) if self.decoder.packed else size
            if count and draft.tokens:
                search.drafts, useful = (allowed(search.row, _likeliest(draft, chances, count)),), True
        return useful

    def _surpluses(self, offers: Sequence[Offer], price: float) -> list[float]:
        """What each further node in a row would bring beyond its price, for as long as that is anything.

        Where tokens are packed, only the rows that want the node pay its own share of the price.
        """
        own = price * (1 - PADDED_SHARE) if self.decoder.packed else 0.0
        surpluses = []
        for column in zip_longest(*[sorted(offer.chances, reverse=True) for offer in offers], fillvalue=0.0):
            if (surplus := sum([chance - own for chance in column if chance > own]) / len(offers) - price + own) <= 0:
                break
            surpluses.append(surplus)
        return surpluses

    def review(self) -> float:
        """Even a draft that was not verified shows its start."""
        for row, done, draft, calibration in self._made:
            calibration.learn(draft, row.output[done:])
        tokens = sum(len(row.output) - done for row, done in self._before) / len(self._before)
        self._made, self._before = [], []
        return tokens

    def _ask(self, stage: Stage, rows: Sequence[Row], block_size: int, depth: int) -> list[Draft]:
        """A draft for each row, within its limits and short of any end token."""
        batch, drafter = self.decoder.batch, stage.drafter
        if self.may_queue and not self.pending and batch.engine.waits and all(map(_can_go_unseen, rows)):
            budget = block_size if rows[0].fixed_block else min(block_size, QUEUED)
            if queued := drafter.queue(rows, budget, depth):
                shape, self.pending = queued
                return [within(row, shape, block_size, batch.max_block, trees=True) for row in rows]
        drafts = drafter.draft(rows, block_size)
        return [
            within(row, draft, block_size, batch.max_block, batch.takes_trees)
            for row, draft in zip(rows, drafts, strict=True)
        ]

    def _beside(self, row: Row, unseen: Draft, offer: Offer | None, price: float, most: int) -> Offer:
        count = sum(chance > price for chance in offer.chances) if offer else 0
        room = min(count, most - (len(row.output) - row.cached) - len(unseen.tokens))
        draft = joined(_likeliest(*offer, room), unseen) if offer and room > 0 else unseen
        return Offer(draft, [1.0] * len(draft.tokens))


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
    depths, deepest = {-1: 0}, row.rules.limit - len(row.output) - 1
    for node, parent in enumerate(draft.parents):
        chained = (trees and not row.lossy) or parent == (kept[-1] if kept else -1)
        if parent in depths and depths[parent] < deepest and tokens[node] not in ends and chained:
            depths[node] = depths[parent] + 1
            kept.append(node)
    # Tokens that are only read again do not count against a tree's size, but they must fit.
    kept = kept[: max(0, min(block_size, max_block - (len(row.output) - row.cached)))]
    return draft if len(kept) == len(tokens) and trees and not row.lossy else pruned(draft, kept)


def allowed(row: Row, draft: Draft) -> Draft:
    """Without the tokens that the rules forbid, since nothing after one can be kept."""
    rules = row.rules
    if not rules.forced and not rules.edits(len(row.output)):
        return draft
    if draft.parents is None:
        if draft.tokens and draft.tokens[0] < 0:
            return draft
        tokens = rules.allowed(row.output, tuple(draft.tokens))
        return Draft(tokens, draft.confidence[: len(tokens)])
    outputs = {-1: row.output}
    for node, (token, parent) in enumerate(zip(draft.tokens, draft.parents, strict=True)):
        if parent in outputs and (token < 0 or rules.allowed(outputs[parent], (token,))):
            outputs[node] = (*outputs[parent], token)
    return pruned(draft, list(outputs)[1:])


def _can_go_unseen(row: Row) -> bool:
    """The host can check afterwards that no rule would have changed a best id, but not a whole list of scores."""
    return not row.lossy and (row.needs in ("ids", "logits") or not row.rules.edits(len(row.output)))


def _likeliest(draft: Draft, chances: Sequence[float], count: int) -> Draft:
    if count >= len(draft.tokens):
        return draft
    if draft.parents is None:
        return Draft(draft.tokens[:count], draft.confidence[:count])
    return pruned(draft, sorted(sorted(range(len(chances)), key=lambda node: -chances[node])[:count]))


def _better(first: Offer, second: Offer) -> Offer:
    """Where two drafts part, the surer one wins however short it is, since at most one can be right."""
    if not first.draft.parents and not second.draft.parents:
        place = shared_length(tuple(first.draft.tokens), tuple(second.draft.tokens))
        if place < min(len(first.chances), len(second.chances)):
            return max(first, second, key=lambda offer: offer.chances[place])
    return max(first, second, key=lambda offer: sum(offer.chances))
