"""What the GPU engines share: device buffers, a pinned host buffer (a mirror) for each transfer, and shape buckets."""

import ctypes
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import Graph, aligned
from seqdraft.engines.base import Axis, Engine, Operation, Tensor
from seqdraft.engines.gpu.captures import Captures, GpuProgram, OperationSequence
from seqdraft.engines.gpu.driver import CAPTURE_LOCK, Gpu, Transfer
from seqdraft.errors import SeqdraftError

__all__ = ["GpuEngine", "GpuProgram", "power_of_two"]

UPLOAD_BYTES = 8 << 20  # the chunk size of an upload, since pinning a large staging buffer is slow


class GpuEngine(Engine):
    """Everything goes on one stream of our own, and a repeated sequence of operations becomes one CUDA graph."""

    synchronises = True
    token_cost = 0.005
    encoder_tokens = 8192

    def __init__(self, bundle: Bundle, kind: str, index: int) -> None:
        self.driver = Gpu(index, kind)
        self.gpu, self.device, self.hardware = index, f"{kind}:{index}", self.driver.name
        self._bundle, self._capacity = bundle, bundle.manifest.capacity
        self._sizes: dict[int, int] = {}  # address -> bytes
        self._mirrors: dict[int, np.ndarray] = {}  # by the address of the device's buffer
        self._staging = np.empty(0, np.uint8)  # a pinned staging buffer, for tensors that have no mirror
        self._programs: dict[Graph, GpuProgram] = {}
        self._closed = False
        self.driver_version = self.driver.version
        self._free_before = self._least_free = self.free_memory()
        self.captures = Captures(self.driver, self._programs, self._free_before)

    @abstractmethod
    def _open(self, graph: Graph) -> GpuProgram: ...

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype, *, zeroed: bool = True) -> Tensor:
        size = max(1, Tensor(0, shape, dtype).nbytes)
        with self.driver:
            address = self.driver.allocate(size, zeroed)
        self._sizes[address] = size
        return Tensor(address, shape, dtype)

    def free(self, tensor: Tensor) -> None:
        self.frees += 1
        self.peak_memory()  # sampled here, since the libraries never release memory and usage falls only at a free
        with self.driver, CAPTURE_LOCK:
            self.captures.forget_memory(range(tensor.address, tensor.address + self._sizes[tensor.address]))
            self.driver.free(tensor.address)
            self._unpin(self._mirrors.pop(tensor.address, None))
        del self._sizes[tensor.address]

    def poison(self, tensor: Tensor) -> None:
        """Set every bit, which makes a float NaN and an id -1."""
        with self.driver:
            self.driver.fill(tensor.address, tensor.nbytes, 0xFF)

    def mirror(self, tensor: Tensor) -> np.ndarray:
        if tensor.address not in self._mirrors:
            with self.driver:
                self._mirrors[tensor.address] = self._pin(self._sizes[tensor.address])
        return self._mirrors[tensor.address]

    def upload(self, tensor: Tensor, array: np.ndarray) -> None:
        """Convert the array to the tensor's type, copy it to the device, and wait for the copy."""
        values, most = np.asarray(array).reshape(-1), UPLOAD_BYTES // tensor.dtype.itemsize
        with self.driver:
            self._grow_staging(min(tensor.nbytes, UPLOAD_BYTES))
            for start in range(0, len(values), most):
                piece = values[start : start + most]
                (staged := np.ndarray(piece.shape, tensor.dtype, self._staging.data))[:] = piece
                target = tensor.address + start * tensor.dtype.itemsize
                self.driver.exchange((target, staged.ctypes.data, staged.nbytes), lambda: None, None)

    def download(self, tensor: Tensor) -> np.ndarray:
        with self.driver:
            self._grow_staging(tensor.nbytes)
            self.driver.exchange(None, lambda: None, (self._staging.ctypes.data, tensor.address, tensor.nbytes))
        return np.ndarray(tensor.shape, tensor.dtype, self._staging.data).copy()

    def load(self, graph: Graph) -> None:
        if graph not in self._programs:
            with self.driver:
                self._programs[graph] = self._open(graph)

    def prepare(
        self, operations: Sequence[Operation], send: Tensor | None = None, receive: Tensor | None = None
    ) -> Callable[[], None]:
        self._load_graphs(operations)
        up = None if send is None else (send.address, self.mirror(send).ctypes.data, send.nbytes)
        down = None if receive is None else (self.mirror(receive).ctypes.data, receive.address, receive.nbytes)
        return partial(self._launch, up, self.captures.sequence(tuple(operations)), down)

    def free_memory(self) -> int:
        with self.driver:
            return self.driver.free_memory()

    def peak_memory(self) -> int:
        self._least_free = min(self._least_free, self.free_memory())
        return self._free_before - self._least_free

    def synchronize(self) -> None:
        with self.driver:
            self.driver.synchronize()

    def bucket(self, axis: Axis, size: int) -> int:
        match axis:
            case "block":  # the newest token, and a draft of 4, 8, 16, ...
                return min(1 + power_of_two(size - 1, 4), max(size, self._most("block"))) if size > 1 else 1
            case "source":
                return min(power_of_two(size, 32), aligned(max(size, self._most("source"))))
            case "capacity" | "keys":
                padded, full = power_of_two(size, 64), aligned(self._capacity.cache)
                return full if size <= full < padded * 1.25 else padded
            case "edits":
                padded = power_of_two(size, 16)
            case "batch":
                padded = power_of_two(size, 1)
        return max(size, min(padded, self.limit(axis) or padded))

    def buckets(self, axis: Axis, most: int) -> list[int]:
        return sorted({self.bucket(axis, size) for size in range(1, most + 1)})

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        # After a fault every call fails, and releasing the context is all that can be done.
        with suppress(SeqdraftError), self.driver, CAPTURE_LOCK:
            self._release()
        with suppress(SeqdraftError):
            self.driver.close()

    def _release(self) -> None:
        self.captures.forget_all()
        while self._programs:
            self._programs.popitem()[1].close()
        while self._sizes:
            self.driver.free(self._sizes.popitem()[0])
        while self._mirrors:
            self._unpin(self._mirrors.popitem()[1])
        self._unpin(self._staging)

    def _grow_staging(self, size: int) -> None:
        if self._staging.size < size:
            old, self._staging = self._staging, self._pin(power_of_two(size, 1 << 12))
            self._unpin(old)

    def _launch(self, up: Transfer | None, sequence: OperationSequence, down: Transfer | None) -> None:
        with self.driver:
            self.driver.exchange(up, sequence, down)

    def _most(self, axis: Axis) -> int:
        bundled = self._capacity.block + 1 if axis == "block" else self._capacity.source
        return min(bundled, self.limit(axis) or bundled)

    def _pin(self, size: int) -> np.ndarray:
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self.driver.allocate_pinned(size)))

    def _unpin(self, pinned: np.ndarray | None) -> None:
        if pinned is not None and pinned.size:
            self.driver.free_pinned(pinned.ctypes.data)


def power_of_two(size: int, least: int) -> int:
    return max(least, 1 << max(0, size - 1).bit_length())
