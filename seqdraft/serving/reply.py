"""One request's body and its response."""

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping

import msgspec
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Send

from seqdraft.serving.config import ServerConfig
from seqdraft.serving.refusal import HEADERS, Refusal, too_late


class Reply:
    """JSON, or server-sent events once the first has gone out."""

    def __init__(self, request: HttpRequest, send: Send, config: ServerConfig) -> None:
        self.request, self._send, self._config = request, send, config
        self.arrived = time.perf_counter()
        self.streaming = self.ending = False  # the first event, and the response's last part, have been handed over

    def seconds_left(self) -> float | None:
        config = self._config
        return self.arrived + config.timeout - config.head_start - time.perf_counter() if config.timeout else None

    async def body(self, most: int) -> AsyncGenerator[bytes, None]:
        """The request's. One that states a length of over `most` bytes is refused unread."""
        size, stated, chunks = 0, self.request.headers.get("content-length", ""), self.request.stream()
        refusal = Refusal(413, "body_too_large", f"The body is over {most:,} bytes. Send less in one request.")
        if stated.isdecimal() and float(stated) > most:
            raise refusal
        while True:
            try:
                async with asyncio.timeout(self.seconds_left()):
                    chunk = await anext(chunks, None)
            except TimeoutError:
                raise too_late(self._config.timeout) from None
            if chunk is None:
                return
            if (size := size + len(chunk)) > most:
                raise refusal
            yield chunk

    async def whole(self, body: bytes, kind: str, status: int = 200, headers: Mapping[str, str] | None = None) -> None:
        self.ending = True
        response = Response(body, status, headers or HEADERS.get(status), kind)
        await response(self.request.scope, self.request.receive, self._send)

    async def json(self, value: object, status: int = 200) -> None:
        await self.whole(msgspec.json.encode(value), "application/json", status)

    async def events(self, *values: object, last: bool = False) -> None:
        if not self.streaming:
            self.streaming = True
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        data = [msgspec.json.encode(value) for value in values] + [b"[DONE]"] * last
        body, self.ending = b"".join(b"data: %s\n\n" % each for each in data), last
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})

    async def refuse(self, refusal: Refusal) -> None:
        if not self.ending:
            await (self.events(refusal.body, last=True) if self.streaming else self.json(refusal.body, refusal.status))
