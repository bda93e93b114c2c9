"""Clients that each send one request, wait for its answer, and send the next."""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

T = TypeVar("T")

TURNS = 4  # requests for each client at the least, or the start and the end would be most of a run


class Timing(NamedTuple):
    """What one caller waited for: a request's answer, or a whole batch."""

    seconds: float
    first_seconds: float | None  # until the first token, where that is known
    tokens: int | None  # of the longest output


def send_all(request: Callable[[str], T], texts: Sequence[str], clients: int) -> list[T]:
    """-> the answers in order. The first failure stops the rest."""
    pool = ThreadPoolExecutor(clients)
    try:
        return list(pool.map(request, texts))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def passes_for(clients: int, inputs: int) -> int:
    """How many times the input must be sent to keep every client busy."""
    return -(-TURNS * clients // inputs)


def first_arrival(pieces: Iterable[str], started: float) -> float | None:
    """Read a stream to its end. -> the seconds from `started` until it first had text"""
    arrivals = [time.perf_counter() - started for piece in pieces if piece]
    return arrivals[0] if arrivals else None
