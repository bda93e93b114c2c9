"""Deciding, at each step, which drafter to ask and how much of its draft is worth verifying.

A longer block costs time and may bring tokens. The loop's recent rate, in tokens per unit of time,
is the price of time: a drafted position is verified when its chance of being kept is worth more than
the time that it adds. The same sum decides whether a drafter that takes time itself is asked at all.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

from seqdraft.runtime.drafters.base import Draft, Drafter, checked_drafts
from seqdraft.runtime.model.decoder import Decoder
from seqdraft.runtime.model.encoder import Encoder
from seqdraft.runtime.planning.calibration import Calibration
from seqdraft.runtime.planning.costs import batch_class
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.rules import Ids, shared_length

TRIAL = 16  # units of time that a costly drafter gets before it is judged
PROMISE = 1.1  # it gets none unless, if always right, it would speed the loop up by this much
WASTE = 0.007  # the share of the time that may go on asking for drafts that are not worth verifying
LONGEST_REST = 32  # steps without asking
PATIENCE = 150  # a drafter that lost is tried again after this many times the time that a try loses


class Offer(NamedTuple):
    draft: Draft
    calibration: Calibration
    chances: list[float]  # that each token, and all before it, will be kept


@dataclass
class Record:
    """Tokens and time for each row in a step, averaged with more weight on recent steps."""

    tokens: float = 1.0
    cost: float = 1.0
    steps: int = 0
    asked: float = 0.0  # the clock's reading at the latest of them

    def add(self, tokens: float, cost: float, memory: int) -> None:
        self.steps += 1
        weight = 1 / min(self.steps, memory)
        self.tokens += weight * (tokens - self.tokens)
        self.cost += weight * (cost - self.cost)

    def due(self, rate: float) -> float:
        """When to try again. A drafter that lost narrowly may only have been unlucky, and costs little to try."""
        return self.asked + PATIENCE * max(self.cost - self.tokens / rate, 0.1 * self.cost)


@dataclass
class Stage:
    drafter: Drafter
    calibration: Calibration = field(default_factory=Calibration)
    records: dict[int, Record] = field(default_factory=dict)  # by batch class
    loaded: bool = False


class Planner:
    def __init__(
        self, decoder: Decoder, first: Drafter, others: Sequence[Drafter] = (), *, foreign: bool = False
    ) -> None:
        """`first` is asked whenever the planner drafts, and at most one of `others` when that promises to pay.

        `foreign` marks a user's drafter, whose answers are checked.
        """
        self.foreign = foreign
        self._own = [] if foreign else [first, *others]
        self.encoders: list[Encoder] = [found for drafter in self._own for found in getattr(drafter, "encoders", ())]
        self.stages = [Stage(drafter) for drafter in (first, *others)]
        self._decoder = decoder
        self._overall: dict[int, Record] = {}
        self._clock = 0.0  # units of time spent
        self._offers: list[tuple[Row, int, Offer]] = []
        self._asked: tuple[Stage, int, int, float] | None = None
        self._in_vain = 0  # asks in a row that brought nothing worth verifying
        self._rest = 0  # steps until the next ask

    def load(self) -> None:
        for drafter in self._own:
            getattr(drafter, "load", lambda: None)()

    def draft(self, rows: Sequence[Row], block_size: int | None) -> list[Ids]:
        """A draft for each row: within its limits, free of banned tokens and short of any end token."""
        if block_size is None and self._rest and any(row.cached for row in rows):  # a fresh start may draft well
            self._rest, self._clock = self._rest - 1, self._clock + 1
            return [()] * len(rows)
        drafts = self._fixed(rows, block_size) if block_size is not None else self._adaptive(rows)
        return [row.rules.allowed(row.output, tokens) for row, tokens in zip(rows, drafts, strict=True)]

    def learn(self) -> None:
        """Compare the drafts with what the step added. Even a draft that was not verified shows its start."""
        if self._asked is None:
            return
        (stage, batch, count, seconds), costs = self._asked, self._decoder.costs
        for row, done, offer in self._offers:
            offer.calibration.learn(offer.draft, row.output[done:])
        tokens = sum(len(row.output) - done for row, done, _ in self._offers[:count]) / count
        self._asked, self._offers = None, []
        if not stage.loaded:  # its first answer includes loading its graphs
            stage.loaded = True
            return
        cost = costs.latest + seconds / max(costs.unit, 1e-9)
        record = stage.records.setdefault(batch, Record())
        if record.steps >= 2:
            cost = min(cost, 4 * record.cost + 4)  # a stall is not the drafter's fault
        self._clock += cost
        self._overall[batch].add(tokens, cost, 48)
        record.add(tokens, cost, 96)  # one hard input can take twenty steps
        record.asked = self._clock

    def _fixed(self, rows: Sequence[Row], block_size: int) -> list[Ids]:
        """Nothing measured is used here, so that every run verifies the same blocks."""
        drafts = self._ask(self.stages[0], rows, block_size)
        unsure = [index for index, draft in enumerate(drafts) if not draft.tokens or draft.confidence[0] < 0.8]
        if len(self.stages) > 1 and unsure:
            better = self._ask(self.stages[1], [rows[index] for index in unsure], block_size)
            for index, draft in zip(unsure, better, strict=True):
                drafts[index] = draft if draft.tokens else drafts[index]
        return [tuple(draft.tokens) for draft in drafts]

    def _adaptive(self, rows: Sequence[Row]) -> list[Ids]:
        started, batch = time.perf_counter(), self._decoder.batch
        kind, slope = batch_class(batch.size), self._decoder.costs.slope(batch.size)
        overall = self._overall.setdefault(kind, Record(steps=2))
        rate = max(1.0, overall.tokens / overall.cost)
        stage, offers = self.stages[0], self._offer(self.stages[0], rows, rate * slope)
        size, gain = _best_size(offers, rate * slope)
        if other := self._worth_asking(kind, slope, rate, 1 + gain - rate):
            stage, theirs = other, self._offer(other, rows, rate * slope)
            offers = [_better(*pair) for pair in zip(theirs, offers, strict=True)]
            size, _ = _best_size(offers, rate * slope)
        size = batch.engine.bucket("block", size + 1) - 1  # padding would cost the same
        seconds = time.perf_counter() - started
        self._asked = (stage, kind, len(rows), seconds)
        self._rest = 0
        if stage is self.stages[0] and not self.foreign:
            self._in_vain = 0 if size else self._in_vain + 1
            share = seconds / max(self._decoder.costs.unit, 1e-9)
            self._rest = min(self._in_vain // 2, int(share / WASTE), LONGEST_REST)
        return [tuple(offer.draft.tokens[:size]) for offer in offers]

    def _worth_asking(self, kind: int, slope: float, rate: float, profit: float) -> Stage | None:
        """The costly drafter whose steps have brought more than `profit` tokens over their price."""
        best = None
        for stage in self.stages[1:]:
            record = stage.records.setdefault(kind, Record())
            # A good draft in hand is no fair occasion for a trial.
            due = record.steps < 2 or record.steps * record.cost < TRIAL or self._clock >= record.due(rate)
            if profit <= 0.5 and due and _promising(stage.drafter, slope, rate):
                return stage
            if record.steps and record.tokens - rate * record.cost > profit:
                best, profit = stage, record.tokens - rate * record.cost
        return best

    def _offer(self, stage: Stage, rows: Sequence[Row], price: float) -> list[Offer]:
        drafts = self._ask(stage, rows, self._decoder.batch.max_block)
        offers = [Offer(draft, stage.calibration, stage.calibration.chances(draft, price / 4)) for draft in drafts]
        self._offers += [(row, len(row.output), offer) for row, offer in zip(rows, offers, strict=True)]
        return offers

    def _ask(self, stage: Stage, rows: Sequence[Row], block_size: int) -> list[Draft]:
        answer = stage.drafter.draft(rows, block_size)
        vocabulary = self._decoder.batch.bundle.manifest.architecture.decoder.vocab_size
        drafts = []
        for row, draft in zip(rows, checked_drafts(answer, len(rows), vocabulary, self.foreign), strict=True):
            tokens = draft.tokens[: row.room(block_size)]
            # The verifier adds a token of its own to every block, so an end token need not be drafted.
            for end in row.rules.ends:
                tokens = tokens[: tokens.index(end)] if end in tokens else tokens
            drafts.append(Draft(tokens, draft.confidence))
        return drafts


def _better(first: Offer, second: Offer) -> Offer:
    """Where two drafts part, the surer one wins however short it is, since at most one can be right."""
    place = shared_length(tuple(first.draft.tokens), tuple(second.draft.tokens))
    if place < min(len(first.chances), len(second.chances)):
        return max(first, second, key=lambda offer: offer.chances[place])
    return max(first, second, key=lambda offer: sum(offer.chances))


def _promising(drafter: Drafter, slope: float, rate: float) -> bool:
    """Whether drafting a token and verifying it could take less time than the loop now spends on one."""
    # A trained drafter is a small fraction of the verifier, but its operators are less efficient.
    drafting = drafter.token_cost(slope) if hasattr(drafter, "token_cost") else 0.4 * slope
    return PROMISE * rate * (slope + drafting) < 1


def _best_size(offers: Sequence[Offer], price: float) -> tuple[int, float]:
    """How many positions are worth their price, and the tokens per row that they bring beyond it."""
    size, gain = 0, 0.0
    for column in zip_longest(*(offer.chances for offer in offers), fillvalue=0.0):
        if (surplus := sum(column) / len(offers) - price) <= 0:
            break
        size, gain = size + 1, gain + surplus
    return size, gain
