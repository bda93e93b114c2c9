"""The application on Ray Serve, which runs the replicas, routes requests to them and replaces those that die."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.serve.config import BackpressureConfig
from ray.serve.exceptions import RayServeException

from seqdraft.errors import SeqdraftError
from seqdraft.serving.cluster.board import Board
from seqdraft.serving.cluster.ray_internals import serve_client
from seqdraft.serving.cluster.replica import Replica
from seqdraft.serving.cluster.workers import place
from seqdraft.serving.config import DRAIN_SECONDS, SPARE, ModelToOpen, ServerConfig

NAME = "seqdraft"
HEAD_START = 0.5  # seconds, at most, by which a replica gives a request up before Ray's proxy would
FLUSH_SECONDS = 0.3  # for the last answers to pass from the replicas through the proxy
LOGGING = {"log_level": "WARNING", "enable_access_log": False}


@contextmanager
def deployed(
    models: Mapping[str, ModelToOpen],
    options: Mapping[str, Any],
    config: ServerConfig,
    *,
    host: str,
    port: int,
    replicas: int,
    gpus: float | None,
) -> Iterator[None]:
    """Serve on the Ray instance that this process has joined, for the length of the block."""
    placed, resources = place(list(models.values()), replicas, gpus)
    models, held = dict(zip(models, placed, strict=True)), config.max_queue * len(models)
    # Ray's proxy has the same timeout. But a client's header can turn that off, and its 408 invites a retry.
    config = replace(config, head_start=min(HEAD_START, config.timeout / 10))
    deployment = serve.deployment(
        serve.ingress()(Replica),
        num_replicas=replicas,
        ray_actor_options=resources,
        max_ongoing_requests=held + SPARE,
        # At the proxy, for all replicas together. Every request counts there until it has been handed over.
        max_queued_requests=held * replicas + SPARE,
        backpressure_config=BackpressureConfig(status_code=429, retry_after_s=1),
        health_check_period_s=1,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        max_constructor_retry_count=1,
        logging_config=LOGGING,
    )
    board = ray.remote(num_cpus=0, max_restarts=-1)(Board).remote()
    with _proxy({"host": host, "port": port, "request_timeout_s": config.timeout or None}):
        _start(deployment.bind(models, options, config, board, replicas > 1), board, replicas)
        try:
            yield
        finally:
            # Ray would remove the route first, and clients do not retry a 404 as they do the replicas' 503.
            with suppress(ray.exceptions.RayError):
                ray.get(board.stop.remote(_running()), timeout=DRAIN_SECONDS + FLUSH_SECONDS)
                time.sleep(FLUSH_SECONDS)


def _running() -> int:
    state = serve.status().applications.get(NAME)
    return sum(each.replica_states.get("RUNNING", 0) for each in state.deployments.values()) if state else 0


def _start(application: Any, board: Any, replicas: int) -> None:
    """Once one replica runs, Ray retries the others for ever. So we wait for them ourselves."""
    try:
        serve.run_many([serve.RunTarget(application, NAME)], wait_for_applications_running=False)
    except RayServeException as error:
        cause = getattr(error, "cause", error)  # without the controller's traceback
        raise SeqdraftError(f"Ray Serve refused: {cause}\nseqdraft needs the route /, so free that first.") from error
    while (state := serve.status().applications.get(NAME)) is None or state.status != "RUNNING":
        starts, failure = ray.get(board.progress.remote())
        if failure:
            raise SeqdraftError(*failure)
        if starts > replicas:
            raise SeqdraftError("A replica died while it loaded the model, probably for lack of memory. Use fewer.")
        if state is None or state.status == "DEPLOY_FAILED":
            causes = " ".join(each.message for each in state.deployments.values()) if state else "They were deleted."
            raise SeqdraftError(f"The replicas could not start. {causes}")
        time.sleep(0.2)
    serve_client().wait_for_proxies_serving()


@contextmanager
def _proxy(http: dict[str, Any]) -> Iterator[None]:
    """Start Serve, or join the one that a cluster has. Afterwards remove only what was ours."""
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    running = serve_client()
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
        if running is None and not serve.status().applications:
            serve.shutdown()
