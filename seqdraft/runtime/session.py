"""An open bundle on an engine, with its caches, model runner, scheduler and drafters."""

import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence

from seqdraft.bundle.folder import Bundle
from seqdraft.engines import exiting
from seqdraft.errors import SeqdraftError
from seqdraft.runtime.dispatcher import CLOSED, Dispatcher
from seqdraft.runtime.drafters.base import DrafterSet
from seqdraft.runtime.loop import Loop
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.caches import CacheField
from seqdraft.runtime.model.output import ModelOutput
from seqdraft.runtime.model.runner import Clock, ModelRunner
from seqdraft.runtime.model.shortlist import verifier_head
from seqdraft.runtime.scheduler import Scheduler
from seqdraft.runtime.settings.options import NO_DECODING, resolve
from seqdraft.runtime.speculation.loader import DrafterLoader, Openers
from seqdraft.runtime.speculation.speculator import Speculator
from seqdraft.runtime.text.tokenizer import Text
from seqdraft.runtime.warmup import run_shapes


class Session:
    def __init__(
        self, bundle: Bundle, openers: Openers, max_cache_bytes: int | None = None, clock: Clock = time.perf_counter
    ) -> None:
        """The speculator and the model runner read the time from `clock`."""
        bundle.start_checking_weights()
        self.bundle, self.text = bundle, Text(bundle)
        self.engine = engine = openers.engine(bundle)
        try:
            self.batch = Batch(engine, bundle, max_cache_bytes)
            self.runner = ModelRunner(verifier_head(self.batch), clock)
            engine.load(self.batch.encoder.graph)
            self.runner.head.load()
            self.drafter_loader = DrafterLoader(self.runner, self.text, openers)
            bundle.check_weights()
        except BaseException:
            engine.close()
            raise
        bundle.retain()
        self.scheduler = Scheduler(Loop(self.runner, Speculator(self.runner)))
        self.dispatcher = Dispatcher(self.scheduler)

    def limit_rows(self, rows: int) -> None:
        """Keep all calls together to this many rows."""
        self.batch.row_limit = min(self.batch.row_limit, rows)

    def observe(self, observer: Callable[[Sequence[ModelOutput]], None]) -> CacheField:
        """Show the verifier's outputs at every step to `observer`. Return the field that keeps the encoder's output."""
        memory = self.batch.memory
        self.batch.encoder = self.batch.encoder._replace(fields=(*self.batch.encoder.fields, memory))
        self.runner.observer = observer
        return memory

    def warm_up(self, batch_size: int, drafters: DrafterSet | None) -> None:
        """Load every graph that a call may need, and run each shape up to this batch."""
        with self.dispatcher.alone():
            for name in ("processed_argmax", "scores"):
                self.engine.load(self.batch.graphs[name])
            if drafters:
                drafters.load()
                if not self.batch.grant(drafters.caches):
                    self.batch.revoke()
                    self.batch.grant(drafters.caches)
            run_shapes(self.runner, resolve(self.bundle.manifest, NO_DECODING), batch_size)

    def release(self) -> None:
        """Free the memory. No step may be under way."""
        self.drafter_loader.close()
        self.batch.scratch.forget_views()
        self.engine.close()
        self.bundle.release()


class Sessions:
    """A session for each process, since an engine's threads and locks do not survive a fork."""

    def __init__(self, open_session: Callable[[], Session]) -> None:
        self._open, self._closed = open_session, False
        self._sessions: dict[int, Session] = {}
        self._locks: dict[int, threading.Lock] = {}
        _ALL_SESSIONS.add(self)

    def current(self) -> Session:
        """This process's session, which is opened on first use."""
        if (process := os.getpid()) not in self._sessions:
            with self._locks.setdefault(process, threading.Lock()):
                if self._closed:
                    raise SeqdraftError(CLOSED)
                if process not in self._sessions:
                    self._sessions[process] = self._open()
        return self._sessions[process]

    def close(self, release: Callable[[], object]) -> None:
        """Let the current step end, then call `release`."""
        if session := self._sessions.get(os.getpid()):
            session.dispatcher.close(release)
        self._closed = True

    def release(self) -> None:
        self._abandon_inherited()
        if session := self._sessions.get(os.getpid()):
            session.release()

    def at_exit(self) -> None:
        self._abandon_inherited()
        if (session := self._sessions.get(os.getpid())) and session.dispatcher.stop_for_good():
            session.release()

    def _abandon_inherited(self) -> None:
        """A parent's session is never freed: its engine would wait for threads that only the parent has."""
        for process, session in self._sessions.items():
            if process != os.getpid():
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


def _release_at_exit() -> None:
    """A session that a daemon thread is still stepping is left to the operating system."""
    for sessions in list(_ALL_SESSIONS):
        sessions.at_exit()


_ALL_SESSIONS = weakref.WeakSet[Sessions]()
exiting.last_actions.append(_release_at_exit)
