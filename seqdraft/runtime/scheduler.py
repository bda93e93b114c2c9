"""Continuous batching: which inputs of which calls are in the batch at each step."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from seqdraft.runtime.drafters.base import DrafterSet
from seqdraft.runtime.loop import Loop
from seqdraft.runtime.model.batch import BATCH_SIZE, NO_CACHES
from seqdraft.runtime.model.encoder import Encoder
from seqdraft.runtime.row import RowState
from seqdraft.runtime.search.base import Search
from seqdraft.runtime.speculation.speculator import Speculation

BATCH_TOKENS = 8192  # the default limit on a call's padded source tokens


@dataclass
class Timings:
    """Seconds spent so far. `host` is the loop's time outside encoding, drafting and verifying.

    A drafter that runs in the verifier's launch, as trained ones do on a GPU, is counted under `verify`.
    """

    encode: float = 0.0
    draft: float = 0.0
    verify: float = 0.0
    host: float = 0.0


class Job:
    """The searches of one call to `generate`. Several jobs share the batch, each within its own limits."""

    def __init__(
        self,
        searches: Iterable[Search],
        drafters: DrafterSet | None,
        block_size: int | None,
        batch_size: int | None,
        batch_tokens: int | None,
    ) -> None:
        # The longest sources go first, so that neighbours need little padding and the last rows to finish are short.
        self.waiting = deque(sorted(searches, key=lambda search: -len(search.row.source)))
        self.active: list[Search] = []
        self.unfinished = len(self.waiting)
        self.speculation = Speculation(drafters, block_size) if drafters else None
        for search in self.waiting:
            search.speculation = self.speculation if search.takes_drafts else None
        self.encoders: Sequence[Encoder] = drafters.encoders if drafters else ()
        self.caches = drafters.caches if drafters else NO_CACHES
        self.batch_size = batch_size or BATCH_SIZE
        self.batch_tokens = batch_tokens or (None if batch_size else BATCH_TOKENS)
        self.error: BaseException | None = None
        self.cancelled = False

    @property
    def over(self) -> bool:
        return self.cancelled or self.error is not None or not self.unfinished

    def has_room(self) -> bool:
        """Whether the job's own limits allow its next waiting search into the batch."""
        if len(self.active) >= self.batch_size:
            return False
        if not self.active or self.batch_tokens is None:
            return True
        longest = max(len(search.row.source) for search in (*self.active, self.waiting[0]))
        return longest * (len(self.active) + 1) <= self.batch_tokens


class Scheduler:
    """Rows join and leave the batch between steps, and each advances by its own number of accepted tokens."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self._runner, self._batch = loop, loop.runner, loop.runner.batch
        self.timings = Timings()
        self.jobs: list[Job] = []
        self._leaving: set[RowState] = set()  # finished rows that still hold their slots
        self._searches: list[Search] = []  # by slot

    def step(self) -> None:
        """Admit waiting inputs, run one step of the loop, and retire the searches that finished."""
        runner, timings = self._runner, self.timings
        started = admitted = runner.clock()
        if self._needs_admission():
            self._admit()
            admitted = runner.clock()
            timings.encode += admitted - started
        if not self._searches:
            return
        drafting = self._loop.step(self._searches).seconds
        self._retire()
        timings.draft += drafting
        timings.verify += runner.seconds
        timings.host += runner.clock() - admitted - drafting - runner.seconds

    def abort(self, error: BaseException) -> None:
        """A step failed, so the caches cannot be trusted. Every job that has had rows in the caches fails."""
        for job in self.jobs:
            if job.active or job.unfinished != len(job.waiting):
                job.error, job.active = error, []
        self._leaving, self._searches = set(), []
        self._batch.clear()

    def _needs_admission(self) -> bool:
        for job in self.jobs:
            if job.over or (job.waiting and len(job.active) < job.batch_size):
                return True
        return bool(self._leaving)

    def _admit(self) -> None:
        """Give each free slot to the job with the fewest rows in the batch, so that no job starves."""
        batch = self._batch
        for job in self.jobs:
            if job.over:
                self._leaving.update(search.row for search in job.active)
                self.jobs = [other for other in self.jobs if other is not job]
        waiting = self._within_cache_budget([job for job in self.jobs if job.waiting])
        free = self._row_limit() - len(batch.rows) + len(self._leaving)
        joining: list[RowState] = []
        encoders: set[Encoder] = set()
        while len(joining) < free and (ready := [job for job in waiting if job.waiting and job.has_room()]):
            job = min(ready, key=lambda job: len(job.active))
            job.active.append(job.waiting.popleft())
            joining.append(job.active[-1].row)
            encoders.update(job.encoders)
        if joining or self._leaving:
            batch.assign_slots(self._leaving, joining, sorted(encoders), self._upcoming(len(joining)))
            self._leaving = set()
            active = (search for job in self.jobs for search in job.active)
            self._searches = sorted(active, key=lambda search: search.row.slot.index)

    def _row_limit(self) -> int:
        """The most rows of all jobs together. A job that asks for a larger batch than the default raises the limit."""
        return min(max([BATCH_SIZE, *(job.batch_size for job in self.jobs)]), self._batch.max_rows)

    def _within_cache_budget(self, waiting: list[Job]) -> list[Job]:
        """The jobs that may be admitted now, given `max_cache_bytes`.

        If a job's drafters need caches that do not fit beside the caches in use, nothing is admitted until the batch
        has drained. The oldest jobs then go first.
        """
        batch = self._batch
        if all(batch.grant(job.caches) for job in waiting):
            return waiting
        if len(batch.rows) > len(self._leaving):
            return []
        batch.revoke()
        self._leaving = set()
        return [job for job in waiting if batch.grant(job.caches)]

    def _upcoming(self, joined: int) -> Iterable[RowState]:
        """The rows that are certain to be admitted next, which the encoder may run together with the joining rows."""
        waiting = [job for job in self.jobs if job.waiting]
        if len(waiting) != 1:
            return ()
        room = min(waiting[0].batch_size, self._batch.max_rows) - joined
        return (search.row for search in islice(waiting[0].waiting, max(0, room)))

    def _retire(self) -> None:
        for job in self.jobs:
            if job.speculation and job.speculation.error:
                job.error = job.speculation.error
            if finished := [search for search in job.active if search.hypotheses]:
                job.active = [search for search in job.active if not search.hypotheses]
                for search in finished:
                    self._leaving.add(search.row)
                    search.release()
                job.unfinished -= len(finished)
