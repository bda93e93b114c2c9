"""Drafts for searches with one output: which nodes are worth their place in the block."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from seqdraft.runtime.costs import PADDED_SHARE
from seqdraft.runtime.draft import NOTHING, Draft, cut, pruned
from seqdraft.runtime.ids import shared_length
from seqdraft.runtime.planning.calibration import Calibration
from seqdraft.runtime.planning.policy import QUEUED_NODES, Contender, Policy
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.base import Search

SURE = 0.8  # with a fixed block, a first token less sure than this sends its row on to the next drafter
NEGLIGIBLE = 0.25  # of the price: a chain's nodes below this are not even weighed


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
        drafts = dict(zip(searches, self._ask(self.contenders[0], searches, block_size, block_size), strict=True))
        unsure = [search for search, draft in drafts.items() if not draft.tokens or draft.confidence[0] < SURE]
        if len(self.contenders) > 1 and unsure and not self.queued:
            for search, draft in zip(
                unsure, self._ask(self.contenders[1], unsure, block_size, block_size), strict=True
            ):
                drafts[search] = draft if draft.tokens or search.device_drafts else drafts[search]
        for search, draft in drafts.items():
            search.drafts = (allowed(search.row, draft),) if draft.tokens else ()

    def offer(
        self, contender: Contender, searches: Sequence[Search], price: float, most: int, earlier: Any = None
    ) -> list[Offer]:
        rows = [search.row for search in searches]
        if earlier is None:
            self._made, self._before = [], [(row, len(row.output)) for row in rows]
        drafts = self._ask(contender, searches, most, None)
        if self.queued:  # all of that is verified, beside whatever the host has that is worth it
            offers = earlier or [Offer(NOTHING, [])] * len(searches)
            return [_beside(search, offer, price, most) for search, offer in zip(searches, offers, strict=True)]
        self._made += [
            (row, len(row.output), draft, contender.calibration) for row, draft in zip(rows, drafts, strict=True)
        ]
        offers = [Offer(draft, contender.calibration.chances(draft, NEGLIGIBLE * price)) for draft in drafts]
        return offers if earlier is None else list(map(_better, offers, earlier))

    def gain(self, offers: Sequence[Offer], price: float) -> float:
        return sum(self._surpluses(offers, price))

    def commit(self, searches: Sequence[Search], offers: Sequence[Offer], price: float) -> bool:
        size = max(len(offer.draft.tokens) for offer in offers) if self.queued else len(self._surpluses(offers, price))
        size = self.decoder.batch.engine.bucket("block", size + 1) - 1  # padding would cost the same
        own, useful = price * (1 - PADDED_SHARE), bool(self.queued)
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

    def _ask(self, contender: Contender, searches: Sequence[Search], block_size: int, depth: int | None) -> list[Draft]:
        """A draft for each row, within its limits and short of any end token. Empty if it goes to the device."""
        batch, drafter, rows = self.decoder.batch, contender.drafter, [search.row for search in searches]
        if self.can_queue(searches):
            budget = block_size if depth else min(block_size, batch.engine.bucket("block", QUEUED_NODES) - 1)
            if queued := drafter.queue(rows, budget, depth or self.queued_depth(contender)):
                shape, self.queued = queued
                for search, row in zip(searches, rows, strict=True):
                    unread, deepest = len(row.output) - row.slot.filled, row.rules.limit - len(row.output) - 1
                    count = row.room(block_size) if shape.is_chain else min(block_size, batch.max_block - unread)
                    fitted = cut(shape, count, min(deepest, count))
                    search.device_drafts = (fitted,) if fitted.places else ()
                return [NOTHING] * len(rows)
        drafts = drafter.draft(rows, block_size)
        return [
            within(row, draft, block_size, batch.max_block, batch.takes_trees)
            for row, draft in zip(rows, drafts, strict=True)
        ]


def _beside(search: Search, offer: Offer, price: float, most: int) -> Offer:
    """What is worth verifying of the host's draft, and fits beside the device's."""
    row, taken = search.row, sum(len(draft.places) for draft in search.device_drafts)
    room = min(sum(chance > price for chance in offer.chances), most - (len(row.output) - row.slot.filled) - taken)
    draft = _likeliest(*offer, room) if room > 0 else NOTHING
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
    kept = kept[: max(0, min(block_size, max_block - (len(row.output) - row.slot.filled)))]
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


def _better(first: Offer, second: Offer) -> Offer:
    """Where two drafts part, the surer one wins however short it is, since at most one can be right."""
    if not first.draft.parents and not second.draft.parents:
        place = shared_length(tuple(first.draft.tokens), tuple(second.draft.tokens))
        if place < min(len(first.chances), len(second.chances)):
            return max(first, second, key=lambda offer: offer.chances[place])
    return max(first, second, key=lambda offer: sum(offer.chances))
