"""A session for each process, since an engine's threads and locks do not survive a fork."""

import ctypes
import os
import threading
from collections.abc import Callable

from seqdraft.errors import SeqdraftError
from seqdraft.runtime.scheduler import CLOSED
from seqdraft.runtime.session import Session


class Sessions:
    def __init__(self, open_session: Callable[[], Session]) -> None:
        self._open, self._closed = open_session, False
        self._sessions: dict[int, Session] = {}
        self._locks: dict[int, threading.Lock] = {}

    def current(self) -> Session:
        """This process's, opened on first use."""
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
            session.scheduler.close(release)
        self._closed = True

    def release(self) -> None:
        for process, session in self._sessions.items():
            if process == os.getpid():
                session.release()
            else:  # never freed, even at exit: its engine would wait for threads that only the parent has
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))
