"""Continuous batching with speculative decoding: admit waiting inputs, draft, verify, accept, retire."""

import logging
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from seqdraft.runtime.model.batch import NO_CACHES, UNLIMITED
from seqdraft.runtime.model.decoder import Decoder, QueuedDraft
from seqdraft.runtime.model.encoder import Encoder
from seqdraft.runtime.planning.planner import Planner
from seqdraft.runtime.planning.policy import Policy
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.base import Search, greedy_launch

log = logging.getLogger("seqdraft")

BATCH_SIZE = 32  # inputs at a time unless a call says otherwise, and rows shared between calls
BATCH_TOKENS = 8192  # padded source tokens at a time, unless a call sets either limit


class Drafting(NamedTuple):
    """Searches that are drafted for together."""

    policy: Policy
    block_size: int | None
    searches: Sequence[Search]
    jobs: Sequence["Job"] = ()  # that fail if a user's drafter does
    most: int | None = None  # a cap on drafted tokens, where there is no fixed `block_size`


def step(decoder: Decoder, searches: Sequence[Search], groups: Sequence[Drafting], most: int = UNLIMITED) -> float:
    """Draft, verify and accept, for a search in each slot. Return the seconds spent on drafting.

    Where nothing is drafted, the device may take up to `most` greedy steps in the one launch.
    """
    started, queued = decoder.clock(), list[QueuedDraft]()
    for group in groups:
        try:
            # A drafter may run in the verifier's launch only if no other drafter touches the caches after it.
            last = group is groups[-1]
            queued = group.policy.propose(group.searches, group.block_size, group.most, may_queue=last)
        except Exception as error:
            if not group.policy.custom:
                raise
            _blame(group, error)
    drafted, batch = decoder.clock(), decoder.batch
    # Multi-step decoding is only for steps without drafts. A user's drafter or a fixed block must be asked every time.
    timed = len(decoder.multistep.counts) > 1 and not queued and not any(group.block_size for group in groups)
    plain = timed and not any(search.drafts for search in searches) and not any(each.policy.custom for each in groups)
    steps = greedy_launch(decoder, searches, most)[0] if plain else 0
    before = [search.steps for search in searches] if steps else ()

    verdicts = decoder.run([search.block(batch) for search in searches], queued, steps or 1)

    for search, verdict in zip(searches, verdicts, strict=True):
        search.steps += 1
        search.advance(verdict)
    for group in groups:
        group.policy.learn()
    if timed:
        decoder.multistep.observe(batch.size, steps or 1, decoder.seconds, decoder.clock() - drafted)
    if steps:
        kept = [(search.steps - old, search.over) for search, old in zip(searches, before, strict=True)]
        decoder.multistep.observe_rows(sum([count for count, _ in kept]), sum([n < steps or over for n, over in kept]))
    return drafted - started


def _blame(group: Drafting, error: Exception) -> None:
    """A user's drafter has raised. It cannot corrupt the caches, so only the calls whose rows make it raise fail."""
    if len(group.jobs) == 1:
        group.jobs[0].error = error
        return
    for job in group.jobs:
        try:
            group.policy.propose(job.active, group.block_size, group.most, may_queue=False)
        except Exception as own:
            job.error = own
    group.policy.skip_learning()
    if not any(job.error for job in group.jobs):
        log.warning("The drafter raised %r for several calls together, but for none of them alone. They go on.", error)


class DrafterLoop:
    """The same step for a draft model. With a `planner`, the draft model is itself sped up by smaller drafters."""

    def __init__(self, decoder: Decoder, planner: Planner | None) -> None:
        self._decoder, self._planner = decoder, planner

    def load(self) -> None:
        if self._planner:
            self._planner.load()

    def step(self, searches: Sequence[Search], going: Sequence[Search], room: int, *, helped: bool) -> None:
        groups, fixed = [], going[0].row.fixed_block
        # With a fixed block the helper's drafts are fixed too, so that nothing depends on timing.
        if self._planner and helped and room > 0 and not (fixed and len(self._decoder.multistep.counts) > 1):
            groups.append(Drafting(self._planner.policy(going[0]), room if fixed else None, going, most=room))
        step(self._decoder, searches, groups, room + 1)


@dataclass
class Timings:
    """Seconds spent so far. `host` is all that the loop does beside the other three.

    A drafter that runs in the verifier's launch, as trained ones do on a GPU, is counted under `verify`.
    """

    encode: float = 0.0
    draft: float = 0.0
    verify: float = 0.0
    host: float = 0.0


class Job:
    """The sequences of one call to `generate`. Several jobs share the batch, each within its own limits."""

    def __init__(
        self,
        searches: Iterable[Search],
        planner: Planner | None,
        block_size: int | None,
        batch_size: int | None,
        batch_tokens: int | None,
    ) -> None:
        # Longest first: neighbours then pad each other little, and the last rows to finish are short.
        self.waiting = deque(sorted(searches, key=lambda search: -len(search.row.source)))
        self.active: list[Search] = []
        self.unfinished = len(self.waiting)
        self.planner, self.block_size = planner, block_size
        self.encoders: Sequence[Encoder] = planner.encoders if planner else ()
        self.caches = planner.caches if planner else NO_CACHES
        self.batch_size = batch_size or BATCH_SIZE
        self.batch_tokens = batch_tokens or (None if batch_size else BATCH_TOKENS)
        self.error: BaseException | None = None
        self.cancelled = False

    @property
    def over(self) -> bool:
        return self.cancelled or self.error is not None or not self.unfinished

    def has_room(self) -> bool:
        if len(self.active) >= self.batch_size:
            return False
        if not self.active or self.batch_tokens is None:
            return True
        longest = max(len(search.row.source) for search in (*self.active, self.waiting[0]))
        return longest * (len(self.active) + 1) <= self.batch_tokens


class Loop:
    """Rows join and leave the batch between steps, and each advances by its own number of accepted tokens."""

    def __init__(self, verifier: Decoder) -> None:
        self.verifier, self.batch = verifier, verifier.batch
        self.timings = Timings()
        self.jobs: list[Job] = []
        self._leaving: set[Row] = set()
        self._searches: list[Search] = []  # by slot
        self._groups: list[Drafting] = []

    def step(self) -> None:
        started = self.verifier.clock()
        self._admit()
        admitted, timings = self.verifier.clock(), self.timings
        timings.encode += admitted - started
        if not self._searches:
            return
        drafting = step(self.verifier, self._searches, self._groups)
        self._retire()
        timings.draft += drafting
        timings.verify += self.verifier.seconds
        timings.host += self.verifier.clock() - admitted - drafting - self.verifier.seconds

    def abort(self, error: BaseException) -> None:
        """A step failed, so the caches cannot be trusted. Jobs that had rows in them fail with it."""
        for job in self.jobs:
            if job.active or job.unfinished != len(job.waiting):
                job.error, job.active = error, []
        self._leaving, self._searches, self._groups = set(), [], []
        self.batch.clear()

    def _admit(self) -> None:
        """Give free slots to waiting inputs, one job after another so that none starves."""
        for job in self.jobs:
            if job.over:
                self._leaving.update(search.row for search in job.active)
                self.jobs = [other for other in self.jobs if other is not job]
        waiting = [job for job in self.jobs if job.waiting]
        if not waiting and not self._leaving:
            return
        waiting = self._affordable(waiting)
        most = max([BATCH_SIZE, *(job.batch_size for job in self.jobs)])  # rows of all the calls together
        free = min(most, self.batch.max_rows) - len(self.batch.rows) + len(self._leaving)
        joining: list[Row] = []
        encoders: set[Encoder] = set()
        while len(joining) < free and (ready := [job for job in waiting if job.waiting and job.has_room()]):
            job = min(ready, key=lambda job: len(job.active))
            job.active.append(job.waiting.popleft())
            joining.append(job.active[-1].row)
            encoders.update(job.encoders)
        if joining or self._leaving:
            self.batch.assign_slots(self._leaving, joining, sorted(encoders), self._upcoming(len(joining)))
            self._leaving = set()
            self._arrange()

    def _affordable(self, waiting: list[Job]) -> list[Job]:
        """Where a drafter's caches do not fit beside those in use, the batch drains, and the oldest jobs go first."""
        if all(self.batch.grant(job.caches) for job in waiting):
            return waiting
        if len(self.batch.rows) > len(self._leaving):
            return []
        self.batch.revoke()
        self._leaving = set()
        return [job for job in waiting if self.batch.grant(job.caches)]

    def _upcoming(self, joined: int) -> Iterable[Row]:
        """The inputs that will be admitted next, if that is certain, up to a batch with those that have just joined."""
        waiting = [job for job in self.jobs if job.waiting]
        if len(waiting) != 1:
            return ()
        room = min(waiting[0].batch_size, self.batch.max_rows) - joined
        return (search.row for search in islice(waiting[0].waiting, max(0, room)))

    def _arrange(self) -> None:
        """List the searches by slot. Jobs that draft alike are drafted together."""
        self._searches = sorted(
            (search for job in self.jobs for search in job.active), key=lambda each: each.row.slot.index
        )
        alike: dict[tuple[Policy, int | None], list[Job]] = {}
        for job in self.jobs:
            if job.planner and job.active:
                alike.setdefault((job.planner.policy(job.active[0]), job.block_size), []).append(job)
        self._groups = [
            Drafting(policy, block_size, [search for job in jobs for search in job.active], jobs)
            for (policy, block_size), jobs in alike.items()
        ]

    def _retire(self) -> None:
        for job in self.jobs:
            if finished := [search for search in job.active if search.hypotheses]:
                job.active = [search for search in job.active if not search.hypotheses]
                for search in finished:
                    self._leaving.add(search.row)
                    search.release()
                job.unfinished -= len(finished)
