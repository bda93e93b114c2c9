"""Ending the process while daemon threads are still generating.

Python kills such a thread when it next asks for the GIL, which aborts the process if ONNX Runtime's frames are on the
thread's stack. So once every exit handler has run, those calls are cancelled, and their threads are blocked for good
outside ONNX Runtime.
"""

import atexit
import os
import threading
import time
from collections.abc import Callable
from typing import Any

last_actions: list[Callable[[], None]] = []  # done after every exit handler, since a handler may still generate
_calls: dict[int, Any] = {}  # by thread: the RunOptions of its call into ONNX Runtime
_exiting_thread: int | None = None


class NativeCall:
    """A context manager around each call into ONNX Runtime."""

    __slots__ = ("_options",)

    def __init__(self, run_options: Any) -> None:
        self._options = run_options

    def __enter__(self) -> None:
        _calls[threading.get_ident()] = self._options
        if _exiting_thread is not None:
            _park()

    def __exit__(self, *_: object) -> None:
        _calls.pop(threading.get_ident(), None)
        if _exiting_thread is not None:
            _park()


def _park() -> None:
    if threading.get_ident() != _exiting_thread:
        _calls.pop(threading.get_ident(), None)
        threading.Event().wait()


class _AfterExitHandlers:
    """atexit drops its handlers' arguments after the last handler has run, and before any thread is killed."""

    def __del__(self) -> None:
        global _exiting_thread
        _exiting_thread = threading.get_ident()
        while running := [options for thread, options in _calls.copy().items() if thread != _exiting_thread]:
            for options in running:
                options.terminate = True
            time.sleep(0.001)
        for action in last_actions:
            action()


atexit.register(id, _AfterExitHandlers())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_calls.clear)
