"""Sharing one loop between threads. There is no background thread: whoever is waiting does the stepping."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from seqdraft.errors import SeqdraftError
from seqdraft.runtime.loop import Job, Loop


class Turns:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._changed = threading.Condition()
        self._holder: int | None = None
        self._arrivals: list[Job] = []
        self._closed = False

    def check_open(self) -> None:
        if self._closed:
            raise SeqdraftError("This Generator is closed. Open a new one.")

    def submit(self, job: Job) -> None:
        with self._changed:
            self._arrivals.append(job)

    def run(self, job: Job, ready: Callable[[], bool] = lambda: False) -> None:
        """Step, or wait while another thread steps, until the job is over or `ready`."""
        self._check_outside()
        try:
            while self._take(lambda: job.over or ready()):
                self._step()
                self._release()
        finally:  # outside the loop, so that an interrupt between two steps cannot keep the turn
            self._release()
        if job.error is not None:
            raise job.error

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Finish the work in hand, and keep the loop empty for the length of the block."""
        self._check_outside()
        try:
            self._take(lambda: False)
            while self._loop.jobs:
                self._step()
            yield
        finally:
            self._release()

    def close(self, release: Callable[[], object]) -> None:
        """Let the current step end, then call `release`. Calls that are under way fail."""
        self._check_outside()
        with self._changed:
            self._closed = True  # before waiting, or a busy thread could take turn after turn
            self._changed.wait_for(lambda: self._holder is None)
            self._loop.jobs, self._arrivals = [], []
            release()

    def _check_outside(self) -> None:
        if self._holder == threading.get_ident():
            raise SeqdraftError("A drafter cannot call the Generator that it drafts for. Open a second one.")

    def _take(self, satisfied: Callable[[], bool]) -> bool:
        """Wait for the turn. Return False, without it, if the caller is satisfied first."""
        with self._changed:
            self._changed.wait_for(lambda: self._holder is None or satisfied())
            if satisfied():
                return False
            self.check_open()
            self._holder = threading.get_ident()
            self._loop.jobs += self._arrivals
            self._arrivals = []
            return True

    def _release(self) -> None:
        with self._changed:
            if self._holder == threading.get_ident():
                self._holder = None
            self._changed.notify_all()

    def _step(self) -> None:
        try:
            self._loop.step()
        except Exception as error:
            blamed = any(job.active for job in self._loop.jobs)
            self._loop.abort(error)
            if not blamed:
                raise
        except BaseException:
            self._loop.abort(SeqdraftError("Generation was interrupted in another call. Try again."))
            raise
