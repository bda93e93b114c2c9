"""Running an application on uvicorn, until a signal stops it or its model fails."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import uvicorn
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from seqdraft.serving.app import for_named_origins
from seqdraft.serving.config import DRAIN_SECONDS, ServerConfig
from seqdraft.serving.service import first_of
from seqdraft.serving.stops import handling_stops

KEEP_ALIVE_SECONDS = 90  # longer than a load balancer's, which would otherwise reuse a connection as it closes
FIRST_REQUEST_SECONDS = 90  # for a new connection to send its first request's headers
FLUSH_SECONDS = 1  # for the last answers to reach their clients


class Backend(Protocol):
    """The models in this process, or the replicas that hold them."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None: ...

    async def supervise(self, ready: Callable[[], object]) -> None:
        """Call `ready` once requests can be answered. Raise when they no longer can, and never return."""

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, and give those under way this long."""


class HttpProtocol(H11Protocol):
    """h11, which bounds the size of headers, with a timeout before the first request. uvicorn has only one after it."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._first_request = self.loop.call_later(FIRST_REQUEST_SECONDS, self._close_if_unused)

    def _close_if_unused(self) -> None:
        if self.cycle is None:
            self.transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._first_request.cancel()
        super().connection_lost(exc)


class HttpServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, announce: Callable[[], None]) -> None:
        super().__init__(config)
        self._announce = announce

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """uvicorn would close the port at a signal. Ours stays open, to tell clients to send their requests again."""
        return nullcontext()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._announce()


async def listen(backend: Backend, config: ServerConfig, host: str, port: int, announce: Callable[[], None]) -> None:
    """A first signal lets the requests under way finish, and a second gives them up."""
    settings = uvicorn.Config(
        for_named_origins(backend, config),
        host,
        port,
        interface="asgi3",
        http=HttpProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=FLUSH_SECONDS,
    )
    server, loop = HttpServer(settings, announce), asyncio.get_running_loop()
    signals, ready = asyncio.Semaphore(0), loop.create_future()
    with handling_stops(lambda: loop.call_soon_threadsafe(signals.release)):
        supervising = asyncio.create_task(backend.supervise(lambda: ready.set_result(None)))
        stopped = asyncio.create_task(signals.acquire())
        try:
            await first_of(ready, supervising, stopped)
            if ready.done():
                serving = asyncio.create_task(server.serve())
                await first_of(serving, supervising, stopped)
                await first_of(*map(asyncio.create_task, (backend.drain(DRAIN_SECONDS), signals.acquire())))
                await backend.drain(0)
                server.should_exit = True
                await serving
            if supervising.done():
                supervising.result()
        finally:
            supervising.cancel()
            await asyncio.wait([supervising])
