"""Sharing one scheduler between threads. The dispatcher decides only which thread runs the next step.

Blocking callers take turns, and each step advances the jobs of all callers. A background thread steps only for asyncio.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from seqdraft.errors import SeqdraftError
from seqdraft.runtime.scheduler import Job, Scheduler

CLOSED = "This Generator is closed. Open a new one."


class Dispatcher:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._changed = threading.Condition()
        self._holder: int | None = None  # the thread that has the turn: the exclusive right to step the scheduler
        self._waiting = 0  # the threads that are waiting for the turn, or for their jobs
        self._arrivals: list[Job] = []
        self._watched: dict[Job, Callable[[], None]] = {}
        self._closed = self._background = False
        self._process = os.getpid()

    def check_open(self) -> None:
        if self._closed:
            raise SeqdraftError(CLOSED)

    def submit(self, job: Job, notify: Callable[[], None] | None = None) -> None:
        """Queue a job.

        With `notify`, the job runs in the background, and `notify` is called between steps until the job is over.
        """
        self._check_caller()
        with self._changed:
            self._arrivals.append(job)
            if notify is not None:
                self._watched[job] = notify
                if not self._background:
                    threading.Thread(target=self._run_watched, name="seqdraft-step").start()
                    self._background = True

    def run(self, job: Job, ready: Callable[[], bool] = lambda: False) -> None:
        """Step, or wait while another thread steps, until the job is over or `ready`."""
        self._check_caller()
        try:
            while self._take_turn(lambda: job.over or ready()):
                self._step()
                # While no other thread is waiting and no job has arrived, keep the turn, which saves the locking.
                while not (self._waiting or self._arrivals or self._watched or self._closed or job.over or ready()):
                    self._step()
                self._release_turn()
        finally:  # outside the loop, so that an interrupt between two steps cannot keep the turn
            self._release_turn()
        if job.error is not None:
            raise job.error

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Finish the current jobs, and keep the scheduler empty for the length of the `with` block."""
        self._check_caller()
        try:
            self._take_turn(lambda: False)
            while self._scheduler.jobs:
                self._step()
            yield
        finally:
            self._release_turn()

    def close(self, release: Callable[[], object]) -> None:
        """Let the current step end, then call `release`. Calls that are under way fail."""
        self._check_caller()
        with self._changed:
            self._closed = True  # set before waiting, or a busy thread could take turn after turn
            self._changed.wait_for(lambda: self._holder is None)
            self._scheduler.jobs, self._arrivals = [], []
            release()

    def stop_for_good(self) -> bool:
        """At exit, take the lock for good, so that daemon threads block silently. Return whether no step is running."""
        if not self._changed.acquire(timeout=1) or self._closed:
            return False
        self._closed = True
        return self._holder is None

    def _check_caller(self) -> None:
        if self._process != os.getpid():
            raise SeqdraftError("This call began before the process forked, so it cannot go on here. Make it again.")
        if self._holder == threading.get_ident():
            raise SeqdraftError(
                "A drafter cannot call the Generator that it works for, nor can a logits processor. Open a second one."
            )

    def _run_watched(self) -> None:
        while True:
            try:
                if self._take_turn(lambda: not self._watched):
                    self._step()
            except BaseException as error:  # no caller is on this thread, so the watched jobs get the error
                with self._changed:
                    for job in self._watched:
                        job.error = job.error or (None if job.over else error)
            self._release_turn()
            with self._changed:
                if not self._watched:
                    self._background = False
                    return

    def _take_turn(self, satisfied: Callable[[], bool]) -> bool:
        """Wait for the turn. Return False, without taking the turn, if `satisfied` becomes true first."""
        with self._changed:
            self._waiting += 1
            try:
                self._changed.wait_for(lambda: self._holder is None or satisfied())
            finally:
                self._waiting -= 1
            if satisfied():
                return False
            self.check_open()
            self._holder = threading.get_ident()
            self._scheduler.jobs += self._arrivals
            self._arrivals = []
            return True

    def _release_turn(self) -> None:
        with self._changed:
            if self._holder == threading.get_ident():
                self._holder = None
            if self._holder is None:  # no step is changing the jobs
                for job, notify in list(self._watched.items()):
                    if job.over:
                        del self._watched[job]
                    notify()
            self._changed.notify_all()

    def _step(self) -> None:
        try:
            self._scheduler.step()
        except Exception as error:
            blamed = any(job.active for job in self._scheduler.jobs)
            self._scheduler.abort(error)
            if not blamed:
                raise
        except BaseException:
            self._scheduler.abort(SeqdraftError("Generation was interrupted in another call. Try again."))
            raise
