"""What every engine offers: buffers, and running a sequence of graphs and copies on them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import Graph, Graphs
from seqdraft.bundle.manifest import Target
from seqdraft.errors import SeqdraftError

BYTE = np.dtype(np.uint8)

# The dynamic dimensions that an engine may pad or limit, under the names that they have in every graph.
Axis = Literal["batch", "block", "source", "capacity", "keys", "edits"]


class OutOfMemory(SeqdraftError):
    """Unlike a fault, this leaves the device usable."""


class Tensor(NamedTuple):
    """A contiguous array in an engine's memory. The engine owns the memory."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, *shape: int) -> "Tensor":
        """The start of the same memory, under another shape."""
        return Tensor(self.address, shape, self.dtype)

    def rows(self, start: int, count: int) -> "Tensor":
        """`tensor[start : start + count]`."""
        row = self.view(*self.shape[1:])
        return Tensor(self.address + start * row.nbytes, (count, *row.shape), self.dtype)


class Run(NamedTuple):
    graph: Graph
    tensors: tuple[Tensor, ...]  # the graph's inputs and then its outputs

    @classmethod
    def of(cls, graph: Graph, tensors: Mapping[str, Tensor]) -> "Run":
        """Entries that the graph does not name are ignored."""
        return cls(graph, tuple(map(tensors.__getitem__, graph.inputs + graph.outputs)))


class Copy(NamedTuple):
    """A pitched 2D copy of `height` rows of `width` bytes, as in cudaMemcpy2D."""

    source: int
    source_pitch: int
    target: int
    target_pitch: int
    width: int
    height: int


Operation = Run | Copy


def row_copies(source: Tensor, target: Tensor, moves: Sequence[tuple[int, int]]) -> list[Copy]:
    """For each (i, j): `target[j, :, :n] = source[i, :, :n]`. Neighbouring rows go in one copy.

    Both are [rows, heads, length, dim], and n is the shorter length. No row is both read and written.
    """
    heads, position = source.shape[1], source.shape[3] * source.dtype.itemsize
    reading, writing = source.shape[2] * position, target.shape[2] * position
    ordered, first, copies = sorted(moves, key=lambda move: move[1]), 0, []
    for end, (i, j) in enumerate(ordered, 1):
        if end == len(ordered) or ordered[end] != (i + 1, j + 1):
            i, j = ordered[first]
            ends = source.address + i * heads * reading, reading, target.address + j * heads * writing, writing
            copies.append(Copy(*ends, min(reading, writing), (end - first) * heads))
            first = end
    return copies


class Engine(ABC):
    """Runs ONNX graphs on buffers that it owns. One thread uses it at a time, though not always the same thread."""

    device: str  # as the user names it: "cpu", "cuda:0", "tensorrt:0"
    hardware: str  # for reports
    kernels = "ONNX graphs"  # for reports: what runs the model, with the reason for any fallback
    gpu: int | None = None  # the CUDA device's index
    driver_version: str | None = None  # of the GPU's driver
    targets: tuple[Target, ...]  # the variants of a graph that the engine runs, best first
    synchronises: bool  # reading a result waits for a device, so a step should read only once
    small_head = 1 << 19  # up to this many weights, the full LM head is faster than the int8 shortlist
    # Whether attention sums keys in position order, so that its rounding does not depend on where a draft tree put the
    # keys in the cache.
    keys_by_position = False
    skips_padding = False  # whether attention reads only the keys in use, so that wider caches take no more time
    most_steps = 1  # greedy steps that are worth running in one launch
    twin_obstacle: str | None = "it needs fp32 on the CPU or on cuda"  # why no half-precision copy can draft beside it
    token_cost: float  # the prior for the latency of one more token in a forward pass, as a share of a one-token pass
    twin_token_cost = 0.25  # the same prior for the graph `twin`
    encoder_tokens: int  # the most source tokens, padding included, worth encoding in one call
    frees = 0  # the number of frees so far. A launch that was prepared before the latest free may hold a stale address

    @abstractmethod
    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
        """A zeroed buffer that lives until `free` or `close`."""

    @abstractmethod
    def free(self, tensor: Tensor) -> None: ...

    @abstractmethod
    def mirror(self, tensor: Tensor) -> np.ndarray:
        """The host's staging array for a whole buffer of bytes, for `prepare` to send from or receive into."""

    @abstractmethod
    def download(self, tensor: Tensor) -> np.ndarray:
        """Synchronise, and return a host copy that the caller owns."""

    @abstractmethod
    def load(self, graph: Graph) -> None:
        """Load a graph ahead of time. Otherwise `prepare` loads the graph on first use."""

    @abstractmethod
    def prepare(
        self, operations: Sequence[Operation], send: Tensor | None = None, receive: Tensor | None = None
    ) -> Callable[[], None]:
        """A function that uploads `send` from its mirror, runs the operations in order, and downloads `receive`.

        The function blocks until the work is done. With no transfer it may only enqueue the operations, in order.
        """

    @abstractmethod
    def bucket(self, axis: Axis, size: int) -> int:
        """The size to pad to: at least `size`, and within `limit(axis)`."""

    @abstractmethod
    def close(self) -> None: ...

    def interface(self, graph: Graph) -> Graph:
        """The graph with this engine's inputs and outputs, which differ between our kernels and ONNX Runtime."""
        return graph

    def chain_graph(self, graph: Graph) -> Graph | None:
        """An autoregressive drafter's graph in the form that drafts a whole chain in one run, if the engine has one."""
        return None

    def graphs(self, bundle: Bundle) -> Graphs:
        """The graphs of the model that the engine was opened on."""
        return Graphs(bundle.path, bundle.manifest.graphs, self.targets, self.interface)

    def view(self, tensor: Tensor) -> np.ndarray | None:
        """The tensor's own memory, where the host can reach it."""
        return None

    def limit(self, axis: Axis) -> int | None:
        """The largest size that the engine takes, where it has one of its own."""
        return None

    def buckets(self, axis: Axis, most: int) -> list[int]:
        """The sizes up to `bucket(axis, most)` that `warmup` should run ahead of time."""
        return [self.bucket(axis, 1)]

    def free_memory(self) -> float:
        return math.inf

    def peak_memory(self) -> int | None:
        """The most bytes of a GPU's memory that were seen in use, beyond what was in use when the engine opened."""
        return None

    def trim(self) -> None:
        """Give back the working memory that large calls have left behind."""
        return

    def synchronize(self) -> None:
        """Wait for all enqueued work."""
        return

    def _load_graphs(self, operations: Sequence[Operation]) -> None:
        for operation in operations:
            if isinstance(operation, Run):
                self.load(operation.graph)
