import socket
import threading
from contextlib import ExitStack

import pytest
import uvicorn

from scripts.check_serving import wait_until
from seqdraft.serving.app import Application, ServerConfig
from tests.serving.clients import Site


@pytest.fixture
def site(generator):
    """`site(max_queue=2)` is the application on the tiny T5, on a loopback port of this process and without Ray."""
    with ExitStack() as stack:

        def start(options=None, model=None, **settings):
            settings = {"name": "tiny", "max_queue": 64, "max_body_bytes": 20_000, "options": options or {}} | settings
            application = Application(model or generator("t5"), ServerConfig(**settings))
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            server = uvicorn.Server(uvicorn.Config(application, lifespan="off", log_config=None, loop="asyncio"))
            thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
            thread.start()
            stack.callback(thread.join, 10)
            stack.callback(setattr, server, "should_exit", True)
            wait_until(lambda: server.started)
            site = stack.enter_context(Site(listener.getsockname()[1], settings.get("api_key")))
            site.application = application
            return site

        yield start
