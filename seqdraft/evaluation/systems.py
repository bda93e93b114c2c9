"""What `bench` times: text in and text out, through seqdraft or a peer, from one caller or from several clients."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple, TypeVar

from seqdraft.engines.gpu.driver import Gpu
from seqdraft.evaluation.workload import Workload
from seqdraft.generator import Generator, session_of
from seqdraft.runtime.settings.options import as_tuple
from seqdraft.runtime.text.tokenizer import Text

T = TypeVar("T")

MIN_REQUESTS = 4  # requests for each client at the least, or the start and the end would be most of a run


class Timing(NamedTuple):
    """What one caller waited for: a request's answer, or a whole batch."""

    seconds: float
    first_seconds: float | None  # until the first token, where that is known
    tokens: int | None  # of the longest output


def send_all(request: Callable[[str], T], texts: Sequence[str], clients: int) -> list[T]:
    """Each client sends a request, waits, and sends the next. -> the answers in order. A failure stops the rest."""
    pool = ThreadPoolExecutor(clients)
    try:
        return list(pool.map(request, texts))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def passes_for(clients: int, inputs: int) -> int:
    """How many times the input must be sent to keep every client busy."""
    return -(-MIN_REQUESTS * clients // inputs)


def first_arrival(pieces: Iterable[str], started: float) -> float | None:
    """Read a stream to its end. -> the seconds from `started` until it first had text"""
    arrivals = [time.perf_counter() - started for piece in pieces if piece]
    return arrivals[0] if arrivals else None


class SystemOutput(NamedTuple):
    text: str
    token_ids: list[int]  # without the start token, with the end token
    steps: int | None = None  # verifier calls, where the system counts them
    timing: Timing | None = None  # where it was one client's request


class Machine(NamedTuple):
    """What every system may use."""

    device: str  # as seqdraft names it
    threads: int
    gpu: int | None = None  # its index, for the peers
    hardware: str | None = None
    driver: str | None = None  # the GPU's


class System(ABC):
    notes: Sequence[str] = ()  # where it could not be given what the others were
    kernels: str | None = None  # what runs the model, where it says
    gpu_bytes: Callable[[], int | None] = staticmethod(lambda: None)  # that it holds, or has held

    @abstractmethod
    def generate(self, texts: Sequence[str]) -> list[SystemOutput]:
        """Return only when the device has finished."""

    def timings(self) -> dict[str, float]:
        """Seconds spent so far in each part of the work, where the system counts them."""
        return {}


class Seqdraft(System):
    streams = True  # token by token, so that there is a time to the first

    def __init__(
        self,
        workload: Workload,
        machine: Machine,
        max_cache_bytes: int | None,
        clients: int | None,
        *rows: Mapping[str, Any],
    ) -> None:
        """`rows` has the options of each row of the results that it will run."""
        self._generator = Generator(
            workload.bundle.path, machine.device, threads=machine.threads, max_cache_bytes=max_cache_bytes
        )
        self._clients = clients
        session = session_of(self._generator)
        self.kernels, self.gpu_bytes = session.engine.kernels, session.engine.peak_memory
        if clients:  # as the server does, since each request is a call of its own
            session.limit_rows(workload.options["batch_size"])
        for size, drafter in dict.fromkeys((row["batch_size"] * row["num_beams"], row["drafter"]) for row in rows):
            self._generator.warmup(size, drafter)

    def generate(self, texts: Sequence[str], **options: Any) -> list[SystemOutput]:
        if self._clients:
            outputs = send_all(partial(self._request, options), texts, self._clients)
        else:
            outputs = self.outputs(self._generator, texts, options)
        session_of(self._generator).engine.synchronize()
        return outputs

    def _request(self, options: Mapping[str, Any], text: str) -> SystemOutput:
        started, first = time.perf_counter(), None
        if not self.streams or options["num_beams"] > 1:
            (output,) = self.outputs(self._generator, [text], options)
        else:
            first = first_arrival(stream := self._generator.stream(text, **options), started)
            assert stream.result is not None
            output = SystemOutput(stream.result.text, stream.result.token_ids, stream.result.steps)
        return output._replace(timing=Timing(time.perf_counter() - started, first, len(output.token_ids)))

    @staticmethod
    def outputs(generator: Generator, texts: Sequence[str], options: Mapping[str, Any]) -> list[SystemOutput]:
        return [
            SystemOutput(result.text, result.token_ids, result.steps) for result in generator.generate(texts, **options)
        ]

    def timings(self) -> dict[str, float]:
        return asdict(self._generator.timings)


class Peer(System):
    """Another library. It gets the bundle's tokenizer, so that all systems pay the same for the same ids."""

    def __init__(self, workload: Workload) -> None:
        self.text = Text(workload.bundle)
        self.settings = workload.settings(self.text)
        self.ends = as_tuple(self.settings.constraints.eos_token_id)
        self.batch_size: int = workload.options["batch_size"]
        self._reader = workload.reader(self.text)

    @abstractmethod
    def decode(self, sources: list[list[int]], limit: int | None) -> list[list[int]]:
        """Each source's output, in order, from batches of similar lengths. `limit` replaces the workload's."""

    def generate(self, texts: Sequence[str], max_new_tokens: int | None = None) -> list[SystemOutput]:
        sources = [list(self._reader.source(text, index).ids) for index, text in enumerate(texts)]
        return [SystemOutput(self.text.decode(ids), ids) for ids in self.decode(sources, max_new_tokens)]


def metered(make: Callable[[], System], gpu: int) -> System:
    """A peer whose GPU memory is read as our engines read theirs: all that is in use beyond what was before it."""
    driver = Gpu(gpu, "cuda")

    def free() -> int:
        with driver:
            return driver.free_memory()

    before, system = free(), make()
    system.gpu_bytes = lambda: before - free()
    return system
