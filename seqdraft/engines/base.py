"""What every engine offers: buffers, copies, and running a graph on them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

# The dynamic dimensions, under the names that they have in every graph.
Axis = Literal["batch", "block", "source", "capacity", "edits"]


class Tensor(NamedTuple):
    """A contiguous array in an engine's memory. It owns nothing: the engine does."""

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


class Engine(ABC):
    """Runs ONNX graphs on buffers that it owns.

    Work happens in the order it was asked for, but perhaps later: only `download` and `synchronize`
    wait. One thread uses an engine at a time, though not always the same thread.
    """

    device: str  # as the user names it: "cpu", "cuda:0", "tensorrt:0"
    hardware: str  # for reports
    token_cost: float  # a first guess at what one more token adds to a call, as a share of that call
    encoder_tokens: int  # the most source tokens, padding included, worth encoding in one call

    @abstractmethod
    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
        """A zeroed buffer that lives until `free` or `close`."""

    @abstractmethod
    def free(self, tensor: Tensor) -> None: ...

    @abstractmethod
    def upload(self, tensor: Tensor, array: np.ndarray) -> None:
        """Copy an array of the tensor's shape and type in. The array may be reused at once."""

    @abstractmethod
    def download(self, *tensors: Tensor) -> list[np.ndarray]:
        """Wait once, and return copies that the caller owns."""

    @abstractmethod
    def copy_rows(self, source: Tensor, target: Tensor, moves: Sequence[tuple[int, int]]) -> None:
        """For each (i, j): `target[j, :, :n] = source[i, :, :n]`.

        Both are [rows, heads, length, dim], and n is the shorter length. No row is both read and written.
        """

    @abstractmethod
    def load(self, graph: Path) -> None:
        """Make a graph ready. `run` does so on first use."""

    @abstractmethod
    def run(self, graph: Path, tensors: Mapping[str, Tensor], *, recurring: bool = True) -> None:
        """Run a graph on the tensors that its inputs and outputs name. Other entries are ignored.

        `recurring=False` says that these addresses are unlikely to come again, so the call is not
        worth capturing.
        """

    @abstractmethod
    def bucket(self, axis: Axis, size: int) -> int:
        """The size to pad to: at least `size`, and within `limit(axis)`."""

    @abstractmethod
    def close(self) -> None: ...

    def limit(self, axis: Axis) -> int | None:
        """The largest size that the engine takes, where it is less than the bundle allows."""
        return None

    def buckets(self, axis: Axis, most: int) -> list[int]:
        """The sizes up to `bucket(axis, most)` that `warmup` should run ahead of time."""
        return [self.bucket(axis, 1)]

    def synchronize(self) -> None:
        self.download()
