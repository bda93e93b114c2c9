"""Every use of Ray's internals. No documented setting replaces them, which is why Ray's version is pinned."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def kept_private() -> Iterator[None]:
    """For the life of a private instance."""
    from ray._private import node, ray_constants

    with (
        # Ray reads these two on import, which may have been earlier. With the second, a program under
        # `uv run` would have its folder copied and its packages fetched again for each worker.
        _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False),
        _replaced(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        # With the dashboard and usage reports off, Ray still starts the dashboard's process, whose one
        # task is then to probe three clouds' metadata services.
        _replaced(node.Node, "start_api_server", lambda *_, **__: None),
    ):
        yield


def listen_on_loopback() -> None:
    """After its constructor, a replica opens a gRPC port on every interface."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


def serve_client() -> Any:
    """Of the Serve that runs on this cluster, if one does. Only it knows the proxy's settings and routes."""
    from ray.serve import context

    return context._get_global_client(raise_if_no_controller_running=False)


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
