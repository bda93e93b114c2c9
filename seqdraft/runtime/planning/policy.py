"""Which drafter to ask at a step, from how each has lately paid.

Time is counted in the decoder's plain steps. The loop's recent rate, in tokens for each unit, is the price of
time: a drafted node is verified when its chance of being kept is worth more than the time that it adds. The
same sum decides whether a drafter that takes time itself is asked at all. Even the cheapest takes some, so once
drafting has lost more time than it has saved, it is tried only seldom, or where that drafter expects a match.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from seqdraft.runtime.costs import Costs, batch_class
from seqdraft.runtime.drafters.base import BaseDrafter
from seqdraft.runtime.model.decoder import Decoder, QueuedDraft
from seqdraft.runtime.planning.calibration import Calibration
from seqdraft.runtime.search.base import Search

QUEUED_NODES = 32  # in a block whose drafts are made on the device, where the host cannot weigh them
TRIAL = 16  # units of time that a costly drafter gets before it is judged
PROMISE = 1.1  # it gets none unless, if always right, it would speed the loop up by this much
GOOD_DRAFT = 0.5  # tokens of profit. With such a draft in hand, a step is no fair occasion for a trial
PATIENCE = 150  # a drafter that lost is tried again after this many times the time that a try loses
LEAST_LOSS = 0.1  # of a try's time: one that seems to lose less may have been lucky
WASTE = 0.001  # the share of the time that asking for drafts may lose
MOST_CREDIT, MOST_DEBT = 8.0, 2.0  # units of time that drafting has won or lost, as far as they are remembered
MOST_SKIPPED = 32  # steps without asking, where a drafter could become useful with no sign of it
LOOK_EVERY = 3  # such steps, a drafter that can tell is asked whether it expects a match
HOST_FACTOR = 3  # a draft takes the host this many times as long as asking for it, with its new shape and the learning
LOOP_MEMORY = 48  # steps that the loop's rate is averaged over
DRAFTER_MEMORY = 96  # the same for a drafter's record. One hard input can take twenty steps
OUTLIER = 4  # a step that takes this many times the usual, and as many units more, is not the drafter's fault


@dataclass
class Payoff:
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
        return self.asked + PATIENCE * max(self.cost - self.tokens / rate, LEAST_LOSS * self.cost)


@dataclass
class Contender:
    drafter: BaseDrafter
    calibration: Calibration = field(default_factory=Calibration)
    records: dict[int, Payoff] = field(default_factory=dict)  # by batch class
    loaded: bool = False


class Asked(NamedTuple):
    """The latest step's request for drafts."""

    contender: Contender
    kind: int  # the batch class
    seconds: float
    token_worth: float  # the time that a token takes without drafts. 0 if no draft was worth verifying


class Policy(ABC):
    """The first drafter is asked whenever there is drafting, and at most one other when that promises to pay.

    A subclass says what is asked, for one kind of search.
    """

    def __init__(self, decoder: Decoder, costs: Costs, drafters: Sequence[BaseDrafter], *, custom: bool) -> None:
        """`custom` marks a user's own drafter, which is asked at every step."""
        self.contenders = [Contender(drafter) for drafter in drafters]
        self.decoder, self.costs, self.custom = decoder, costs, custom
        self.queued: list[QueuedDraft] = []  # what a drafter has left for the decoder's launch
        self._first, self._may_queue = drafters[0], False
        self._overall: dict[int, Payoff] = {}
        self._clock = 0.0  # units of time spent
        self._asked: Asked | None = None
        self._credit = 1.0  # units of time that drafting has lately saved. Below 0, steps go without asking
        self._skipped = 0  # such steps in a row

    @abstractmethod
    def fixed(self, searches: Sequence[Any], block_size: int) -> None:
        """Give each search its drafts. Nothing measured is used, so that every run verifies the same blocks."""

    @abstractmethod
    def breadth(self, searches: Sequence[Any]) -> int:
        """The nodes that one more token takes in each row."""

    @abstractmethod
    def offer(self, contender: Contender, searches: Sequence[Any], price: float, most: int, earlier: Any = None) -> Any:
        """Ask a drafter, and take the better of its drafts and the `earlier` ones."""

    @abstractmethod
    def gain(self, offers: Any, price: float) -> float:
        """The tokens for each row that the drafts would bring beyond their price."""

    @abstractmethod
    def commit(self, searches: Sequence[Any], offers: Any, price: float) -> bool:
        """Give each search what is worth verifying. Return whether anything was."""

    @abstractmethod
    def review(self) -> float:
        """Learn from what the step added, and return how many tokens that was for each row."""

    def propose(
        self, searches: Sequence[Search], block_size: int | None, most: int | None, *, may_queue: bool
    ) -> list[QueuedDraft]:
        """Give the searches their drafts. Return any drafter's parts of the decoder's launch."""
        self.queued, self._may_queue = [], may_queue
        self._credit += WASTE
        if block_size is not None:
            self.fixed(searches, block_size)
        elif self._credit >= 0 or (self._skipped % LOOK_EVERY == 0 and self._first.expects_a_match(searches)):
            self._skipped = 0
            self.adaptive(searches, most or self.decoder.batch.max_block)
        else:
            self._skipped, self._clock = self._skipped + 1, self._clock + 1
        return self.queued

    def adaptive(self, searches: Sequence[Any], most: int) -> None:
        started, size, breadth = self.decoder.clock(), self.decoder.batch.size, self.breadth(searches)
        kind, slope = batch_class(size), self.costs.slope(size)
        plain = 1 + slope * (breadth - 1)  # a step without a draft
        overall = self._overall.setdefault(kind, Payoff(cost=plain, steps=2))
        undrafted = self._undrafted_rate(searches)
        rate = max(undrafted / plain, overall.tokens / overall.cost)
        contender, price = self.contenders[0], rate * slope * breadth
        offers = self.offer(contender, searches, price, most)
        if other := self._worth_asking(kind, slope, breadth, rate, 1 + self.gain(offers, price) - rate * plain):
            contender, offers = other, self.offer(other, searches, price, most, offers)
        beats_plain = undrafted == 1 or self.queued or 1 + self.gain(offers, price) > undrafted
        useful = bool(beats_plain) and self.commit(searches, offers, price)
        self._asked = Asked(contender, kind, self.decoder.clock() - started, useful * plain / undrafted)

    def learn(self) -> None:
        if self._asked is None:
            return
        (contender, kind, seconds, token_worth), tokens, self._asked = self._asked, self.review(), None
        if not contender.loaded:  # its first answer includes loading its graphs
            contender.loaded = True
            return
        cost, record = self.costs.latest + self.costs.units(seconds), contender.records.setdefault(kind, Payoff())
        if record.steps >= 2:
            cost = min(cost, OUTLIER * (record.cost + 1))
        self._clock += cost
        self._overall[kind].add(tokens, cost, LOOP_MEMORY)
        record.add(tokens, cost, DRAFTER_MEMORY)
        record.asked = self._clock
        if not self.custom:
            asking = HOST_FACTOR * self.costs.units(seconds)
            saved = tokens * token_worth - self.costs.latest - asking if token_worth else -asking
            self._settle(contender, saved, verified=token_worth > 0)

    def can_queue(self, searches: Sequence[Search]) -> bool:
        """Whether drafts for these may be made in the decoder's own launch, which pays where the host must wait."""
        free = self._may_queue and not self.queued and self.decoder.batch.engine.waits
        return free and all(search.takes_device_drafts() for search in searches)

    def queued_depth(self, contender: Contender) -> int:
        """Each round of a drafter on the device takes time, so it goes only a little further than has been kept."""
        record = contender.records.get(batch_class(self.decoder.batch.size))
        return 2 * math.ceil(record.tokens / 2 + 0.25) if record and record.steps else 4

    def _settle(self, contender: Contender, saved: float, *, verified: bool) -> None:
        """Add a step's saving to the credit. Only the first drafter runs up a debt: the others have records."""
        first = self._first
        if contender.drafter is not first or (verified and not first.foresees):  # a costly one was asked for by name
            self._credit, saved = max(self._credit, 0.0), max(saved, 0.0)
        floor = MOST_DEBT if first.foresees and len(self.contenders) == 1 else MOST_SKIPPED * WASTE
        self._credit = max(-floor, min(self._credit + saved, MOST_CREDIT))

    def _undrafted_rate(self, searches: Sequence[Search]) -> float:
        """Above 1 where steps without a draft can share a launch."""
        multistep = self.decoder.multistep
        if len(multistep.counts) == 1 or self.custom or not min(usable := [each.greedy_steps() for each in searches]):
            return 1.0
        return multistep.best(self.decoder.batch.size, max(usable))[1]

    def _worth_asking(self, kind: int, slope: float, breadth: int, rate: float, profit: float) -> Contender | None:
        """The costly drafter whose steps have brought more than `profit` tokens over their price."""
        best = None
        for contender in self.contenders[1:]:
            record = contender.records.setdefault(kind, Payoff())
            due = record.steps < 2 or record.steps * record.cost < TRIAL or self._clock >= record.due(rate)
            promising = PROMISE * rate * (slope * breadth + contender.drafter.token_cost(slope, breadth)) < 1
            if profit <= GOOD_DRAFT and due and promising:
                return contender
            if record.steps and record.tokens - rate * record.cost > profit:
                best, profit = contender, record.tokens - rate * record.cost
        return best
