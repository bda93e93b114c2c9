"""Calls in both directions between the server and one of its replicas, over a socket pair that only they hold."""

import asyncio
import pickle
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from itertools import count
from typing import Any, Self

from seqdraft.errors import SeqdraftError

Handlers = Mapping[str, Callable[..., Awaitable[Any]]]

LENGTH_BYTES = 8  # before each message


class ChannelError(SeqdraftError):
    """The other process has gone, or its handler raised."""


class Channel:
    """Calls may overlap. A message is a call's number, the handler's name or None for an outcome, and a value."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._numbers = count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}

    @classmethod
    async def open(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_connection(sock=end))

    async def call(self, name: str, *arguments: Any) -> Any:
        if self._writer.is_closing():
            raise ChannelError("The other process has gone.")
        self._waiting[number := next(self._numbers)] = outcome = asyncio.get_running_loop().create_future()
        try:
            self._write(number, name, arguments)
            if isinstance(value := await outcome, ChannelError):
                raise value
            return value
        finally:
            del self._waiting[number]

    async def serve(self, handlers: Handlers) -> None:
        """Answer the other side's calls and take in its answers, until it has gone."""
        answering: set[asyncio.Task[None]] = set()
        try:
            with suppress(asyncio.IncompleteReadError, OSError):
                while True:
                    size = int.from_bytes(await self._reader.readexactly(LENGTH_BYTES))
                    number, name, value = pickle.loads(await self._reader.readexactly(size))
                    if name is None:
                        self._settle(number, value)
                    else:
                        answering.add(task := asyncio.create_task(self._answer(number, handlers[name], value)))
                        task.add_done_callback(answering.discard)
        finally:
            self._writer.close()
            for task in answering:
                task.cancel()
            for number in self._waiting:
                self._settle(number, ChannelError("The other process has gone."))

    async def _answer(self, number: int, handler: Callable[..., Awaitable[Any]], arguments: tuple[Any, ...]) -> None:
        try:
            value = await handler(*arguments)
        except Exception as error:
            value = ChannelError(repr(error))
        self._write(number, None, value)

    def _settle(self, number: int, value: Any) -> None:
        if (outcome := self._waiting.get(number)) and not outcome.done():  # or else its caller was cancelled
            outcome.set_result(value)

    def _write(self, number: int, name: str | None, value: Any) -> None:
        if not self._writer.is_closing():
            message = pickle.dumps((number, name, value))
            self._writer.write(len(message).to_bytes(LENGTH_BYTES) + message)
