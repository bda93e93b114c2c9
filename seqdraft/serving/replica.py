"""The application in a Ray Serve replica."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import ray
from ray import serve

from seqdraft.errors import SeqdraftError
from seqdraft.serving.app import Application, ServerConfig
from seqdraft.serving.metrics import Snapshot
from seqdraft.serving.ray_internals import listen_on_loopback
from seqdraft.serving.workers import ModelToOpen

DRAIN_SECONDS = 8  # for requests under way at a stop; Docker kills a container after ten


class Replica:
    def __init__(self, model: ModelToOpen, config: ServerConfig, board: Any, private: bool, several: bool) -> None:
        self._board, self._several = board, several
        self._listening: asyncio.Task[None] | None = None
        board.starting.remote()
        try:
            if private:
                listen_on_loopback()
            # The command has checked a private instance's weights. On a cluster, each node has its own copy.
            generator = (model if private else model.checked()).open()
            self._application = Application(generator, config, self._everyone if several else None)
            self._application.service.warm_up()
        except Exception as error:
            parts = error.parts if isinstance(error, SeqdraftError) else (f"A replica could not start: {error!r}",)
            with suppress(ray.exceptions.RayError):
                ray.get(board.failed.remote(parts))
            raise

    def __serve_build_asgi_app__(self) -> Application:
        return self._application

    async def check_health(self) -> None:
        """Ray calls this every second, which is also how often the other replicas need our metrics."""
        if self._listening is None or (self._listening.done() and self._listening.exception()):
            self._listening = asyncio.create_task(self._drain_at_stop())
        if self._several:
            self._post()
        if not await self._application.service.works():
            raise SeqdraftError("The model has stopped working, so this replica must be replaced.")

    async def _drain_at_stop(self) -> None:
        await self._board.wait_for_stop.remote()
        await self._application.service.drain(DRAIN_SECONDS)
        await self._board.drained.remote()

    def _post(self) -> Any:
        # A replica that replaces a dead one takes over its rank, so the labels stay few.
        return self._board.post.remote(serve.get_replica_context().rank.rank, self._application.metrics.snapshot())

    async def _everyone(self) -> Mapping[int, Snapshot]:
        return await asyncio.wait_for(self._post(), 10)
