"""One system in a process of its own, so that its memory, threads and failures are its own."""

import multiprocessing
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from seqdraft.errors import SeqdraftError
from seqdraft.evaluation.original import first_line
from seqdraft.evaluation.systems import System, SystemOutput

QUIET = 0.02  # seconds without work that count as idle: longer than a tick of any system's CPU clock


class Turn(NamedTuple):
    """One timed call."""

    seconds: float
    outputs: list[SystemOutput]
    timings: dict[str, float]
    peak_bytes: int | None  # of the process so far
    settled: bool  # its threads went idle afterwards
    gpu_bytes: int | None = None


class Worker:
    def __init__(self, make: Callable[[], System]) -> None:
        """`make` is pickled, and called in the new process."""
        context = multiprocessing.get_context("spawn")  # a fork would inherit our memory and a GPU context
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(make, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def ready(self) -> tuple[list[str], str | None]:
        """Wait for the model to load. -> the system's notes and kernels"""
        notes, kernels = self._exchange(None)
        return notes, kernels

    def run(self, texts: Sequence[str], **options: Any) -> Turn:
        turn: Turn = self._exchange((texts, options))
        return turn

    def close(self) -> None:
        self._process.kill()  # it holds nothing that must be saved, and may be in the middle of a long call
        self._process.join()
        self._pipe.close()

    def _exchange(self, request: object) -> Any:
        try:
            if request is not None:
                self._pipe.send(request)
            reply = self._pipe.recv()
        except (EOFError, OSError) as error:
            self._process.join(5)
            raise SeqdraftError(
                f"Its process ended with code {self._process.exitcode}. Every system holds its own copy of "
                "the model, so if memory ran out, choose fewer with --drafter and --peers."
            ) from error
        if isinstance(reply, SeqdraftError):
            raise reply
        return reply


def _serve(make: Callable[[], System], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C, and ends this process
    try:
        system = make()
        pipe.send((list(system.notes), system.kernels))
        while True:
            pipe.send(take_turn(system, *pipe.recv()))
    except (EOFError, ConnectionError):
        return
    except Exception as error:
        pipe.send(SeqdraftError(first_line(error)))


def take_turn(system: System, texts: Sequence[str], options: Mapping[str, Any]) -> Turn:
    before, started = system.timings(), time.perf_counter()
    outputs = system.generate(texts, **options)
    seconds = time.perf_counter() - started
    timings = {part: spent - before[part] for part, spent in system.timings().items()}
    return Turn(seconds, outputs, timings, peak_memory(), wait_until_idle(), system.gpu_bytes())


def wait_until_idle(cpu_clock: Callable[[], float] = time.process_time, timeout: float = 1.0) -> bool:
    """Thread pools spin for a while, which would slow the next system. -> whether they stopped"""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        used = cpu_clock()
        time.sleep(QUIET)
        if cpu_clock() - used < QUIET / 10:
            return True
    return False


def peak_memory() -> int:
    """The most resident memory so far, or where the system keeps no record of it, the present amount."""
    # Not getrusage: on Linux a new process starts with its parent's peak.
    status = Path("/proc/self/status")
    for line in status.read_text().splitlines() if status.exists() else ():
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) * 1024
    memory = psutil.Process().memory_info()
    return int(getattr(memory, "peak_wset", memory.rss))
