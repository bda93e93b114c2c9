"""The runtime's buffers: a pool of row slots for the caches, and scratch space for everything else."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from seqdraft.bundle.graphs import updated
from seqdraft.engines.base import Engine, Tensor

FLOAT = np.dtype(np.float32)
INT = np.dtype(np.int64)

Extent = Literal["source", "capacity"]


class Field(NamedTuple):
    """One cache tensor: [slots, heads, extent, dim]."""

    name: str
    axis: Extent
    heads: int
    dim: int
    dtype: np.dtype


class Scratch:
    """Named buffers that are reused at any shape, and replaced only by a larger one."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._buffers: dict[tuple[str, np.dtype], Tensor] = {}
        self._latest: dict[str, Tensor] = {}  # most steps have the shapes of the one before

    def get(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
        if (latest := self._latest.get(name)) and latest.shape == shape and latest.dtype is dtype:
            return latest
        size, buffer = 1, self._buffers.get((name, dtype))
        for length in shape:
            size *= length
        if buffer is None or buffer.shape[0] < size:
            if buffer is not None:
                self._latest.pop(name, None)
                self._engine.free(self._buffers.pop((name, dtype)))
            buffer = self._engine.allocate((1 << (size - 1).bit_length(),), dtype)
            self._buffers[name, dtype] = buffer
        self._latest[name] = Tensor(buffer.address, shape, dtype)
        return self._latest[name]

    def put(self, name: str, array: np.ndarray) -> Tensor:
        tensor = self.get(name, array.shape, array.dtype)
        self._engine.upload(tensor, array)
        return tensor

    def clear(self) -> None:
        self._latest.clear()
        while self._buffers:
            self._engine.free(self._buffers.popitem()[1])


class Pool:
    """Caches, allocated at their largest and viewed at the extent that the rows in them need.

    A view is a contiguous start of its buffer, so graphs never read unused width. Changing an extent
    lays the live rows out again; an ordinary step copies nothing.
    """

    def __init__(self, engine: Engine, scratch: Scratch, largest: dict[Extent, int]) -> None:
        self._engine, self._scratch, self.largest = engine, scratch, largest
        self.extents: dict[Extent, int] = {"source": 0, "capacity": 0}
        self._slots = 0
        self._buffers: dict[Field, Tensor] = {}
        self._views: tuple[int, dict[str, Tensor]] | None = None

    def row_bytes(self, fields: Iterable[Field]) -> int:
        return sum(field.heads * self.largest[field.axis] * field.dim * field.dtype.itemsize for field in fields)

    def provide(self, fields: Iterable[Field], slots: int, live: Sequence[int]) -> None:
        """Make sure that these fields exist and that there are this many slots, keeping the `live` ones."""
        if slots > self._slots:
            self._slots, self._views = slots, None
            for field, old in self._buffers.items():
                self._buffers[field] = self._allocate(field)
                if live:
                    kept = old.view(max(live) + 1, *self.view(field).shape[1:])
                    self._engine.copy_rows(kept, self.view(field), [(slot, slot) for slot in live])
                self._engine.free(old)
        for field in fields:
            if field not in self._buffers:
                self._buffers[field], self._views = self._allocate(field), None

    def resize(self, axis: Extent, size: int, live: Sequence[int]) -> None:
        """View an axis at the engine's bucket for `size`, keeping the contents of the `live` slots."""
        extent = min(self._engine.bucket(axis, size), self.largest[axis])
        if extent == self.extents[axis]:
            return
        same = [(slot, slot) for slot in live]
        for field in self._buffers:
            if live and field.axis == axis:
                shape = (max(live) + 1, field.heads, extent, field.dim)
                spare = self._scratch.get("pool.spare", shape, field.dtype)
                self._engine.copy_rows(self.view(field), spare, same)
                self._engine.copy_rows(spare, self._buffers[field].view(*shape), same)
        self.extents[axis], self._views = extent, None

    def move(self, moves: Sequence[tuple[int, int]], axis: Extent | None = None) -> None:
        """Copy slots to other slots, in every field or in those along one axis."""
        for field in self._buffers if moves else ():
            if axis in (None, field.axis):
                self._engine.copy_rows(view := self.view(field), view, moves)

    def view(self, field: Field, rows: int | None = None) -> Tensor:
        return self._buffers[field].view(rows or self._slots, field.heads, self.extents[field.axis], field.dim)

    def tensors(self, rows: int) -> dict[str, Tensor]:
        """Every field's first `rows` slots by graph name, with each cache's output bound over its input."""
        if self._views is None or self._views[0] != rows:
            views = {field.name: self.view(field, rows) for field in self._buffers}
            written = [field.name for field in self._buffers if field.axis == "capacity"]
            self._views = (rows, views | {updated(name): views[name] for name in written})
        return self._views[1]

    def clear(self) -> None:
        self._slots, self._views = 0, None
        while self._buffers:
            self._engine.free(self._buffers.popitem()[1])

    def _allocate(self, field: Field) -> Tensor:
        return self._engine.allocate((self._slots, field.heads, self.largest[field.axis], field.dim), field.dtype)
