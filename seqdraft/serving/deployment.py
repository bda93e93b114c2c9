"""The application on Ray Serve, which runs the replicas, routes requests to them and replaces those that die."""

import asyncio
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import ray
from ray import serve
from ray.serve.config import BackpressureConfig

from seqdraft.errors import OptionError, SeqdraftError
from seqdraft.generator import session_of
from seqdraft.serving.app import Application, Settings
from seqdraft.serving.instance import is_private
from seqdraft.serving.metrics import Snapshot
from seqdraft.serving.work import Work
from seqdraft.serving.workers import Model, place

NAME = "seqdraft"
SPARE = 64  # requests past the queue's bound that a replica takes: refusals, health checks and scrapes
DRAIN_SECONDS = 8  # for requests under way at a stop; Docker kills a container after ten
LOGGING = {"log_level": "WARNING", "enable_access_log": False}


class Board:
    """Each replica's latest metrics. A scrape reaches one replica, and has to report them all."""

    def __init__(self) -> None:
        self._snapshots: dict[int, Snapshot] = {}

    def post(self, replica: int, snapshot: Snapshot) -> None:
        self._snapshots[replica] = snapshot

    def read(self) -> dict[int, Snapshot]:
        return self._snapshots


class Replica:
    def __init__(self, model: Model, settings: Settings, board: Any, private: bool) -> None:
        if private:
            _listen_on_loopback()
        generator = model.open()
        if rows := settings.options.get("batch_size"):  # each request is a call of its own, so cap them together
            session_of(generator).limit_rows(max(rows, settings.options.get("num_beams") or 1))
        generator.warmup(drafter=settings.options.get("drafter", "auto"))
        try:  # a flag that would fail every request should stop the start
            Work(generator, ["a"], settings.options)
        except OptionError as error:
            if not any(name in str(error) for name in {"src_lang", "tgt_lang"} - settings.options.keys()):
                raise  # only the languages may be left for each request to name
        self._board = board
        self._application = Application(generator, settings, self._everyone if board else None)

    def __serve_build_asgi_app__(self) -> Application:
        return self._application

    async def check_health(self) -> None:
        """Ray calls this every second, which is also how often the other replicas need our metrics."""
        if self._board:
            self._post()

    def _post(self) -> None:
        # A replica that replaces a dead one takes over its rank, so the labels stay few.
        self._board.post.remote(serve.get_replica_context().rank.rank, self._application.metrics.snapshot())

    async def _everyone(self) -> Mapping[int, Snapshot]:
        self._post()
        return await asyncio.wait_for(self._board.read.remote(), 10)


@contextmanager
def deployed(
    model: Model, settings: Settings, *, host: str, port: int, replicas: int, gpus: float | None, timeout: float
) -> Iterator[None]:
    """Serve on the Ray instance that this process has joined, for the length of the block."""
    model, resources = place(model, replicas, gpus)
    deployment = serve.deployment(
        serve.ingress()(Replica),
        num_replicas=replicas,
        ray_actor_options=resources,
        max_ongoing_requests=settings.max_queue + SPARE,
        max_queued_requests=settings.max_queue,  # at the proxy, where requests wait while no replica is up
        backpressure_config=BackpressureConfig(status_code=429, retry_after_s=1),
        health_check_period_s=1,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        max_constructor_retry_count=1,
        logging_config=LOGGING,
    )
    board = ray.remote(num_cpus=0, max_restarts=-1)(Board).remote() if replicas > 1 else None
    with _proxy({"host": host, "port": port, "request_timeout_s": timeout or None}):
        try:
            serve.run(deployment.bind(model, settings, board, is_private()), name=NAME)
        except RuntimeError as error:
            # A constructor's error reaches us only as a traceback's text, in the deployment's status.
            status = serve.status().applications.get(NAME)
            report = "\n".join(each.message for each in status.deployments.values()) if status else ""
            ours = re.findall(r"seqdraft\.errors\.\w+: (.+)", report)
            raise SeqdraftError(ours[-1] if ours else f"The replicas could not start. {error}") from error
        yield


@contextmanager
def _proxy(http: dict[str, Any]) -> Iterator[None]:
    """Start Serve, or join the one that a cluster has. Afterwards remove only what was ours."""
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    running = serve.context._get_global_client(raise_if_no_controller_running=False)
    if running is None:
        try:
            serve.start("HeadOnly", http, logging_config=LOGGING)
        except (ray.exceptions.RayError, TimeoutError) as error:
            serve.shutdown()
            raise SeqdraftError(f"Ray Serve could not listen on {http['host']}:{http['port']}. {error}") from error
    elif (theirs := {name: getattr(running.http_config, name) for name in http}) != http:
        # Ray would ignore ours, and serve somewhere that the user did not choose.
        raise SeqdraftError(
            f"Ray Serve already runs on this cluster, and its proxy cannot be changed. Pass --host {theirs['host']} "
            f"--port {theirs['port']} --timeout {theirs['request_timeout_s'] or 0:g}."
        )
    elif NAME in serve.status().applications:
        raise SeqdraftError(f"This cluster already serves {NAME}. Stop that first, or call serve.delete({NAME!r}).")
    try:
        yield
    finally:
        serve.delete(NAME)
        if running is None and not is_private() and not serve.status().applications:
            serve.shutdown()


def _listen_on_loopback() -> None:
    """After its constructor, a replica opens a gRPC port on every interface. Ray has no setting for the address."""
    from ray.serve._private.replica import add_port_to_grpc_server as add_port

    patch(
        "ray.serve._private.replica.add_port_to_grpc_server", lambda server, _: add_port(server, "127.0.0.1:0")
    ).start()
