"""Adaptive speculation: which drafter to run at each step, and how many of its tokens to verify.

A unit of time is one decoder step without a draft. The `price` of verifying a token is the tokens that the loop, at
its recent throughput, would make in that time. A drafted token is verified if its chance of acceptance is higher.
The same comparison decides whether a costly drafter runs at all. Once drafting has lost more time than it has saved,
it is paused, but for a rare probe or where the drafter expects a match.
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
from seqdraft.runtime.search.base import Search, greedy_launch

SURE = 0.8  # with a fixed block, a first token less sure than this sends its row on to the next drafter
QUEUED_NODES = 32  # in a block whose drafts are made on the device, where the host cannot weigh them
TRIAL = 16  # units of time that a costly drafter gets before it is judged
LEAST_SPEEDUP = 1.1  # it gets no trial unless perfect drafts would speed the loop up by this much
GOOD_DRAFT = 0.5  # expected tokens beyond their price. No trial is held against a draft that is better
BACKOFF = 150  # a drafter that did not pay is retried after this many times the time that one try wastes
CONVINCING = 12  # drafts. With fewer, a drafter that won back half of its time may have been unlucky, and waits less
LEAST_LOSS = 0.1  # a try is taken to waste at least this share of its time
WASTE = 0.001  # the share of the time that may go on probing while drafting is paused
MOST_CREDIT, MOST_DEBT = 8.0, 2.0  # units of time that drafting has won or lost, as far as they are remembered
LOOK_EVERY = 3  # steps of a pause between calls of `expects_a_match`, for a drafter that `foresees`
MOST_SKIPPED = 32  # the longest pause in steps, for any other drafter
HOST_FACTOR = 3  # the host's whole time for a draft, with layout and statistics, over the time to ask for it
LOOP_MEMORY = 48  # steps that the loop's rate is averaged over
DRAFTER_MEMORY = 96  # the same for a drafter's record. One hard input can take twenty steps
OUTLIER = 4  # a step's time is clipped to about this many times the usual, since a stall is not the drafter's fault


@dataclass
class Throughput:
    """Tokens and time for each row in a step, averaged with more weight on recent steps."""

    tokens: float = 1.0
    cost: float = 1.0
    steps: int = 0
    asked: float = 0.0  # the policy's clock at the latest step

    def add(self, tokens: float, cost: float, memory: int) -> None:
        self.steps += 1
        weight = 1 / min(self.steps, memory)
        self.tokens += weight * (tokens - self.tokens)
        self.cost += weight * (cost - self.cost)

    def due(self, rate: float, rows: int) -> float:
        """When to try again. A drafter that lost narrowly may only have been unlucky, and costs little to try."""
        loss = max(self.cost - self.tokens / rate, LEAST_LOSS * self.cost)
        certainty = min(1, self.steps * rows / CONVINCING) if loss < self.cost / 2 else 1
        return self.asked + BACKOFF * certainty**3 * loss


@dataclass
class Candidate:
    drafter: BaseDrafter
    calibration: Calibration = field(default_factory=Calibration)
    records: dict[int, Throughput] = field(default_factory=dict)  # by batch class
    loaded: bool = False


class Proposal(NamedTuple):
    """A search's draft, and the chance that each of its first so many nodes, or levels of beams, will be reached."""

    draft: Any
    chances: list[float]


class Policy(ABC):
    """The first and cheapest drafter runs at every step with drafting, and at most one other where that should pay.

    The subclasses are for single outputs and for beams.
    """

    def __init__(self, decoder: Decoder, costs: Costs, drafters: Sequence[BaseDrafter], *, custom: bool) -> None:
        """`custom` marks a user's own drafter, which is asked at every step."""
        self.candidates = [Candidate(drafter) for drafter in drafters]
        self.decoder, self.costs, self.custom = decoder, costs, custom
        self.queued: list[QueuedDraft] = []  # what a drafter has left for the decoder's launch
        self.starts: list[tuple[Any, int]] = []  # the step's searches, and how long their outputs were before it
        self.made: list[tuple[Calibration, Sequence[Any]]] = []  # each drafter's drafts for them
        self._first, self._may_queue = drafters[0], False
        self._overall: dict[int, Throughput] = {}
        self._clock = 0.0  # units of time spent
        # The drafter, the batch class, the seconds that asking took, and a token's worth in time if any was drafted.
        self._asked: tuple[Candidate, int, float, float] | None = None
        self._credit = 1.0  # units of time that drafting has lately saved. Below 0, steps go without asking
        self._in_vain = 0  # asks in a row that brought nothing worth verifying
        self._foresees = len(drafters) == 1 and drafters[0].foresees  # it tells when a long pause should end

    @abstractmethod
    def breadth(self, searches: Sequence[Any]) -> int:
        """The nodes that one more token takes in each row."""

    @abstractmethod
    def ask(self, candidate: Candidate, searches: Sequence[Any], most: int) -> list[Any]:
        """A draft for each search. It is empty if the drafter has `queued` its work instead."""

    @abstractmethod
    def give(self, search: Any, draft: Any, most: int) -> None:
        """Put a draft in the search's next block, less the tokens that the rules forbid."""

    @abstractmethod
    def weigh(self, price: float, most: int, earlier: list[Proposal] | None) -> list[Proposal]:
        """The better of the drafts that were last `made` and the `earlier` ones."""

    @abstractmethod
    def gain(self, proposals: list[Proposal], price: float) -> float:
        """The tokens for each row that the drafts would bring beyond their price."""

    @abstractmethod
    def commit(self, searches: Sequence[Any], proposals: list[Proposal], price: float) -> bool:
        """Give each search what is worth verifying. Return whether anything was."""

    @abstractmethod
    def review(self) -> float:
        """Learn from what the step added, and return how many tokens that was for each row."""

    def propose(
        self, searches: Sequence[Search], block_size: int | None, most: int | None, *, may_queue: bool
    ) -> list[QueuedDraft]:
        """Give the searches their drafts. Return any drafter's parts of the decoder's launch."""
        self.queued, self._may_queue, self._credit = [], may_queue, self._credit + WASTE
        if block_size is not None:
            self._fixed(searches, block_size)
        elif self._credit >= 0 or self._may_pay_again(searches):
            self.adaptive(searches, most or self.decoder.batch.max_block)
        else:
            self._clock += 1
        return self.queued

    def adaptive(self, searches: Sequence[Any], most: int) -> None:
        started, size, breadth = self.decoder.clock(), self.decoder.batch.size, self.breadth(searches)
        kind, slope = batch_class(size), self.costs.slope(size)
        plain = 1 + slope * (breadth - 1)  # a step without a draft
        overall = self._overall.setdefault(kind, Throughput(cost=plain, steps=2))
        undrafted = 1.0 if self.custom else greedy_launch(self.decoder, searches)[1]  # such steps may share a launch
        rate = max(undrafted / plain, overall.tokens / overall.cost)
        candidate, price = self.candidates[0], rate * slope * breadth
        self.starts = [(search, len(search.leading())) for search in searches]
        self.made = [(candidate.calibration, self.ask(candidate, searches, most))]
        proposals = self.weigh(price, most, None)
        if other := self._worth_asking(kind, slope, breadth, rate, 1 + self.gain(proposals, price) - rate * plain):
            self.made.append((other.calibration, self.ask(other, searches, most)))
            candidate, proposals = other, self.weigh(price, most, proposals)
        beats_plain = undrafted == 1 or self.queued or 1 + self.gain(proposals, price) > undrafted
        useful = bool(beats_plain) and self.commit(searches, proposals, price)
        self._asked = candidate, kind, self.decoder.clock() - started, useful * plain / undrafted

    def learn(self) -> None:
        if self._asked is None:
            return
        (candidate, kind, seconds, worth), tokens = self._asked, self.review()
        self._asked, self.starts, self.made = None, [], []
        if not candidate.loaded:  # its first answer includes loading its graphs
            candidate.loaded = True
            return
        asking, record = self.costs.units(seconds), candidate.records.setdefault(kind, Throughput())
        cost = self.costs.latest + asking
        if record.steps >= 2:
            cost = min(cost, OUTLIER * (record.cost + 1))
        self._clock += cost
        self._overall[kind].add(tokens, cost, LOOP_MEMORY)
        record.add(tokens, cost, DRAFTER_MEMORY)
        record.asked = self._clock
        saved = (tokens * worth - self.costs.latest if worth else 0.0) - HOST_FACTOR * asking
        if self._foresees:
            self._credit = max(-MOST_DEBT, min(self._credit + saved, MOST_CREDIT))
        else:  # nothing would end a pause, so it starts short, and only where the first drafter alone brought nothing
            self._in_vain = 0 if worth or self.custom or candidate.drafter is not self._first else self._in_vain + 1
            self._credit = max(saved, -WASTE * min(self._in_vain // 2, MOST_SKIPPED))

    def skip_learning(self) -> None:
        """For a step whose drafts were asked for in parts, so that their times and results say nothing."""
        self._asked, self.starts, self.made = None, [], []

    def can_queue(self, searches: Sequence[Search]) -> bool:
        """Whether drafts for these may be made in the decoder's own launch, which pays where the host must wait."""
        free = self._may_queue and not self.queued and self.decoder.batch.engine.waits
        return free and all(search.takes_device_drafts() for search in searches)

    def queued_depth(self, candidate: Candidate) -> int:
        """Each step of a drafter on the device takes time, so it goes only a little further than has been kept."""
        record = candidate.records.get(batch_class(self.decoder.batch.size))
        return 2 * math.ceil(record.tokens / 2 + 0.25) if record and record.steps else 4

    def _fixed(self, searches: Sequence[Search], block_size: int) -> None:
        """Nothing measured is used, so that every run verifies the same blocks."""
        drafts = dict(zip(searches, self.ask(self.candidates[0], searches, block_size), strict=True))
        unsure = [search for search, draft in drafts.items() if not draft.confidence or draft.confidence[0] < SURE]
        if len(self.candidates) > 1 and unsure and not self.queued:
            for search, draft in zip(unsure, self.ask(self.candidates[1], unsure, block_size), strict=True):
                drafts[search] = draft if draft.confidence or search.device_drafts else drafts[search]
        for search, draft in drafts.items():
            self.give(search, draft, block_size)

    def _may_pay_again(self, searches: Sequence[Search]) -> bool:
        if self._foresees:
            return int(self._clock) % LOOK_EVERY == 0 and self._first.expects_a_match(searches)
        return not any(search.row.slot.filled for search in searches)  # a fresh start may draft well

    def _worth_asking(self, kind: int, slope: float, breadth: int, rate: float, profit: float) -> Candidate | None:
        """The costly drafter whose steps have brought more than `profit` tokens over their price."""
        best, rows = None, self.decoder.batch.size
        for candidate in self.candidates[1:]:
            record = candidate.records.setdefault(kind, Throughput())
            due = record.steps < 2 or record.steps * record.cost < TRIAL or self._clock >= record.due(rate, rows)
            promising = LEAST_SPEEDUP * rate * (slope * breadth + candidate.drafter.token_cost(slope, breadth)) < 1
            if profit <= GOOD_DRAFT and due and promising:
                return candidate
            if record.steps and record.tokens - rate * record.cost > profit:
                best, profit = candidate, record.tokens - rate * record.cost
        return best
