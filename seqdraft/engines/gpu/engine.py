"""What both GPU engines share: device buffers, pinned copies, shape buckets and the set of captured calls."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from seqdraft.bundle.folder import Bundle
from seqdraft.engines.base import Axis, Engine, Tensor
from seqdraft.engines.gpu.driver import Gpu
from seqdraft.errors import SeqdraftError

MAX_CAPTURES = 512  # a call beyond these still runs, launch by launch
PINNED_BYTES = 1 << 20

Call = tuple[Path, tuple[Tensor, ...]]


class Program(ABC):
    """One graph, loaded on the GPU. Tensors come in the order of `names`."""

    names: Sequence[str]

    @abstractmethod
    def run(self, tensors: Sequence[Tensor]) -> None: ...

    @abstractmethod
    def capture(self, tensors: Sequence[Tensor]) -> Any:
        """Run, and return what `replay` needs to do the same again; None if that cannot be."""

    @abstractmethod
    def replay(self, captured: Any) -> None: ...

    @abstractmethod
    def discard(self, captured: Any) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class GpuEngine(Engine):
    """Everything goes on one stream of our own, so only `download` waits. A call is captured when it recurs."""

    token_cost = 0.005
    encoder_tokens = 8192

    def __init__(self, bundle: Bundle, kind: str, index: int) -> None:
        self.gpu = Gpu(index, kind)
        self.device, self.hardware = f"{kind}:{index}", self.gpu.name
        self._capacity = bundle.manifest.capacity
        self._sizes: dict[int, int] = {}  # address -> bytes
        self._pinned = np.empty(0, np.uint8)
        self._staged = 0  # bytes of `_pinned` that the stream may still be using
        self._programs: dict[Path, Program] = {}
        self._seen: set[Call] = set()
        self._captures: dict[Call, Any] = {}
        self._closed = False

    @abstractmethod
    def _open(self, graph: Path) -> Program: ...

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
        size = max(1, Tensor(0, shape, dtype).nbytes)
        with self.gpu:
            address = self.gpu.allocate(size)
        self._sizes[address] = size
        return Tensor(address, shape, dtype)

    def free(self, tensor: Tensor) -> None:
        span = range(tensor.address, tensor.address + self._sizes[tensor.address])
        with self.gpu:
            self._wait()
            self._discard([call for call in self._captures if any(used.address in span for used in call[1])])
            self.gpu.free(tensor.address)
        del self._sizes[tensor.address]

    def forget(self, graph: Path) -> None:
        """Drop a graph's captured calls, because memory of its own is about to move."""
        with self.gpu:
            self._wait()
            self._discard([call for call in self._captures if call[0] == graph])

    def upload(self, tensor: Tensor, array: np.ndarray) -> None:
        with self.gpu:
            (staged,) = self._stage([tensor])
            staged[...] = array
            self.gpu.copy_in(tensor.address, staged.ctypes.data, tensor.nbytes)

    def download(self, *tensors: Tensor) -> list[np.ndarray]:
        with self.gpu:
            arrays = self._stage(tensors)
            for tensor, staged in zip(tensors, arrays, strict=True):
                self.gpu.copy_out(staged.ctypes.data, tensor.address, tensor.nbytes)
            self._wait()
        return [staged.copy() for staged in arrays]

    def copy_rows(self, source: Tensor, target: Tensor, moves: Sequence[tuple[int, int]]) -> None:
        heads, position = source.shape[1], source.shape[3] * source.dtype.itemsize
        reading, writing = source.shape[2] * position, target.shape[2] * position
        with self.gpu:
            for i, j, count in _runs(moves):
                ends = (source.rows(i, count).address, reading), (target.rows(j, count).address, writing)
                self.gpu.copy_strided(*ends, min(reading, writing), count * heads)

    def load(self, graph: Path) -> None:
        if graph not in self._programs:
            with self.gpu:
                self._programs[graph] = self._open(graph)

    def run(self, graph: Path, tensors: Mapping[str, Tensor], *, recurring: bool = True) -> None:
        self.load(graph)
        program = self._programs[graph]
        bound = tuple([tensors[name] for name in program.names])
        call = (graph, bound)
        with self.gpu:
            if (captured := self._captures.get(call)) is not None:
                program.replay(captured)
            elif recurring and call in self._seen and len(self._captures) < MAX_CAPTURES:
                if (captured := program.capture(bound)) is not None:
                    self._captures[call] = captured
            else:
                program.run(bound)
                if len(self._seen) >= 4 * MAX_CAPTURES:
                    self._seen.clear()
                if recurring:
                    self._seen.add(call)

    def bucket(self, axis: Axis, size: int) -> int:
        match axis:
            case "capacity":
                return self._capacity.cache
            case "block":  # the newest token, and a draft of 4, 8, 16, ...
                padded = min(1 + _power_of_two(size - 1, 4), self._capacity.block + 1) if size > 1 else 1
            case "source":
                padded = min(_power_of_two(size, 32), self._capacity.source)
            case "edits":
                padded = _power_of_two(size, 16)
            case "batch":
                padded = _power_of_two(size, 1)
        return max(size, min(padded, self.limit(axis) or padded))

    def buckets(self, axis: Axis, most: int) -> list[int]:
        return sorted({self.bucket(axis, size) for size in range(1, most + 1)})

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        # After a fault every call fails, and releasing the context is all that can be done.
        with suppress(SeqdraftError), self.gpu:
            self._wait()
            self._discard(list(self._captures))
            while self._programs:
                self._programs.popitem()[1].close()
            while self._sizes:
                self.gpu.free(self._sizes.popitem()[0])
            self._unpin()
        with suppress(SeqdraftError):
            self.gpu.close()

    def _wait(self) -> None:
        self.gpu.synchronize()
        self._staged = 0

    def _discard(self, calls: Sequence[Call]) -> None:
        for call in calls:
            self._programs[call[0]].discard(self._captures.pop(call))

    def _stage(self, tensors: Sequence[Tensor]) -> list[np.ndarray]:
        """Pinned arrays like these tensors, which no copy in flight is using."""
        sizes = [-(-tensor.nbytes // 64) * 64 for tensor in tensors]
        if (need := self._staged + sum(sizes)) > self._pinned.size:
            self._wait()
            # Uploads that pile up without a download only wrap round; a step that does not fit grows it.
            if 2 * sum(sizes) > self._pinned.size:
                self._unpin()
                size = _power_of_two(need, PINNED_BYTES)
                memory = (ctypes.c_uint8 * size).from_address(self.gpu.allocate_pinned(size))
                self._pinned = np.ctypeslib.as_array(memory)
        arrays: list[np.ndarray] = []
        for tensor, size in zip(tensors, sizes, strict=True):
            arrays.append(np.ndarray(tensor.shape, tensor.dtype, self._pinned.data, self._staged))
            self._staged += size
        return arrays

    def _unpin(self) -> None:
        pinned, self._pinned = self._pinned, np.empty(0, np.uint8)
        if pinned.size:
            self.gpu.free_pinned(pinned.ctypes.data)


def _power_of_two(size: int, least: int) -> int:
    return max(least, 1 << max(0, size - 1).bit_length())


def _runs(moves: Sequence[tuple[int, int]]) -> Iterator[tuple[int, int, int]]:
    """Join moves of neighbouring rows: (first source row, first target row, count)."""
    ordered, first = sorted(moves, key=lambda move: move[1]), 0
    for index, (i, j) in enumerate(ordered, 1):
        if index == len(ordered) or ordered[index] != (i + 1, j + 1):
            yield *ordered[first], index - first
            first = index
