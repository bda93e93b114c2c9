"""seqdraft serve"""

import asyncio
import ipaddress
import logging
import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from shlex import quote
from typing import Annotated, Any

from typer import Argument

from seqdraft.cli.flags import DecodingFlags, ModelFlags, flag, panel, speed
from seqdraft.cli.transcribe import THRESHOLDS, SpeechFlags
from seqdraft.errors import OptionError, SeqdraftError
from seqdraft.serving.cluster.instance import existing_ray, require_ray
from seqdraft.serving.config import MAX_QUEUE, TIMEOUT, ModelToOpen, ServerConfig, check_key, require_server
from seqdraft.serving.placement import place_replicas
from seqdraft.serving.stops import handling_stops

log = logging.getLogger("seqdraft")

KEY_VARIABLE = "SEQDRAFT_API_KEY"
http, scale = panel("HTTP"), panel("Replicas")


@dataclass
class ServedFlags(ModelFlags):
    model: Annotated[  # type: ignore[assignment]
        list[str], Argument(help="One or more bundles, checkpoint folders or Hub ids.", show_default=False)
    ]

    def named(self, names: Sequence[str]) -> dict[str, ModelToOpen]:
        """By what clients call each."""
        if names and len(names) != len(self.model):
            raise OptionError(f"Give one --name for each model, in their order: {len(self.model)}, not {len(names)}.")
        if self.revision and len(self.model) > 1:
            raise OptionError("--revision belongs to one model. Export that model with it, and serve the bundle.")
        names = names or [_usual_name(model) for model in self.model]
        for name in (name for name in names if not name or names.count(name) > 1):
            raise OptionError(f"Each model needs a name of its own, and {name!r} is not one. Give each a --name.")
        shared = ModelToOpen(**asdict(self))
        return {name: replace(shared, model=model) for name, model in zip(names, self.model, strict=True)}


@dataclass
class ServeSettings:
    """What to serve, and where."""

    models: Mapping[str, ModelToOpen]
    options: Mapping[str, Any]
    config: ServerConfig
    host: str
    port: int
    replicas: int
    gpus: float | None


def command(
    served: ServedFlags,
    decoding: DecodingFlags,
    speech: SpeechFlags,
    drafter: Annotated[str, speed("The drafter, as for generate.")] = "auto",
    host: Annotated[str, http("The address to listen on. Beyond loopback it needs a key.")] = "127.0.0.1",
    port: Annotated[int, http("The port to listen on.", min=1, max=65535)] = 8000,
    name: Annotated[
        list[str] | None, http("What clients call a model, once for each. By default its Hub id or folder's name.")
    ] = None,
    api_key: Annotated[str | None, http(f"A key that clients must send. Better set in {KEY_VARIABLE}.")] = None,
    allow_no_key: Annotated[bool, http("Listen beyond loopback although no key is set.", "--allow-no-key")] = False,
    cors_origin: Annotated[
        list[str] | None, http("A site whose pages may call the server, as https://example.com. Repeatable.")
    ] = None,
    max_queue: Annotated[
        int, http("Outputs that a replica holds for each model, running or waiting, before 429.", min=1)
    ] = MAX_QUEUE,
    max_body_bytes: Annotated[
        int | None, http("The largest request. By default 1 MiB, or 25 for speech.", min=1)
    ] = None,
    timeout: Annotated[float, http("Seconds after which a request is given up; 0 for never.", min=0)] = TIMEOUT,
    replicas: Annotated[int, scale("Copies of the models, each in its own process.", min=1)] = 1,
    gpus_per_replica: Annotated[float | None, scale("A replica's share of a GPU. By default 1.", min=0, max=1)] = None,
    address: Annotated[str | None, scale("A Ray cluster to run the replicas on. It needs the ray extra.")] = None,
) -> None:
    """Serve models over OpenAI's completions, chat and audio APIs. Decoding flags are each request's defaults."""
    if address is not None:
        require_ray()
    require_server()
    models, options = served.named(name or []), speech.changed() | decoding.options(THRESHOLDS)
    for own in options.keys() & {"task", "word_timestamps"}:
        raise OptionError(f"Each request chooses what {flag(own)} would. Leave it out.")
    options["drafter"] = (
        str(Path(drafter).resolve()) if os.path.dirname(drafter) and Path(drafter).exists() else drafter
    )
    config = ServerConfig(max_queue, max_body_bytes, read_key(api_key), timeout, cors_origin or ())
    if config.api_key is None and not is_loopback(host):  # before the address is so much as tried
        if not allow_no_key:
            raise OptionError(
                f"Anyone who can reach --host {quote(host)} could use this model. Set a key in {KEY_VARIABLE}, "
                "or pass --allow-no-key if that is what you mean."
            )
        log.warning("Warning: anyone who can reach %s may use this model.", host)
    if address is None:  # on a cluster, the port is on another machine
        host = free_address(host, port)

    def announce() -> None:
        log.info("Serving %s at http://%s:%d/v1", ", ".join(models), f"[{host}]" if ":" in host else host, port)

    settings = ServeSettings(models, options, config, host, port, replicas, gpus_per_replica)
    with suppress(KeyboardInterrupt), handling_stops():
        if address is None:
            _serve_here(settings, announce)
        else:
            _serve_on_cluster(settings, address, announce)


def _serve_here(settings: ServeSettings, announce: Callable[[], None]) -> None:
    from seqdraft.serving.app import Application
    from seqdraft.serving.endpoint import open_endpoints
    from seqdraft.serving.listener import Backend, listen
    from seqdraft.serving.replicas import Replicas

    models = settings.models
    if settings.replicas > 1:
        models = {name: model.exported() for name, model in models.items()}
        backend: Backend = Replicas(
            place_replicas(models, settings.replicas, settings.gpus), settings.options, settings.config
        )
    else:
        if settings.gpus is not None:
            models = place_replicas(models, 1, settings.gpus)[0].models
        backend = Application(open_endpoints(models, settings.options, settings.config), settings.config)
    asyncio.run(listen(backend, settings.config, settings.host, settings.port, announce))


def _serve_on_cluster(settings: ServeSettings, address: str, announce: Callable[[], None]) -> None:
    for model in settings.models.values():
        model.check_no_gpu_index()
    with existing_ray(address), handling_stops():  # again, since joining a cluster installs Ray's own handler
        # Imported late, since Ray reads its settings from the environment on import.
        from seqdraft.serving.cluster.deployment import deployed

        with deployed(**vars(settings)):
            announce()
            while True:
                time.sleep(1)


def _usual_name(model: str) -> str:
    path = Path(model).expanduser()
    return path.resolve().name if path.exists() else model


def read_key(flag: str | None) -> str | None:
    check_key(key := os.environ.get(KEY_VARIABLE) if flag is None else flag)
    return key


def free_address(host: str, port: int) -> str:
    """The host as one numeric address. A busy port is reported now, and not after the models have loaded."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, port), family=family) as probe:
            return str(probe.getsockname()[0])
    except (OSError, TypeError) as error:
        raise SeqdraftError(f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port.") from error


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
