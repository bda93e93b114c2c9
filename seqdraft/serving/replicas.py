"""Several replicas on one machine. The first process has the port, and relays each request's ASGI messages."""

import asyncio
import logging
import multiprocessing
import os
import signal
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from starlette.requests import Request as HttpRequest
from starlette.types import Message, Receive, Scope, Send

from seqdraft.errors import Part, SeqdraftError
from seqdraft.serving.app import CHECK_SECONDS, Application
from seqdraft.serving.channel import Channel, ChannelError, Handlers
from seqdraft.serving.config import ServerConfig
from seqdraft.serving.endpoint import open_endpoints
from seqdraft.serving.metrics import Snapshot
from seqdraft.serving.placement import Placement
from seqdraft.serving.refusal import Refusal, stopping
from seqdraft.serving.reply import Reply
from seqdraft.serving.stops import SIGNALS

log = logging.getLogger("seqdraft")

SCOPE = ("type", "method", "path", "root_path", "query_string", "headers")  # all that the application reads
HUNG_SECONDS = 30  # without an answer, after which a replica is replaced
SCRAPE_SECONDS = 5  # for a replica's metrics, after which the page goes without them
RETRY_SECONDS = 5  # before another try, where a replacement could not start


class Replicas:
    """Gives each request to the replica that has the fewest, and replaces a replica that dies or hangs."""

    def __init__(self, placements: Sequence[Placement], options: Mapping[str, Any], config: ServerConfig) -> None:
        self._placements, self._options, self._config = placements, options, config
        self._ready: dict[int, Channel] = {}  # by rank, with the replica that was least recently chosen first
        self._load = [0] * len(placements)  # requests under way
        self._requests: dict[int, tuple[Receive, Send]] = {}
        self._numbers = count()
        self._started = self._stopping = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = Reply(HttpRequest(scope, receive), send, self._config)
        if not self._ready:
            restarting = Refusal(503, "no_replica", "The replicas are starting again. Send the request again shortly.")
            await reply.refuse(stopping() if self._stopping else restarting)
            return

        async def relay(message: Message) -> None:
            reply.streaming = True
            reply.ending = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        rank, number = min(self._ready, key=self._load.__getitem__), next(self._numbers)
        self._ready[rank] = channel = self._ready.pop(rank)
        self._requests[number] = receive, relay
        self._load[rank] += 1
        try:
            await channel.call("request", number, {name: scope[name] for name in SCOPE})
        except ChannelError:
            await reply.refuse(Refusal(500, "replica_died", "The replica died. Send the request again."))
        finally:
            self._load[rank] -= 1
            del self._requests[number]

    async def supervise(self, ready: Callable[[], object]) -> None:
        """Raise if a replica cannot start the first time."""

        def joined() -> None:
            if not self._started and len(self._ready) == len(self._placements):
                self._started = True
                ready()

        keepers = [asyncio.create_task(self._keep(rank, joined)) for rank in range(len(self._placements))]
        try:
            await asyncio.gather(*keepers)
        finally:
            for keeper in keepers:
                keeper.cancel()
            await asyncio.wait(keepers)

    async def drain(self, seconds: float) -> None:
        self._stopping = True
        await self._ask_all("drain", seconds, patience=seconds + CHECK_SECONDS / 2)

    async def _keep(self, rank: int, joined: Callable[[], None]) -> None:
        while not self._stopping:
            try:
                await self._run(rank, joined)
                log.warning("Replica %d has stopped working, and is being replaced.", rank)
            except SeqdraftError as error:
                if not self._started:
                    raise
                log.warning("Replica %d could not start again. %s", rank, error)
                await asyncio.sleep(RETRY_SECONDS)

    async def _run(self, rank: int, joined: Callable[[], None]) -> None:
        """One process, from its start to its end."""
        ours, theirs = socket.socketpair()
        arguments = theirs, self._placements[rank], self._options, self._config, log.getEffectiveLevel()
        process = multiprocessing.get_context("spawn").Process(target=_replica, args=arguments)
        with theirs:
            process.start()
        try:
            channel = await Channel.open(ours)
            handlers: Handlers = {"receive": self._receive, "send": self._send, "snapshots": self._snapshots}
            serving = asyncio.create_task(channel.serve(handlers))
            try:
                failure: tuple[Part, ...] = await channel.call("failure")
            except ChannelError:
                failure = ("A replica died while it loaded the model, probably for lack of memory. Use fewer.",)
            if failure:
                raise SeqdraftError(*failure)
            self._ready[rank] = channel
            joined()
            with suppress(ChannelError, TimeoutError):
                while await asyncio.wait_for(channel.call("broken_model"), HUNG_SECONDS) is None:
                    await asyncio.wait([serving], timeout=CHECK_SECONDS)
        finally:
            self._ready.pop(rank, None)
            process.kill()  # it holds nothing that needs saving
            await asyncio.to_thread(process.join)

    async def _receive(self, number: int) -> Message:
        return await self._requests[number][0]() if number in self._requests else {"type": "http.disconnect"}

    async def _send(self, number: int, message: Message) -> None:
        if number in self._requests:
            await self._requests[number][1](message)

    async def _snapshots(self) -> dict[int, Snapshot]:
        return await self._ask_all("snapshot", patience=SCRAPE_SECONDS)

    async def _ask_all(self, name: str, *arguments: Any, patience: float) -> dict[int, Any]:
        """By rank, the answers of the replicas that give one in time."""
        calls = {rank: asyncio.wait_for(each.call(name, *arguments), patience) for rank, each in self._ready.items()}
        answers = await asyncio.gather(*calls.values(), return_exceptions=True)
        return {rank: each for rank, each in zip(calls, answers, strict=True) if not isinstance(each, BaseException)}


def _replica(
    end: socket.socket, placement: Placement, options: Mapping[str, Any], config: ServerConfig, level: int
) -> None:
    """A replica's process. It ends when the server kills it, or when the server has gone."""
    for number in SIGNALS:  # Ctrl-C and systemd signal every process at once, and the server drains first
        signal.signal(number, signal.SIG_IGN)
    if placement.gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = placement.gpu
    log.addHandler(logging.StreamHandler())
    log.setLevel(level)
    asyncio.run(_answer_server(end, placement, options, config))


async def _answer_server(
    end: socket.socket, placement: Placement, options: Mapping[str, Any], config: ServerConfig
) -> None:
    channel, parts = await Channel.open(end), tuple[Part, ...]()

    async def failure() -> tuple[Part, ...]:
        return parts

    async def request(number: int, scope: Scope) -> None:
        await application(scope, partial(channel.call, "receive", number), partial(channel.call, "send", number))

    async def snapshot() -> Snapshot:
        return application.snapshot()

    try:
        endpoints = open_endpoints(placement.models, options, config)
    except Exception as error:
        log.debug("A replica could not start", exc_info=error)
        endpoints = []
        parts = error.parts if isinstance(error, SeqdraftError) else (f"A replica could not start: {error!r}",)
    application = Application(endpoints, config, partial(channel.call, "snapshots"))
    own: Handlers = {"failure": failure, "request": request, "snapshot": snapshot}
    await channel.serve({**own, "drain": application.drain, "broken_model": application.broken_model})
