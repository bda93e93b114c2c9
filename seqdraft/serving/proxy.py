"""What a private instance's HTTP proxy does before Ray sees a request. Ray loads it from the environment."""

import os

from starlette.datastructures import MutableHeaders
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from seqdraft.serving.refusal import HEADERS

LIMIT_VARIABLE = "SEQDRAFT_MAX_BODY_BYTES"
# With these, a client could turn off the timeout, or leave work running after it has gone.
OVERRIDES = (b"x-request-timeout-seconds", b"x-request-disconnect-disabled")


def environment(max_body_bytes: int) -> dict[str, str]:
    return {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": f"{__name__}.middleware", LIMIT_VARIABLE: str(max_body_bytes)}


def middleware() -> list[Middleware]:
    return [Middleware(Limits, most=int(os.environ[LIMIT_VARIABLE]))]


class Limits:
    """Ray would buffer a body of any size. It gets just enough of a large one for the replica to refuse it."""

    def __init__(self, app: ASGIApp, most: int) -> None:
        self._app, self._most = app, most

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def bounded() -> Message:
            nonlocal size
            while (message := await receive())["type"] == "http.request" and size > self._most:
                pass
            size += len(message.get("body", b""))
            return message

        async def marked(message: Message) -> None:
            """Ray answers 408 itself for a request that has waited too long for a replica."""
            if message["type"] == "http.response.start" and message["status"] == 408:
                MutableHeaders(scope=message).update(HEADERS[408])
            await send(message)

        headers = [header for header in scope.get("headers", ()) if header[0].lower() not in OVERRIDES]
        await self._app({**scope, "headers": headers}, bounded, marked)
