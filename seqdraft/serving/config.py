"""A server's settings and the models that it is to open. Both can be sent to another process."""

import math
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Self

from seqdraft.bundle.manifest import Task
from seqdraft.engines.gpu.driver import driver_installed
from seqdraft.errors import Option, OptionError
from seqdraft.export.entry import find_bundle, open_bundle
from seqdraft.extras import require
from seqdraft.generator import Generator
from seqdraft.runtime.settings.options import whole_number

MAX_QUEUE, TIMEOUT = 256, 300
SPARE = 64  # requests past the queue's bound that a process takes: refusals, health checks and scrapes
DRAIN_SECONDS = 8  # for requests under way at a stop; Docker kills a container after ten
BODY_BYTES: dict[Task, int] = {"text": 1 << 20, "speech": 25 << 20}  # OpenAI's clients split audio at 25 MiB
ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^\s/?#@*,]+")


def require_server() -> None:
    require("serve", "The server", "starlette", "uvicorn", "prometheus_client")


@dataclass
class ServerConfig:
    max_queue: int = MAX_QUEUE  # for each model
    max_body_bytes: int | None = None  # None for the usual limits
    api_key: str | None = field(default=None, repr=False)
    timeout: float = TIMEOUT  # seconds for a request, or 0 for no limit
    cors_origins: Iterable[str] = ()
    head_start: float = 0  # seconds by which a request is given up before a proxy with the same timeout would

    def __post_init__(self) -> None:
        self.max_queue = whole_number("max_queue", self.max_queue) or MAX_QUEUE
        whole_number("max_body_bytes", self.max_body_bytes)
        check_key(self.api_key)
        if not (isinstance(self.timeout, int | float) and 0 <= self.timeout < math.inf):
            raise OptionError(Option("timeout"), f" must be seconds, or 0 for no limit, not {self.timeout!r}.")
        origins = [self.cors_origins] if isinstance(self.cors_origins, str) else self.cors_origins
        self.cors_origins = tuple(_origin(each) for text in origins for each in text.split(","))

    def body_limit(self, task: Task) -> int:
        return self.max_body_bytes or BODY_BYTES[task]


def check_key(key: str | None) -> None:
    # An empty key is most likely an unset shell variable, and must not mean an open server.
    if key is not None and not (isinstance(key, str) and re.fullmatch("[!-~]+", key)):
        raise OptionError("The API key must be one or more ASCII characters, without spaces. Set another, or none.")


def _origin(text: str) -> str:
    """As a browser sends it: in lower case, and without a path or the scheme's usual port."""
    origin = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", text.strip().lower().removesuffix("/"))
    if not ORIGIN.fullmatch(origin):
        raise OptionError(
            f"{text!r} is not an origin for CORS. Give a scheme and a host, as https://example.com, or *."
        )
    return origin


@dataclass(frozen=True)
class ModelToOpen:
    """The arguments of a `Generator`."""

    model: str
    device: str = "auto"
    precision: str | None = None
    threads: int | None = None
    revision: str | None = None
    max_cache_bytes: int | None = None

    def __post_init__(self) -> None:
        whole_number("threads", self.threads)

    def exported(self) -> Self:
        """For workers on this machine: export once, here, where a wrong path or checkpoint fails at once."""
        bundle = open_bundle(self.model, self.precision, self.revision)
        return replace(self, model=str(bundle.path.resolve()), revision=None)

    def suits_gpu(self) -> bool:
        """On this machine. Ray also counts Apple's, AMD's and Intel's GPUs, which no engine of ours runs on."""
        if not driver_installed():
            return False
        bundle = find_bundle(self.model, self.revision)
        return (self.precision or (bundle and bundle.manifest.precision)) != "int8"

    def check_no_gpu_index(self) -> None:
        if ":" in self.device:
            raise OptionError(
                "Each worker is given its GPU, so ",
                Option("device"),
                f" cannot be {self.device}. "
                f"Use {self.device.partition(':')[0]}, and choose among GPUs with CUDA_VISIBLE_DEVICES.",
            )

    def placed(self, threads: int, gpu: bool) -> Self:
        """As one of several workers opens it. A worker with no GPU of its own keeps off the others'."""
        device = "cpu" if self.device == "auto" and not gpu else self.device
        return replace(self, device=device, threads=self.threads or threads)

    def open(self) -> Generator:
        return Generator(**asdict(self))
