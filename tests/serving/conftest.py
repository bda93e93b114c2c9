import socket
import threading
from contextlib import ExitStack

import pytest
import uvicorn

from scripts.check_serving import wait_until
from seqdraft.serving.app import Application
from seqdraft.serving.config import ServerConfig
from seqdraft.serving.endpoint import Endpoint
from tests.serving.clients import Site


@pytest.fixture
def hosted():
    """`hosted(application)` runs it on a loopback port of this process."""
    with ExitStack() as stack:

        def start(application, key=None, **settings):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer would take 40 ms more
            server = uvicorn.Server(
                uvicorn.Config(application, lifespan="off", log_config=None, loop="asyncio", **settings)
            )
            thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
            thread.start()
            stack.callback(thread.join, 10)
            stack.callback(setattr, server, "should_exit", True)
            wait_until(lambda: server.started)
            return stack.enter_context(Site(listener.getsockname()[1], key))

        yield start


@pytest.fixture
def site(generator, hosted):
    """`site(max_queue=2)` is the application on the tiny T5, which is not warmed up."""

    def start(options=None, model=None, name="tiny", **settings):
        config = ServerConfig(**{"max_queue": 64, "max_body_bytes": 20_000} | settings)
        endpoint = Endpoint(name, model or generator("t5"), options or {}, config)
        site = hosted(application := Application([endpoint], config), config.api_key)
        site.application, site.service = application, endpoint.service
        return site

    return start
