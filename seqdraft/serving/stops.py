"""The signals that stop a server."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


def interrupt() -> None:
    raise KeyboardInterrupt


@contextmanager
def handling_stops(stop: Callable[[], object] = interrupt) -> Iterator[None]:
    """Call `stop` on Ctrl-C, SIGTERM or a hang-up, but once for signals that come together."""
    last = -math.inf

    def handle(*_: object) -> None:
        nonlocal last
        if time.monotonic() - last > 1:  # `timeout` signals the command, and at once its whole group
            last = time.monotonic()
            stop()

    wanted = [number for number in SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
    before = {number: signal.signal(number, handle) for number in wanted}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
