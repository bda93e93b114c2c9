"""What both CPU engines share: buffers in the host's memory, and running programs on them."""

import bisect
import ctypes
import math
import mmap
import os
import platform
import sys
import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
import psutil

from seqdraft.bundle.background import in_background
from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import Graph
from seqdraft.engines.base import BYTE, Axis, Engine, Operation, Run, Tensor
from seqdraft.errors import Option, SeqdraftError

LONG_ENCODING, LONG_DECODING = 128, 256  # tokens in one run, from which a large model could keep Ctrl-C waiting
SIGNAL_SECONDS = 0.05  # the polling interval for signals, since a signal does not always interrupt a wait
QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))  # a container's, in cgroups v2 and v1


class HostProgram(Protocol):
    def run(self, tensors: tuple[Tensor, ...]) -> None:
        """`tensors` are a graph's inputs and then its outputs."""

    def cancel(self, cancelled: bool) -> None:
        """While `cancelled` is set, a run stops early and its results are invalid. Any thread may call this."""


class HostEngine(Engine):
    targets = ("cpu", "portable")
    synchronises = False
    encoder_tokens = 1024

    def __init__(self, bundle: Bundle, threads: int | None = None, name: str = "cpu") -> None:
        self.device = name
        if bundle.manifest.precision == "bf16":
            raise SeqdraftError("bf16 bundles run only on a GPU. On the CPU, use an fp32 bundle.")
        self.threads = threads or available_cores()
        self.hardware = f"{processor_name()}, {self.threads} thread{'s' * (self.threads > 1)}"
        self._bundle = bundle
        self._programs: dict[Graph, HostProgram] = {}
        self._memory: dict[int, np.ndarray] = {}
        self._addresses: list[int] = []

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
        size = max(1, Tensor(0, shape, dtype).nbytes)
        try:
            memory = anonymous_pages(size)
        except (OSError, OverflowError) as error:
            raise SeqdraftError(
                f"Out of memory for {size:,} bytes of buffers. Lower ", Option("batch_size"), "."
            ) from error
        address = memory.ctypes.data
        self._memory[address] = memory
        bisect.insort(self._addresses, address)
        return Tensor(address, shape, dtype)

    def free(self, tensor: Tensor) -> None:
        self.frees += 1
        del self._memory[tensor.address]
        self._addresses.remove(tensor.address)

    def view(self, tensor: Tensor) -> np.ndarray:
        return self._array(tensor.address, tensor.shape, tensor.dtype)

    mirror = view

    def download(self, tensor: Tensor) -> np.ndarray:
        return self.view(tensor).copy()

    def load(self, graph: Graph) -> None:
        self.program(graph)

    def program(self, graph: Graph) -> HostProgram:
        if graph not in self._programs:
            self._programs[graph] = self._open(graph)
        return self._programs[graph]

    @abstractmethod
    def _open(self, graph: Graph) -> HostProgram: ...

    def prepare(
        self, operations: Sequence[Operation], send: Tensor | None = None, receive: Tensor | None = None
    ) -> Callable[[], None]:
        self._load_graphs(operations)
        runs = [each for each in operations if isinstance(each, Run)]
        perform = partial(self._perform, operations)
        return partial(self._interruptibly, perform, runs) if any(map(_takes_long, runs)) else perform

    def bucket(self, axis: Axis, size: int) -> int:
        if axis not in ("capacity", "keys"):
            return size
        # Attention pays for unused positions and growing pays for a copy, so grow by a quarter or so.
        step = max(16, 1 << max(0, size.bit_length() - 3))
        return -(-size // step) * step

    def trim(self) -> None:
        self.frees += 1  # so that every launch is prepared again, which loads its graphs
        _return_free_memory()

    def close(self) -> None:
        self._programs.clear()
        self._memory.clear()
        self._addresses.clear()
        _return_free_memory()

    def _perform(self, operations: Sequence[Operation]) -> None:
        for each in operations:
            if isinstance(each, Run):
                self._programs[each.graph].run(each.tensors)
            else:
                shape = each.height, each.width
                reading = self._array(each.source, shape, BYTE, (each.source_pitch, 1))
                self._array(each.target, shape, BYTE, (each.target_pitch, 1))[...] = reading

    def _interruptibly(self, perform: Callable[[], None], runs: Sequence[Run]) -> None:
        """Run `perform` on another thread, since Python cannot handle a signal during a main thread's native call."""
        if threading.current_thread() is not threading.main_thread():
            return perform()
        programs, done = [self._programs[run.graph] for run in runs], Future[None]()
        try:
            in_background(perform, "seqdraft-run", done)
            while not wait([done], SIGNAL_SECONDS).done:
                pass
            return done.result()
        finally:
            while not (done.done() or done.cancel()):  # the run uses the buffers, so even a second Ctrl-C must wait
                with suppress(BaseException):
                    for program in programs:
                        program.cancel(True)
                    wait([done])
            for program in programs:
                program.cancel(False)

    def _array(
        self, address: int, shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...] | None = None
    ) -> np.ndarray:
        """NumPy refuses a view that runs past the end of its buffer."""
        start = self._addresses[bisect.bisect(self._addresses, address) - 1]
        return np.ndarray(shape, dtype, self._memory[start].data, address - start, strides)


def anonymous_pages(size: int) -> np.ndarray:
    """Bytes that are zero, cost nothing until touched, and go back to the system when freed."""
    pages = mmap.mmap(-1, size) if sys.platform == "win32" else mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    return np.frombuffer(pages, np.uint8)


def _takes_long(run: Run) -> bool:
    if run.graph.role == "chain":  # a chain's `tokens` has room for a whole block, but a drafter reads only a few
        return False
    first = run.tensors[0]
    tokens = math.prod(first.shape[:2] if len(first.shape) < 4 else first.shape[::2])
    return tokens >= (LONG_DECODING if run.graph.steady else LONG_ENCODING)


def _return_free_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # glibc would otherwise keep freed memory in its arenas


def available_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """Physical cores, but no more than this process may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in QUOTA_FILES:
        with suppress(OSError, ValueError):  # with no quota, the file has "max" or -1
            quota, period = map(int, " ".join((cgroups / name).read_text() for name in files).split())
            allowed = min(allowed, max(1, quota // period)) if quota > 0 else allowed
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def processor_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
