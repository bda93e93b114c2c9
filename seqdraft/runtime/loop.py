"""The one loop: admit, draft, verify, accept, retire."""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.encoder import Encoder
from seqdraft.runtime.model.shortlist import open_verifier
from seqdraft.runtime.planning.planner import Planner
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.base import Search
from seqdraft.runtime.search.rules import Ids

BATCH_SIZE = 32  # inputs at a time unless a call says otherwise, and rows shared between calls
BATCH_TOKENS = 8192  # padded source tokens at a time, unless a call sets either limit


@dataclass
class Timings:
    """Seconds spent so far. `host` is all that the loop does beside the other three."""

    encode: float = 0.0
    draft: float = 0.0
    verify: float = 0.0
    host: float = 0.0


class Job:
    """One call's inputs. Several jobs share the loop, each within its own limits."""

    def __init__(
        self,
        searches: Iterable[Search],
        planner: Planner | None,
        block_size: int | None,
        batch_size: int | None,
        batch_tokens: int | None,
    ) -> None:
        # Longest first: neighbours then pad each other little, and the last rows to finish are short.
        self.waiting = deque(sorted(searches, key=lambda search: -len(search.rows[0].source)))
        self.active: list[Search] = []
        self.unfinished = len(self.waiting)
        self.planner, self.block_size = planner, block_size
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
        searches = [*self.active, self.waiting[0]]
        longest = max(len(search.rows[0].source) for search in searches)
        return longest * sum(len(search.rows) for search in searches) <= self.batch_tokens


class Loop:
    """Rows join and leave between steps, and each advances by as much of its draft as was right."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.verifier = open_verifier(batch)
        self.timings = Timings()
        self.jobs: list[Job] = []
        self._leaving: set[Row] = set()

    def step(self) -> None:
        started = time.perf_counter()
        self._admit()
        admitted = time.perf_counter()
        self.timings.encode += admitted - started
        if not self.batch.rows:
            return

        drafts, planners = self._draft()
        drafted = time.perf_counter()
        verdicts = self.verifier.run(self.batch.rows, drafts)
        for job in self.jobs:
            for search in job.active:
                search.steps += 1
                self.batch.pool.move(search.advance(drafts, verdicts), "capacity")
        for planner in planners:
            planner.learn()
        self._retire()

        self.timings.draft += drafted - admitted
        self.timings.verify += self.verifier.seconds
        self.timings.host += time.perf_counter() - drafted - self.verifier.seconds

    def abort(self, error: BaseException) -> None:
        """A step failed, so the caches cannot be trusted. Jobs that had rows in them fail with it."""
        for job in self.jobs:
            if job.active or job.unfinished != len(job.waiting):
                job.error, job.active = error, []
        self._leaving.clear()
        self.batch.clear()

    def _admit(self) -> None:
        """Give free slots to waiting inputs, one job after another so that none starves."""
        for job in self.jobs:
            if job.over:
                self._leaving.update(row for search in job.active for row in search.rows)
        self.jobs = [job for job in self.jobs if not job.over]
        asked = [min(job.batch_size, job.unfinished) * len(job.waiting[0].rows) for job in self.jobs if job.waiting]
        free = min(max([BATCH_SIZE, *asked]), self.batch.max_rows) - len(self.batch.rows) + len(self._leaving)
        joining: list[list[Row]] = []
        encoders: set[Encoder] = set()
        while ready := [job for job in self.jobs if job.waiting and job.has_room()]:
            job = min(ready, key=lambda job: len(job.active))
            if (free := free - len(job.waiting[0].rows)) < 0:
                break
            job.active.append(job.waiting.popleft())
            joining.append(job.active[-1].rows)
            encoders.update(job.planner.encoders if job.planner else ())
        if joining or self._leaving:
            self.batch.seat(self._leaving, joining, sorted(encoders), self._upcoming(len(joining)))
            self._leaving = set()

    def _upcoming(self, joined: int) -> Iterable[list[Row]]:
        """The inputs that will be admitted next, if that is certain, up to a batch with those that have just joined."""
        waiting = [job for job in self.jobs if job.waiting]
        if len(waiting) != 1:
            return ()
        room = min(waiting[0].batch_size, self.batch.max_rows) - joined
        return (search.rows for search in islice(waiting[0].waiting, max(0, room)))

    def _draft(self) -> tuple[list[Ids], list[Planner]]:
        """A draft for each slot. Jobs that draft alike are drafted together."""
        drafts: list[Ids] = [()] * len(self.batch.rows)
        groups: dict[tuple[Planner, int | None], list[Job]] = {}
        for job in self.jobs:
            if job.planner and job.active:
                groups.setdefault((job.planner, job.block_size), []).append(job)
        for (planner, block_size), jobs in groups.items():
            rows = [row for job in jobs for search in job.active for row in search.rows]
            try:
                for row, draft in zip(rows, planner.draft(rows, block_size), strict=True):
                    drafts[row.slot] = draft
            except Exception as error:
                if not planner.foreign:
                    raise
                for job in jobs:  # a user's drafter has no hold on the caches, so it fails only its own calls
                    job.error = error
        return drafts, [planner for planner, _ in groups]

    def _retire(self) -> None:
        for job in self.jobs:
            if finished := [search for search in job.active if search.hypotheses]:
                job.active = [search for search in job.active if not search.hypotheses]
                for row in (row for search in finished for row in search.rows):
                    self._leaving.add(row)
                    row.state.clear()
                job.unfinished -= len(finished)
