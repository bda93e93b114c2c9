"""The HTTP interface: a plain ASGI application around one Generator. It knows nothing of Ray."""

import asyncio
import hmac
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from seqdraft.errors import InputError, OptionError, SeqdraftError
from seqdraft.generator import Generator
from seqdraft.serving.metrics import Metrics, Page, Snapshot
from seqdraft.serving.protocol import Completion, Refusal, choice, envelope, read_request, refusal_for, usage
from seqdraft.serving.work import Stepper, Work

log = logging.getLogger("seqdraft")

DISCONNECTED = 499  # never sent: the usual way to count a client that left
HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


@dataclass(frozen=True)
class Settings:
    name: str  # what clients call the model
    max_queue: int
    max_body_bytes: int
    api_key: str | None = field(default=None, repr=False)
    options: Mapping[str, Any] = field(default_factory=dict)  # for `generate`, unless a request says otherwise


class Reply:
    """One request's response: JSON, or server-sent events once the first has gone out."""

    def __init__(self, request: Request, send: Send) -> None:
        self.request, self._send = request, send
        self.arrived = time.perf_counter()
        self.streaming = False

    async def whole(self, body: bytes, kind: str, status: int = 200) -> None:
        await Response(body, status, HEADERS.get(status), kind)(self.request.scope, self.request.receive, self._send)

    async def json(self, value: object, status: int = 200) -> None:
        await self.whole(msgspec.json.encode(value), "application/json", status)

    async def events(self, *values: object, last: bool = False) -> None:
        if not self.streaming:
            self.streaming = True
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        data = [msgspec.json.encode(value) for value in values] + [b"[DONE]"] * last
        body = b"".join(b"data: %s\n\n" % each for each in data)
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})


class Application:
    """`replicas` gives every replica's metrics, where this is not the only one."""

    def __init__(
        self,
        generator: Generator,
        settings: Settings,
        replicas: Callable[[], Awaitable[Mapping[int, Snapshot]]] | None = None,
    ) -> None:
        self._generator, self._settings, self._replicas = generator, settings, replicas
        self._stepper = Stepper(generator)
        self._held = 0  # outputs of all the requests that were let in and are not yet answered
        self._card = {"id": settings.name, "object": "model", "created": int(time.time()), "owned_by": "seqdraft"}
        self.metrics = Metrics(
            running=lambda: sum(len(work.job.active) for work in self._stepper.works),
            queued=lambda: sum(len(work.job.waiting) for work in self._stepper.works),
        )
        self._routes = {
            "/v1/completions": ("POST", self._complete),
            "/v1/models": ("GET", lambda reply: reply.json({"object": "list", "data": [self._card]})),
            f"/v1/models/{settings.name}": ("GET", lambda reply: reply.json(self._card)),
            "/health": ("GET", lambda reply: reply.json({"status": "ok"})),
            "/metrics": ("GET", self._report),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        reply, status = Reply(Request(scope, receive), send), DISCONNECTED
        try:
            await self._route(reply.request)(reply)
            status = 200
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = _refusal(error)
            status = refusal.status
            await (reply.events(refusal.body, last=True) if reply.streaming else reply.json(refusal.body, status))
        finally:
            if scope["path"] == "/v1/completions":
                self.metrics.requests.labels(status).inc()

    def _route(self, request: Request) -> Callable[[Reply], Awaitable[None]]:
        path = request.scope["path"]
        if (key := self._settings.api_key) is not None and path != "/health":
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), key.encode()):
                raise Refusal(401, "invalid_api_key", "The API key is missing or wrong. Send it as a Bearer token.")
        if path not in self._routes:
            raise Refusal(404, "not_found", f"There is no {path:.100} here. Use: {', '.join(self._routes)}.")
        method, handler = self._routes[path]
        if request.method != method:
            raise Refusal(405, "wrong_method", f"{path} takes {method}, not {request.method}.")
        return handler

    async def _report(self, reply: Reply) -> None:
        snapshots = await self._replicas() if self._replicas else {0: self.metrics.snapshot()}
        await reply.whole(Page(snapshots).render(), CONTENT_TYPE_LATEST)

    async def _complete(self, reply: Reply) -> None:
        asked, name = read_request(await self._body(reply.request)), self._settings.name
        if asked.model not in (None, name):
            raise Refusal(404, "model_not_found", f"The model here is {name!r}, not {asked.model!r:.100}.", "model")
        prompts, options = asked.prompts(), asked.options(self._settings.options)
        with self._place_for(len(prompts) * (asked.n or 1)):
            work = await asyncio.to_thread(Work, self._generator, prompts, options, bool(asked.stream))
            self._stepper.start(work)
            # The body has been read, so the only message still to come is that the client has left.
            left = asyncio.ensure_future(reply.request.receive())
            left.add_done_callback(lambda _: work.cancel())
            try:
                await self._answer(asked, work, reply)
            finally:
                left.cancel()
                self._stepper.drop(work)

    async def _answer(self, asked: Completion, work: Work, reply: Reply) -> None:
        head, sent = envelope(self._settings.name), 0
        async for piece in work.pieces():
            if not sent:
                self.metrics.first_piece.observe(time.perf_counter() - reply.arrived)
            sent += len(piece)
            await reply.events(head | {"choices": [choice(piece, None)]})
        if work.job.cancelled:
            raise ClientDisconnect
        results = work.results()
        head |= {"lossy": True} if results[0].lossy else {}
        self.metrics.completed(work.prompt_tokens, results, time.perf_counter() - reply.arrived)
        choices = [choice(result.text[sent:], result.finish_reason, index) for index, result in enumerate(results)]
        answer, counts = head | {"choices": choices}, {"usage": usage(work.prompt_tokens, results)}
        if not asked.stream:
            await reply.json(answer | counts)
        elif asked.stream_options and asked.stream_options.include_usage:
            await reply.events(answer, head | {"choices": []} | counts, last=True)
        else:
            await reply.events(answer, last=True)

    async def _body(self, request: Request) -> bytes:
        body, most = bytearray(), self._settings.max_body_bytes
        async for chunk in request.stream():
            body += chunk
            if len(body) > most:
                raise Refusal(413, "body_too_large", f"The body is over {most:,} bytes. Send less in one request.")
        return bytes(body)

    @contextmanager
    def _place_for(self, outputs: int) -> Iterator[None]:
        most = self._settings.max_queue
        if outputs > most:
            message = f"This request asks for {outputs:,} outputs, and the queue holds {most:,}. Split it."
            raise Refusal(400, "too_many_outputs", message, "prompt")
        if self._held + outputs > most:
            raise Refusal(429, "queue_full", f"The queue is full: it holds {most:,} outputs. Try again shortly.")
        self._held += outputs
        try:
            yield
        finally:
            self._held -= outputs


def _refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, InputError | OptionError):
        return refusal_for(error)
    log.error("A request failed", exc_info=error)
    cause = str(error) if isinstance(error, SeqdraftError) else "The server's log has the cause."
    return Refusal(500, "generation_failed", f"Generation failed. {cause}")
