"""Cutting an input into windows: the lines that go to one `generate` call."""

import threading
import time
from collections.abc import Iterable, Iterator
from queue import Empty, Queue
from typing import TypeVar

from seqdraft.documents.passage import Passage
from seqdraft.errors import SeqdraftError
from seqdraft.lines import Line

# A window should hold several batches, for sorting by length to pay, yet end soon, for progress to be
# shown and saved. Both limits are for each row of the batch.
LINES = 8
CHARACTERS = 2048
PAUSE = 0.02  # seconds without a new line, after which the writer is taken to be waiting for answers
PATIENCE = 0.25  # seconds that a line waits at most for others to join it

Item = TypeVar("Item", Line, Passage)


def windows(lines: Iterable[Item | None], batch_size: int, batch_tokens: int | None = None) -> Iterator[list[Item]]:
    """None in `lines` ends a window early. If reading fails, the lines before the failure still come."""
    most, room = LINES * batch_size, max(CHARACTERS * batch_size, 8 * (batch_tokens or 0))
    window: list[Item] = []
    size = 0
    try:
        for line in lines:
            if line is not None:
                window.append(line)
                size += len(line.text)
            if window and (line is None or len(window) >= most or (size >= room and len(window) >= batch_size)):
                yield window
                window, size = [], 0
    except SeqdraftError:
        if window:
            yield window
        raise
    if window:
        yield window


def with_pauses(lines: Iterable[Line]) -> Iterator[Line | None]:
    """The lines of a pipe or a terminal, with None wherever it is time to answer those read so far.

    A thread does the reading, because not every platform can poll a pipe.
    """
    queue: Queue[Line | Exception | None] = Queue(maxsize=16)

    def read() -> None:
        try:
            for line in lines:
                queue.put(line)
            queue.put(None)
        except Exception as error:
            queue.put(error)

    threading.Thread(target=read, daemon=True).start()
    waited = 0.0
    while True:
        started = time.monotonic()
        try:
            item = queue.get(timeout=PAUSE if waited < PATIENCE else 0)
            waited += time.monotonic() - started
        except Empty:
            yield None
            item, waited = _next(queue), 0.0
        if item is None:
            return
        if isinstance(item, Exception):
            raise item
        yield item


def _next(queue: Queue[Line | Exception | None]) -> Line | Exception | None:
    while True:
        try:
            return queue.get(timeout=0.5)  # Windows cannot interrupt a wait that has no timeout
        except Empty:
            pass
