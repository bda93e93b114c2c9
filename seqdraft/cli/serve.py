"""seqdraft serve"""

import ipaddress
import logging
import math
import os
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from shlex import quote
from typing import Annotated

from seqdraft.bundle.folder import Bundle
from seqdraft.cli.flags import DecodingFlags, ModelFlags, flag, panel, speed
from seqdraft.cli.transcribe import THRESHOLDS, SpeechFlags
from seqdraft.errors import OptionError, SeqdraftError
from seqdraft.serving.instance import environment, existing_ray, private_ray, require_ray
from seqdraft.serving.protocol import body_limit
from seqdraft.serving.workers import ModelToOpen

log = logging.getLogger("seqdraft")

KEY_VARIABLE = "SEQDRAFT_API_KEY"
http, scale = panel("HTTP"), panel("Ray")


def command(
    model: ModelFlags,
    decoding: DecodingFlags,
    speech: SpeechFlags,
    drafter: Annotated[str, speed("The drafter, as for generate.")] = "auto",
    host: Annotated[str, http("The address to listen on. Beyond loopback it needs a key.")] = "127.0.0.1",
    port: Annotated[int, http("The port to listen on.", min=1, max=65535)] = 8000,
    name: Annotated[str | None, http("The model's name for clients. By default its Hub id or folder's name.")] = None,
    api_key: Annotated[str | None, http(f"A key that clients must send. Better set in {KEY_VARIABLE}.")] = None,
    allow_no_key: Annotated[bool, http("Listen beyond loopback although no key is set.", "--allow-no-key")] = False,
    max_queue: Annotated[int, http("Outputs that a replica holds, running or waiting, before 429.", min=1)] = 256,
    max_body_bytes: Annotated[
        int | None, http("The largest request. By default 1 MiB, or 25 for speech.", min=1)
    ] = None,
    timeout: Annotated[float, http("Seconds after which a request is given up; 0 for never.", min=0)] = 300,
    address: Annotated[str | None, scale("An existing Ray cluster. By default a private instance is started.")] = None,
    replicas: Annotated[int, scale("Copies of the model, each in its own process.", min=1)] = 1,
    gpus_per_replica: Annotated[float | None, scale("A replica's share of a GPU. By default 1.", min=0, max=1)] = None,
) -> None:
    """Serve a model over OpenAI's completions, chat and audio APIs. Decoding flags are each request's defaults."""
    require_ray()
    source, options = ModelToOpen(**asdict(model)), speech.changed() | decoding.options(THRESHOLDS)
    for own in options.keys() & {"task", "word_timestamps"}:
        raise OptionError(f"Each request chooses what {flag(own)} would. Leave it out.")
    options["drafter"] = (
        str(Path(drafter).resolve()) if os.path.dirname(drafter) and Path(drafter).exists() else drafter
    )
    name = name or (Path(model.model).resolve().name if Path(model.model).expanduser().exists() else model.model)
    key = read_key(api_key)
    if key is None and not is_loopback(host):  # before the address is so much as tried
        if not allow_no_key:
            raise OptionError(
                f"Anyone who can reach --host {quote(host)} could use this model. Set a key in {KEY_VARIABLE}, "
                "or pass --allow-no-key if that is what you mean."
            )
        log.warning("Warning: anyone who can reach %s may use this model.", host)
    if address is None:  # on a cluster, the port and the model are on other machines
        host = free_address(host, port)
        source = source.checked()
        max_body_bytes = body_limit(max_body_bytes, Bundle.open(source.model).manifest)

    from seqdraft.serving import proxy
    from seqdraft.serving.app import ServerConfig

    config, interrupt = ServerConfig(name, max_queue, max_body_bytes, key, options, timeout), Interrupt()
    with (
        suppress(KeyboardInterrupt),
        _handling_stops(interrupt),
        environment(proxy.environment(max_body_bytes) if max_body_bytes else {}),
        private_ray() if address is None else existing_ray(address),
        _handling_stops(interrupt),  # again, since joining a cluster installs Ray's own handler
    ):
        # Imported late, since Ray reads its settings from the environment on import.
        from seqdraft.serving.deployment import deployed

        with deployed(source, config, host=host, port=port, replicas=replicas, gpus=gpus_per_replica):
            log.info("Serving %s at http://%s:%d/v1", name, f"[{host}]" if ":" in host else host, port)
            while True:
                time.sleep(1)


def read_key(flag: str | None) -> str | None:
    key = os.environ.get(KEY_VARIABLE) if flag is None else flag
    # An empty key is most likely an unset shell variable, and must not mean an open server.
    if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
        raise OptionError("The API key must be one or more ASCII characters, without spaces. Set another, or none.")
    return key


def free_address(host: str, port: int) -> str:
    """The host as a numeric address. Ray's proxy would share a busy port with another one, and say nothing."""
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


class Interrupt:
    """Stops in good order on Ctrl-C, SIGTERM or a hang-up. A second one skips the wait for requests under way."""

    last = -math.inf

    def __call__(self, *_: object) -> None:
        if time.monotonic() - self.last > 1:  # `timeout` signals the command, and at once its whole group
            self.last = time.monotonic()
            raise KeyboardInterrupt


@contextmanager
def _handling_stops(handle: Interrupt) -> Iterator[None]:
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    wanted = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
    before = {number: signal.signal(number, handle) for number in wanted}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
