"""The HTTP interface: a plain ASGI application that checks the key, and routes each request to its model."""

import asyncio
import hmac
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from seqdraft.bundle.manifest import Task
from seqdraft.errors import SeqdraftError
from seqdraft.serving.audio import AudioQuestion, read_form
from seqdraft.serving.audio_answers import WARNING_HEADER
from seqdraft.serving.config import SPARE, ServerConfig
from seqdraft.serving.endpoint import Endpoint
from seqdraft.serving.metrics import Metrics, Page, Snapshot
from seqdraft.serving.openapi import document
from seqdraft.serving.parameters import decode_body
from seqdraft.serving.protocol import AUDIO, CHAT_ROUTE, ROUTES, Question
from seqdraft.serving.refusal import Refusal, stopping
from seqdraft.serving.reply import Reply

log = logging.getLogger("seqdraft")

DISCONNECTED = 499  # never sent: the usual way to count a client that left
CHECK_SECONDS = 1  # between looks at whether the models still work


class Exchange(Reply):
    endpoint: Endpoint | None = None  # the model that the request is for, once that is known


class Application:
    """`replicas` gives every replica's metrics, where this is not the only one."""

    def __init__(
        self,
        endpoints: Sequence[Endpoint],
        config: ServerConfig,
        replicas: Callable[[], Awaitable[Mapping[int, Snapshot]]] | None = None,
    ) -> None:
        self.endpoints = {endpoint.name: endpoint for endpoint in endpoints}
        self._config, self._replicas = config, replicas
        self._services = [endpoint.service for endpoint in endpoints]
        self._readers: dict[str, list[Endpoint]] = {  # by route: the models that read what the route is sent
            path: [each for each in endpoints if each.service.task == task] for path, task in ROUTES.items()
        }
        self._unassigned = Metrics(lambda: 0, lambda: 0)  # of requests that were refused before a model was chosen
        self._uploads = 0  # requests whose bodies are being read
        cards = [endpoint.card for endpoint in endpoints]
        self._routes: dict[str, tuple[str, Callable[[Exchange], Awaitable[None]]]] = {
            **{
                path: ("POST", partial(self._listen if path in AUDIO else self._complete, path))
                for path, readers in self._readers.items()
                if readers
            },
            "/v1/models": ("GET", partial(Reply.json, value={"object": "list", "data": cards})),
            **{f"/v1/models/{card['id']}": ("GET", partial(Reply.json, value=card)) for card in cards},
            "/health": ("GET", self._health),
            "/metrics": ("GET", self._report),
            "/openapi.json": ("GET", self._describe),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        path = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))  # where another app has mounted this
        exchange, status = Exchange(HttpRequest(scope, receive), send, self._config), DISCONNECTED
        if len(readers := self._readers.get(path, [])) == 1:
            exchange.endpoint = readers[0]
        try:
            await self._route(path, exchange.request)(exchange)
            status = 200
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = error if isinstance(error, Refusal) else _failure(error, exchange.endpoint)
            status = refusal.status
            await exchange.refuse(refusal)
        finally:
            if readers:
                (exchange.endpoint.metrics if exchange.endpoint else self._unassigned).requests.labels(status).inc()

    def snapshot(self) -> Snapshot:
        unassigned = [family for family in self._unassigned.families() if family.name == "seqdraft_requests"]
        return {name: endpoint.metrics.families() for name, endpoint in self.endpoints.items()} | {"": unassigned}

    async def broken_model(self) -> str | None:
        """The name of one that has stopped working."""
        for name, endpoint in self.endpoints.items():
            if not await endpoint.service.works():
                return name
        return None

    async def supervise(self, ready: Callable[[], object]) -> None:
        """Raise once a model has stopped working."""
        ready()
        while (name := await self.broken_model()) is None:
            await asyncio.sleep(CHECK_SECONDS)
        raise SeqdraftError(f"{name} has stopped working. The log above has the cause. Start the server again.")

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, and give those under way this long."""
        await asyncio.gather(*(service.drain(seconds) for service in self._services))

    def _route(self, path: str, request: HttpRequest) -> Callable[[Exchange], Awaitable[None]]:
        if (key := self._config.api_key) is not None and path != "/health":
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), key.encode()):
                raise Refusal(401, "invalid_api_key", "The API key is missing or wrong. Send it as a Bearer token.")
        if path in ROUTES and path not in self._routes:
            raise _wrong_route(next(iter(self.endpoints.values())), ROUTES[path])
        if path not in self._routes:
            raise Refusal(404, "not_found", f"There is no {path:.100} here. Use: {', '.join(self._routes)}.")
        method, handler = self._routes[path]
        if request.method != method:
            raise Refusal(405, "wrong_method", f"{path} takes {method}, not {request.method}.")
        return handler

    def _choose(self, path: str, name: object, exchange: Exchange) -> Endpoint:
        """A request need not name its model if only one reads what its route is sent."""
        readers = self._readers[path]
        names = ", ".join(repr(endpoint.name) for endpoint in readers)
        if not isinstance(name, str):  # if it is given at all, the check of its type comes with the other parameters'
            if len(readers) > 1:
                raise Refusal(
                    400, "invalid_value", f"Several models are served. Set model to one of: {names}.", "model"
                )
            return readers[0]
        if name not in self.endpoints:
            raise Refusal(404, "model_not_found", f"There is no model {name!r:.100} here. Use: {names}.", "model")
        exchange.endpoint = endpoint = self.endpoints[name]
        if endpoint not in readers:
            raise _wrong_route(endpoint, ROUTES[path])
        return endpoint

    async def _complete(self, path: str, exchange: Exchange) -> None:
        with self._uploading():
            body = b"".join([chunk async for chunk in exchange.body(self._config.body_limit("text"))])
        fields = decode_body(body)
        await self._choose(path, fields.get("model"), exchange).complete(Question(fields, path == CHAT_ROUTE), exchange)

    async def _listen(self, path: str, exchange: Exchange) -> None:
        with self._uploading():
            form = await read_form(exchange.request.headers, exchange.body(self._config.body_limit("speech")))
        try:
            endpoint = self._choose(path, form.get("model") or None, exchange)
            await endpoint.transcribe(AudioQuestion(form, AUDIO[path]), exchange)
        finally:
            await form.close()

    @contextmanager
    def _uploading(self) -> Iterator[None]:
        """A request joins its model's queue only once its body is read. This bounds the bodies that are held before."""
        if self._uploads >= self._config.max_queue * len(self.endpoints) + SPARE:
            raise Refusal(429, "queue_full", "Too many requests are being uploaded. Try again shortly.")
        self._uploads += 1
        try:
            yield
        finally:
            self._uploads -= 1

    async def _report(self, reply: Reply) -> None:
        snapshots = await self._replicas() if self._replicas else {0: self.snapshot()}
        await reply.whole(Page(snapshots).render(), CONTENT_TYPE_LATEST)

    async def _health(self, reply: Reply) -> None:
        if any(service.stopping for service in self._services):
            raise stopping()
        if await self.broken_model() is not None:
            raise Refusal(503, "model_failed", "A model has stopped working. The server's log has the cause.")
        await reply.json({"status": "ok"})

    async def _describe(self, reply: Reply) -> None:
        names = {path: [endpoint.name for endpoint in readers] for path, readers in self._readers.items() if readers}
        keyed = self._config.api_key is not None
        await reply.json(document(names, keyed, reply.request.scope.get("root_path", "")))


def with_cors(application: ASGIApp, config: ServerConfig) -> ASGIApp:
    """A browser's preflight carries no key, so it is answered outside the application."""
    if not config.cors_origins:
        return application
    exposed = ("retry-after", "x-should-retry", WARNING_HEADER)
    return CORSMiddleware(application, tuple(config.cors_origins), ("GET", "POST"), ("*",), expose_headers=exposed)


def for_named_origins(application: ASGIApp, config: ServerConfig) -> ASGIApp:
    """CORS stops a page from reading an answer, but not from sending a request. With no key, refuse the request too."""
    application = with_cors(application, config)
    if config.api_key is not None or "*" in config.cors_origins:
        return application

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        origin = HttpRequest(scope).headers.get("origin") if scope["type"] == "http" else None
        if origin is None or origin in config.cors_origins:
            return await application(scope, receive, send)
        message = f"Pages from {origin!r:.100} may not call this server. Start it with --cors-origin, or with a key."
        await JSONResponse(Refusal(403, "origin_not_allowed", message).body, 403)(scope, receive, send)

    return guarded


def _wrong_route(endpoint: Endpoint, sent: Task) -> Refusal:
    own = " or ".join(path for path, task in ROUTES.items() if task == endpoint.service.task)
    return Refusal(400, "wrong_route", f"{endpoint.name} reads {endpoint.service.task}, not {sent}. Use {own}.")


def _failure(error: Exception, endpoint: Endpoint | None) -> Refusal:
    log.error("A request failed", exc_info=error)
    if endpoint:
        endpoint.service.suspect = True
    cause = str(error) if isinstance(error, SeqdraftError) else "The server's log has the cause."
    return Refusal(500, "generation_failed", f"Generation failed. {cause}")
