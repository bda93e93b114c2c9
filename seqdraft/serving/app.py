"""The HTTP interface: a plain ASGI application around one Generator. It knows nothing of Ray."""

import asyncio
import hmac
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from seqdraft.errors import InputError, OptionError, SeqdraftError
from seqdraft.generator import Generator, request_of
from seqdraft.runtime.request.stream import AsyncStream, Pieces, finished
from seqdraft.runtime.request.text import TextRequest
from seqdraft.serving.answers import DocumentAnswer, TextAnswer, outputs
from seqdraft.serving.audio import AudioQuestion, read_form
from seqdraft.serving.audio_answers import AudioAnswer
from seqdraft.serving.documents import Rewriting
from seqdraft.serving.logprobs import Logprobs
from seqdraft.serving.metrics import Metrics, Page, Snapshot
from seqdraft.serving.protocol import Question, body_limit
from seqdraft.serving.refusal import HEADERS, Refusal
from seqdraft.serving.service import service_for, stopping
from seqdraft.speech.transcript import Segment

log = logging.getLogger("seqdraft")

DISCONNECTED = 499  # never sent: the usual way to count a client that left
HEAD_START = 0.5  # seconds, at most, by which a request is given up here before Ray's proxy would give it up
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
AUDIO = {"/v1/audio/transcriptions": "transcribe", "/v1/audio/translations": "translate"}


@dataclass(frozen=True)
class ServerConfig:
    name: str  # what clients call the model
    max_queue: int
    max_body_bytes: int | None  # None for the usual limit
    api_key: str | None = field(default=None, repr=False)
    options: Mapping[str, Any] = field(default_factory=dict)  # for `generate`, unless a request says otherwise
    timeout: float = 0  # seconds for a request, or 0 for no limit


class Reply:
    """One request's response: JSON, or server-sent events once the first has gone out."""

    def __init__(self, request: HttpRequest, send: Send) -> None:
        self.request, self._send = request, send
        self.arrived = time.perf_counter()
        self.streaming = False

    async def whole(self, body: bytes, kind: str, status: int = 200, headers: Mapping[str, str] | None = None) -> None:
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
        body = b"".join(b"data: %s\n\n" % each for each in data)
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})


class Application:
    """`replicas` gives every replica's metrics, where this is not the only one."""

    def __init__(
        self,
        generator: Generator,
        config: ServerConfig,
        replicas: Callable[[], Awaitable[Mapping[int, Snapshot]]] | None = None,
    ) -> None:
        self._config, self._replicas = config, replicas
        self.service = service = service_for(generator, config.options, config.max_queue)
        self._card = {"id": config.name, "object": "model", "created": int(time.time()), "owned_by": "seqdraft"}
        self._card["seqdraft"] = service.description()
        self.metrics = Metrics(service.running, service.queued)
        self._most_bytes = body_limit(config.max_body_bytes, service.session.bundle.manifest)
        text = {COMPLETIONS: partial(self._complete, chat=False), CHAT: partial(self._complete, chat=True)}
        audio = {path: partial(self._listen, task=task) for path, task in AUDIO.items()}
        self._own = {"text": text, "speech": audio}[service.task]
        self._routes: dict[str, tuple[str, Callable[[Reply], Awaitable[None]]]] = {
            **{path: ("POST", handler) for path, handler in self._own.items()},
            "/v1/models": ("GET", lambda reply: reply.json({"object": "list", "data": [self._card]})),
            f"/v1/models/{config.name}": ("GET", lambda reply: reply.json(self._card)),
            "/health": ("GET", self._health),
            "/metrics": ("GET", self._report),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        reply, status = Reply(HttpRequest(scope, receive), send), DISCONNECTED
        try:
            await self._route(reply.request)(reply)
            status = 200
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = error if isinstance(error, Refusal) else self._failure(error)
            status = refusal.status
            await (reply.events(refusal.body, last=True) if reply.streaming else reply.json(refusal.body, status))
        finally:
            if scope["path"] in self._own:
                self.metrics.requests.labels(status).inc()

    def _route(self, request: HttpRequest) -> Callable[[Reply], Awaitable[None]]:
        path = request.scope["path"]
        if (key := self._config.api_key) is not None and path != "/health":
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), key.encode()):
                raise Refusal(401, "invalid_api_key", "The API key is missing or wrong. Send it as a Bearer token.")
        if path in (COMPLETIONS, CHAT, *AUDIO) and path not in self._own:
            reads = "speech, not text" if self.service.task == "speech" else "text, not speech"
            raise Refusal(400, "wrong_route", f"{self._config.name} reads {reads}. Use {' or '.join(self._own)}.")
        if path not in self._routes:
            raise Refusal(404, "not_found", f"There is no {path:.100} here. Use: {', '.join(self._routes)}.")
        method, handler = self._routes[path]
        if request.method != method:
            raise Refusal(405, "wrong_method", f"{path} takes {method}, not {request.method}.")
        return handler

    async def _report(self, reply: Reply) -> None:
        snapshots = await self._replicas() if self._replicas else {0: self.metrics.snapshot()}
        await reply.whole(Page(snapshots).render(), CONTENT_TYPE_LATEST)

    async def _health(self, reply: Reply) -> None:
        if self.service.stopping:
            raise stopping()
        if not await self.service.works():
            raise Refusal(503, "model_failed", "The model has stopped working. The server's log has the cause.")
        await reply.json({"status": "ok"})

    async def _complete(self, reply: Reply, chat: bool) -> None:
        question = Question(b"".join([chunk async for chunk in self._body(reply.request)]), chat)
        await self._attend(question.model, question.outputs, partial(self._answer, question), reply)

    async def _listen(self, reply: Reply, task: str) -> None:
        form = await read_form(reply.request.headers, self._body(reply.request))
        try:
            question = AudioQuestion(form, task)
            await self._attend(question.model, 1, partial(self._transcribe, question), reply)
        finally:
            await form.close()

    async def _transcribe(self, question: AudioQuestion, reply: Reply) -> None:
        answer = AudioAnswer(question, self.service.session)

        async def tell(segment: Segment) -> None:
            if not reply.streaming:
                self.metrics.first_piece.observe(time.perf_counter() - reply.arrived)
            await reply.events(answer.delta(segment))

        result = await question.transcript(self.service.generator, self._config.options, self.service.threads, tell)
        self.metrics.completed(0, [result], time.perf_counter() - reply.arrived)
        if question.stream:
            await reply.events(answer.done(result), last=True)
        else:
            await reply.whole(*answer.whole(result), headers=answer.headers(result))

    async def _attend(
        self, model: str | None, outputs: int, answer: Callable[[Reply], Awaitable[None]], reply: Reply
    ) -> None:
        """Answer, unless the queue is full, or the client leaves, or time runs out."""
        if model not in (None, name := self._config.name):
            raise Refusal(404, "model_not_found", f"The model here is {name!r}, not {model!r:.100}.", "model")
        with self.service.place_for(outputs):
            # The body has been read, so the only message still to come is that the client has left.
            rivals = answer(reply), reply.request.receive(), self.service.out_of_time.wait()
            answered, left, stopped = tasks = [asyncio.ensure_future(each) for each in rivals]
            try:
                # Ray's proxy has the same limit. But a client's header can turn that off, and its 408 invites a retry.
                seconds = self._config.timeout - min(HEAD_START, self._config.timeout / 10)
                await asyncio.wait(tasks, timeout=seconds or None, return_when=asyncio.FIRST_COMPLETED)
                if answered.done():
                    if self.service.stopping:  # the answer has left the proxy only once its connection is done with
                        await asyncio.wait([left, stopped], timeout=1, return_when=asyncio.FIRST_COMPLETED)
                    answered.result()
                    return
                late = Refusal(
                    408, "timeout", f"There was no answer in {self._config.timeout:g} seconds. Ask for less."
                )
                raise ClientDisconnect() if left.done() else stopping() if stopped.done() else late
            finally:
                for task in tasks:
                    task.cancel()

    async def _answer(self, question: Question, reply: Reply) -> None:
        session, wanted = self.service.session, question.alternatives
        options = question.options(self._config.options, session.bundle.manifest)
        if question.document:
            await self._rewrite(question, options, reply)
            return
        logprobs = None if wanted is None else Logprobs(session.text, wanted, question.chat)
        observer = logprobs.observe if logprobs and wanted else None
        try:
            request = await asyncio.to_thread(request_of, self.service.generator, question.prompts, options, observer)
            stream = AsyncStream(Pieces(request, request.results)) if question.stream else None
        except (InputError, OptionError) as error:
            raise question.refusal(error) from error
        answer = TextAnswer(self._config.name, question, request, logprobs)
        with self.service.counting(request.job):
            await (self._stream(stream, answer, reply) if stream else self._whole(request, answer, reply))

    async def _rewrite(self, question: Question, options: Mapping[str, Any], reply: Reply) -> None:
        rewrites = await (work := Rewriting(self.service, question, options)).run()
        answer = DocumentAnswer(self._config.name, question, rewrites, work.ignored)
        self.metrics.completed(answer.prompt_tokens, answer.results, time.perf_counter() - reply.arrived)
        await reply.json(answer.whole())

    async def _whole(self, request: TextRequest, answer: TextAnswer, reply: Reply) -> None:
        await finished(self.service.session.scheduler, request.job)
        results = request.results()
        self.metrics.completed(answer.prompt_tokens, outputs(results), time.perf_counter() - reply.arrived)
        await reply.json(answer.whole(results))

    async def _stream(self, stream: AsyncStream, answer: TextAnswer, reply: Reply) -> None:
        if opening := answer.opening():
            await reply.events(opening)
        async for piece in stream:
            if chunk := answer.chunk(piece):
                if not reply.streaming:
                    self.metrics.first_piece.observe(time.perf_counter() - reply.arrived)
                await reply.events(chunk)
        assert stream.result is not None
        self.metrics.completed(answer.prompt_tokens, [stream.result], time.perf_counter() - reply.arrived)
        await reply.events(*answer.last_chunks(stream.result), last=True)

    async def _body(self, request: HttpRequest) -> AsyncGenerator[bytes, None]:
        """One that states too great a length is refused unread."""
        size, most, stated = 0, self._most_bytes, request.headers.get("content-length", "")
        refusal = Refusal(413, "body_too_large", f"The body is over {most:,} bytes. Send less in one request.")
        if stated.isdecimal() and float(stated) > most:
            raise refusal
        async for chunk in request.stream():
            if (size := size + len(chunk)) > most:
                raise refusal
            yield chunk

    def _failure(self, error: Exception) -> Refusal:
        log.error("A request failed", exc_info=error)
        self.service.suspect = True
        cause = str(error) if isinstance(error, SeqdraftError) else "The server's log has the cause."
        return Refusal(500, "generation_failed", f"Generation failed. {cause}")
