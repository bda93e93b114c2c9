"""ONNX Runtime on the CPU."""

import bisect
import ctypes
import mmap
import os
import platform
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
import onnxruntime as ort
import psutil

from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import Graph
from seqdraft.engines.base import BYTE, Axis, Engine, Operation, Run, Tensor
from seqdraft.engines.ort.binding import BoundSession, mapped_weights
from seqdraft.errors import Option, SeqdraftError

LOOKING_UP = ("encoder", "body", "shortlist", "twin")  # roles that read only a few rows of a table
QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))  # a container's, in cgroups v2 and v1


class Program(Protocol):
    def run(self, tensors: tuple[Tensor, ...]) -> None:
        """`tensors` are a graph's inputs and then its outputs."""


class CpuEngine(Engine):
    device = "cpu"
    targets = ("cpu", "portable")
    waits = False
    encoder_tokens = 1024

    def __init__(self, bundle: Bundle, threads: int | None = None) -> None:
        if bundle.manifest.precision == "bf16":
            raise SeqdraftError("bf16 bundles run only on a GPU. On the CPU, use an fp32 bundle.")
        self._int8 = bundle.manifest.precision == "int8"
        self.token_cost = 0.12 if self._int8 else 0.06
        self.threads = threads or available_cores()
        self.hardware = f"{processor_name()}, {self.threads} thread{'s' * (self.threads > 1)}"
        # Each session would map the embeddings anew, and every mapping counts as memory in use.
        names = ("encoder.embedding", "decoder.embedding", "head.weight")
        self._mapped = mapped_weights(bundle, names) if bundle.manifest.precision == "fp32" else {}
        self._tables = {name: ort.OrtValue.ortvalue_from_numpy(table) for name, table in self._mapped.items()}
        self._folder = bundle.path
        self._sessions: dict[Graph, Program] = {}
        self._memory: dict[int, np.ndarray] = {}
        self._addresses: list[int] = []

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
        # Anonymous pages are zero, cost nothing until touched, and go back to the system when freed.
        size = max(1, Tensor(0, shape, dtype).nbytes)
        try:
            pages = mmap.mmap(-1, size) if sys.platform == "win32" else mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise SeqdraftError(
                f"Out of memory for {size:,} bytes of buffers. Lower ", Option("batch_size"), "."
            ) from error
        memory = np.frombuffer(pages, np.uint8)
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
        if graph not in self._sessions:
            self._sessions[graph] = self._open(graph)

    def _open(self, graph: Graph) -> Program:
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1 if graph.single_threaded else self.threads
        options.enable_mem_pattern = graph.steady  # planned memory saves an allocation for every node
        # Each session has its own threads, and an idle session's spinning would take the others' cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if graph.path.parent == self._folder and graph.role in LOOKING_UP:
            for name, table in self._tables.items():
                options.add_initializer(name, table)
        return BoundSession(graph, options, ["CPUExecutionProvider"])

    def prepare(
        self, operations: Sequence[Operation], send: Tensor | None = None, receive: Tensor | None = None
    ) -> Callable[[], None]:
        self._load_graphs(operations)
        return partial(self._perform, operations)

    def bucket(self, axis: Axis, size: int) -> int:
        if axis == "source" and self._int8:
            # Keys are scored four at a time, and left-over ones round differently. int8 would magnify that.
            return -(-size // 4) * 4
        if axis not in ("capacity", "keys"):
            return size
        # Attention pays for unused positions and growing pays for a copy, so grow by a quarter or so.
        step = max(16, 1 << max(0, size.bit_length() - 3))
        return -(-size // step) * step

    def close(self) -> None:
        self._sessions.clear()
        self._tables.clear()
        self._mapped.clear()
        self._memory.clear()
        self._addresses.clear()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)  # glibc would keep the freed weights for itself

    def _perform(self, operations: Sequence[Operation]) -> None:
        for each in operations:
            if isinstance(each, Run):
                self._sessions[each.graph].run(each.tensors)
            else:
                shape = each.height, each.width
                reading = self._array(each.source, shape, BYTE, (each.source_pitch, 1))
                self._array(each.target, shape, BYTE, (each.target_pitch, 1))[...] = reading

    def _array(
        self, address: int, shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...] | None = None
    ) -> np.ndarray:
        """NumPy refuses a view that runs past the end of its buffer."""
        start = self._addresses[bisect.bisect(self._addresses, address) - 1]
        return np.ndarray(shape, dtype, self._memory[start].data, address - start, strides)


def available_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """Physical cores, but no more than this process may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in QUOTA_FILES:
        with suppress(OSError, ValueError):  # with no quota, it is "max" or -1
            quota, period = map(int, " ".join((cgroups / name).read_text() for name in files).split())
            allowed = min(allowed, max(1, quota // period)) if quota > 0 else allowed
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def processor_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
