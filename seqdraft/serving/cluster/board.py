"""The actor through which replicas and the command hear of each other. Its process need not import Ray Serve."""

import asyncio

from seqdraft.errors import Part
from seqdraft.serving.metrics import Snapshot


class Board:
    """Ray has no way to ask every replica for its metrics, to drain them all, or to learn why one did not start."""

    def __init__(self) -> None:
        self._snapshots: dict[int, Snapshot] = {}
        self._stop, self._drained = asyncio.Event(), asyncio.Semaphore(0)
        self._starts = 0
        self._failure: tuple[Part, ...] = ()

    async def post(self, replica: int, snapshot: Snapshot) -> dict[int, Snapshot]:
        self._snapshots[replica] = snapshot
        return self._snapshots

    async def starting(self) -> None:
        self._starts += 1

    async def failed(self, parts: tuple[Part, ...]) -> None:
        self._failure = self._failure or parts

    async def progress(self) -> tuple[int, tuple[Part, ...]]:
        """How many replicas have begun to load, and the first failure."""
        return self._starts, self._failure

    async def wait_for_stop(self) -> None:
        await self._stop.wait()

    async def drained(self) -> None:
        self._drained.release()

    async def stop(self, replicas: int) -> None:
        """Return once this many have drained."""
        self._stop.set()
        for _ in range(replicas):
            await self._drained.acquire()
