"""The application in a Ray Serve replica."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import ray
from ray import serve
from starlette.types import ASGIApp

from seqdraft.errors import SeqdraftError
from seqdraft.serving.app import Application, for_named_origins
from seqdraft.serving.cluster.instance import is_private
from seqdraft.serving.cluster.ray_internals import listen_on_loopback
from seqdraft.serving.config import DRAIN_SECONDS, ModelToOpen, ServerConfig
from seqdraft.serving.endpoint import open_endpoints
from seqdraft.serving.metrics import Snapshot


class Replica:
    def __init__(
        self,
        models: Mapping[str, ModelToOpen],
        options: Mapping[str, Any],
        config: ServerConfig,
        board: Any,
        several: bool,
    ) -> None:
        self._board, self._several, self._config = board, several, config
        self._listening: asyncio.Task[None] | None = None
        board.starting.remote()
        try:
            if is_private():
                listen_on_loopback()
            endpoints = open_endpoints(models, options, config)
            self._application = Application(endpoints, config, self._everyone if several else None)
        except Exception as error:
            parts = error.parts if isinstance(error, SeqdraftError) else (f"A replica could not start: {error!r}",)
            with suppress(ray.exceptions.RayError):
                ray.get(board.failed.remote(parts))
            raise

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return for_named_origins(self._application, self._config)

    async def check_health(self) -> None:
        """Ray calls this every second, which is also how often the other replicas need our metrics."""
        if self._listening is None or (self._listening.done() and self._listening.exception()):
            self._listening = asyncio.create_task(self._drain_at_stop())
        if self._several:
            self._post()
        if await self._application.broken_model() is not None:
            raise SeqdraftError("The model has stopped working, so this replica must be replaced.")

    async def _drain_at_stop(self) -> None:
        await self._board.wait_for_stop.remote()
        await self._application.drain(DRAIN_SECONDS)
        await self._board.drained.remote()

    def _post(self) -> Any:
        # A replica that replaces a dead one takes over its rank, so the labels stay few.
        return self._board.post.remote(serve.get_replica_context().rank.rank, self._application.snapshot())

    async def _everyone(self) -> Mapping[int, Snapshot]:
        return await asyncio.wait_for(self._post(), 10)
