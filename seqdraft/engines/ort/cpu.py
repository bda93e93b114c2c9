"""ONNX Runtime on the CPU."""

import bisect
import ctypes
import mmap
import os
import platform
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnxruntime as ort
import psutil

from seqdraft.bundle.folder import WEIGHTS, Bundle, damaged, read_header
from seqdraft.bundle.graphs import BODY, CPU_WEIGHTS, ENCODER, SHORTLIST, TWIN
from seqdraft.engines.base import Axis, Engine, Tensor
from seqdraft.engines.ort.binding import BoundSession
from seqdraft.errors import SeqdraftError

SLIGHT = 4 << 20  # bytes of weights that one thread reads in less time than it takes to share them out


class CpuEngine(Engine):
    device = "cpu"
    encoder_tokens = 1024

    def __init__(self, bundle: Bundle, threads: int | None = None) -> None:
        if bundle.manifest.precision == "bf16":
            raise SeqdraftError("bf16 bundles run only on a GPU. On the CPU, use an fp32 bundle.")
        self._int8 = bundle.manifest.precision == "int8"
        self.token_cost = 0.12 if self._int8 else 0.06
        self.threads = threads or available_cores()
        self.hardware = f"{processor_name()}, {self.threads} thread{'s' * (self.threads > 1)}"
        # Each session would map the embeddings anew, and every mapping counts as memory in use.
        self._tables = _lookup_tables(bundle) if bundle.manifest.precision == "fp32" else {}
        self._lookups = {bundle.graph(name) for name in (ENCODER, BODY, SHORTLIST, TWIN)}
        self._sessions: dict[Path, BoundSession] = {}
        self._memory: dict[int, np.ndarray] = {}
        self._addresses: list[int] = []

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
        # Anonymous pages are zero, cost nothing until touched, and go back to the system when freed.
        size = max(1, Tensor(0, shape, dtype).nbytes)
        try:
            pages = mmap.mmap(-1, size) if sys.platform == "win32" else mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise SeqdraftError(f"Out of memory for {size:,} bytes of buffers. Lower batch_size.") from error
        memory = np.frombuffer(pages, np.uint8)
        address = memory.ctypes.data
        self._memory[address] = memory
        bisect.insort(self._addresses, address)
        return Tensor(address, shape, dtype)

    def free(self, tensor: Tensor) -> None:
        del self._memory[tensor.address]
        self._addresses.remove(tensor.address)

    def array(self, tensor: Tensor) -> np.ndarray:
        """The tensor's own memory. NumPy refuses a view that runs past the end of its buffer."""
        start = self._addresses[bisect.bisect(self._addresses, tensor.address) - 1]
        return np.ndarray(tensor.shape, tensor.dtype, self._memory[start].data, tensor.address - start)

    def upload(self, tensor: Tensor, array: np.ndarray) -> None:
        self.array(tensor)[...] = array

    def download(self, *tensors: Tensor) -> list[np.ndarray]:
        return [self.array(tensor).copy() for tensor in tensors]

    def copy_rows(self, source: Tensor, target: Tensor, moves: Sequence[tuple[int, int]]) -> None:
        length = min(source.shape[2], target.shape[2])
        reading, writing = self.array(source), self.array(target)
        for i, j in moves:
            writing[j, :, :length] = reading[i, :, :length]

    def load(self, graph: Path) -> None:
        if graph in self._sessions:
            return
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1 if _is_slight(graph) else self.threads
        # Planned memory saves an allocation for every node. An encoder's shapes seldom come again.
        options.enable_mem_pattern = not graph.name.startswith(("encoder", "source"))
        # Each session has its own threads, and an idle session's spinning would take the others' cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        for name, table in self._tables.items() if graph in self._lookups else ():
            options.add_initializer(name, table)
        self._sessions[graph] = BoundSession(graph, options, ["CPUExecutionProvider"])

    def run(self, graph: Path, tensors: Mapping[str, Tensor], *, recurring: bool = True) -> None:
        self.load(graph)
        self._sessions[graph].run(tensors)

    def bucket(self, axis: Axis, size: int) -> int:
        if axis == "source" and self._int8:
            # Keys are scored four at a time, and left-over ones round differently. int8 would magnify that.
            return -(-size // 4) * 4
        if axis != "capacity":
            return size
        # Attention pays for unused positions and growing pays for a copy, so grow by a quarter or so.
        step = max(16, 1 << max(0, size.bit_length() - 3))
        return -(-size // step) * step

    def close(self) -> None:
        self._sessions.clear()
        self._tables.clear()
        self._memory.clear()
        self._addresses.clear()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)  # glibc would keep the freed weights for itself


def _is_slight(graph: Path) -> bool:
    """Whether this is a small drafter's 8-bit graph, which only ever runs on a few tokens."""
    weights = graph.with_name(CPU_WEIGHTS)
    return graph.name == "draft.cpu.onnx" and weights.exists() and weights.stat().st_size < SLIGHT


def _lookup_tables(bundle: Bundle) -> dict[str, ort.OrtValue]:
    """The weights of which graphs read only a few rows at a time, mapped from their file."""
    path, tables = bundle.path / WEIGHTS, {}
    try:
        entries, _, start = read_header(path)
        for name in entries.keys() & {"encoder.embedding", "decoder.embedding", "head.weight"}:
            offset, shape = start + entries[name]["data_offsets"][0], tuple(entries[name]["shape"])
            tables[name] = ort.OrtValue.ortvalue_from_numpy(np.memmap(path, np.float32, "r", offset, shape))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged(bundle.path, f"{WEIGHTS} cannot be read ({error})") from error
    return tables


def available_cores() -> int:
    """Physical cores, but no more than this process may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # a container's quota; "max" where there is none
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        allowed = min(allowed, max(1, quota // period))
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def processor_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
