"""The server as an ASGI application, and adapters for Ray Data. Each imports its libraries only when it is used."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from seqdraft.errors import Option, OptionError
from seqdraft.generator import Generator, session_of
from seqdraft.serving.cluster.data import generate_dataset
from seqdraft.serving.cluster.instance import private_ray
from seqdraft.serving.config import MAX_QUEUE, TIMEOUT, ServerConfig, require_server

if TYPE_CHECKING:
    from starlette.types import ASGIApp

__all__ = ["asgi_app", "generate_dataset", "private_ray"]


def asgi_app(
    models: Generator | Mapping[str, Generator],
    *,
    defaults: Mapping[str, Mapping[str, Any]] | None = None,
    api_key: str | None = None,
    cors_origins: Iterable[str] = (),
    max_queue: int = MAX_QUEUE,
    max_body_bytes: int | None = None,
    timeout: float = TIMEOUT,
) -> "ASGIApp":
    """The routes of `seqdraft serve` for open Generators, to run under an ASGI server or to mount in another app.

    `models` maps the names that clients use to Generators, which are warmed up here and are the caller's to close.
    `defaults` maps a name to the options of `generate` or `transcribe` that its requests start from.
    """
    require_server()
    from seqdraft.serving.app import Application, with_cors
    from seqdraft.serving.endpoint import Endpoint

    config = ServerConfig(max_queue, max_body_bytes, api_key, timeout, cors_origins)
    if isinstance(models, Generator):
        models = {session_of(models).bundle.manifest.origin.model: models}
    named = models.items() if isinstance(models, Mapping) else ()
    if not named or not all(name and isinstance(name, str) and isinstance(each, Generator) for name, each in named):
        raise OptionError(Option("models"), ' must be an open Generator, or some by name, as in {"en-de": generator}.')
    defaults = defaults or {}
    for name in (name for name in defaults if name not in models or not isinstance(defaults[name], Mapping)):
        example = f"{{{next(iter(models))!r}: {{'num_beams': 1}}}}"
        raise OptionError(Option("defaults"), f" cannot use {name!r}. Give options by model, as in {example}.")
    endpoints = [Endpoint(name, generator, defaults.get(name, {}), config) for name, generator in named]
    for endpoint in endpoints:
        endpoint.service.warm_up()
    return with_cors(Application(endpoints, config), config)
