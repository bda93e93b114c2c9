"""The Ray instance to work on: a private one that only this machine can reach, or an existing cluster."""

import logging
import os
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

import psutil

from seqdraft.engines.host import available_cores
from seqdraft.errors import SeqdraftError
from seqdraft.extras import require
from seqdraft.serving.cluster.ray_internals import kept_private

PRIVATE = "seqdraft_private"  # a Ray resource that marks an instance as ours alone

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name this holds on Linux too. Ray then takes loopback as the node's address and listens
    # there, where otherwise it asks for the route to a public DNS server and listens everywhere.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_SERVE_ENABLE_HA_PROXY": "0",  # these two listen on every interface
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
}
TUNING = {"PYTHONWARNINGS": "ignore::DeprecationWarning"}  # Ray warns of its own use of its own API
SYSTEM = {
    "enable_metrics_collection": False,
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "task_events_report_interval_ms": 0,
    "worker_niceness": 0,  # by default the model would get only what every other program leaves of the cores
}


def require_ray() -> None:
    require("ray", "Running on Ray", "ray", "pyarrow")


@contextmanager
def private_ray() -> Iterator[None]:
    """Run a Ray instance for the length of the block. It listens on loopback and contacts nothing else."""
    require_ray()
    # gRPC would send Ray's traffic to a company's http_proxy. It reads no_proxy only if this is not set.
    exempt = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy")  # noqa: SIM112
    direct = {"no_grpc_proxy": ",".join(filter(None, ("127.0.0.1,localhost,::1", exempt)))}
    with _environment(TUNING | dict(os.environ) | ENVIRONMENT | direct), sigterm_restored(), ExitStack() as stack:
        import ray

        if ray.is_initialized():
            raise SeqdraftError("Ray is already running in this process. Use that instance, or call ray.shutdown().")
        others = set(psutil.Process().children())
        stack.enter_context(kept_private())
        try:
            ray.init(
                "local",
                num_cpus=available_cores(),
                resources={PRIVATE: 1, "TPU": 0},  # a TPU would be looked up in a metadata service
                include_dashboard=False,
                logging_level=logging.WARNING,
                _system_config=dict(SYSTEM),
            )
        except Exception as error:  # Ray raises the bare class
            raise SeqdraftError(
                f"Ray could not start: {error}\nIts logs are in {os.environ.get('RAY_TMPDIR', '/tmp')}/ray. "
                "If the machine is overloaded, try again."
            ) from error
        finally:
            stack.callback(_stop, set(psutil.Process().children()) - others)
        yield


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set variables for the length of the block."""
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def sigterm_restored() -> Iterator[None]:
    """Ray's handler outlives Ray, and the program's forked children would inherit it."""
    before = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if before is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, before)


@contextmanager
def existing_ray(address: str) -> Iterator[None]:
    """Join a cluster for the length of the block, and leave it running."""
    require_ray()
    import ray

    with sigterm_restored():
        try:
            ray.init(address, logging_level=logging.WARNING)
        except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise SeqdraftError(
                f"Could not join the Ray cluster at {address}: {error}\nCheck the address, or leave it out."
            ) from error
        try:
            yield
        finally:
            ray.shutdown()


def is_private() -> bool:
    import ray

    return PRIVATE in ray.cluster_resources()


def _stop(started: set[psutil.Process]) -> None:
    """Ray ends the processes that it started, but their own children can outlive it by many seconds."""
    import ray

    family = list(started)
    for process in started:
        with suppress(psutil.NoSuchProcess):
            family += process.children(recursive=True)
    try:
        ray.shutdown()
    finally:
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(family, timeout=3)
