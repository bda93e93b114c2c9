"""The runtime's buffers: a pool of row slots for the caches, and scratch space for everything else."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from seqdraft.bundle.graphs import Graph, updated
from seqdraft.engines.base import Copy, Engine, Tensor, row_copies

FLOAT = np.dtype(np.float32)
INT = np.dtype(np.int64)
INT32 = np.dtype(np.int32)

Extent = Literal["source", "capacity"]  # a cache's sequence axis: cross-attention's, or self-attention's


class CacheField(NamedTuple):
    """One cache tensor: [slots, heads, extent, dim]."""

    name: str
    axis: Extent | None  # None for an extent of 1
    heads: int
    dim: int
    dtype: np.dtype

    def shape(self, rows: int, extents: Mapping[Extent, int]) -> tuple[int, int, int, int]:
        return rows, self.heads, extents[self.axis] if self.axis else 1, self.dim


def field_of(graph: Graph, name: str) -> CacheField:
    dtype, (_, heads, axis, dim) = graph.signature[name]
    return CacheField(name, cast(Extent, axis) if isinstance(axis, str) else None, int(heads), int(dim), dtype)


def source_fields(graph: Graph) -> tuple[CacheField, ...]:
    """The caches that an encoder's graph writes, such as cross-attention keys. `memory` is kept only on request."""
    return tuple(field_of(graph, name) for name in graph.outputs if name != "memory")


def output_fields(graph: Graph) -> tuple[CacheField, ...]:
    """The caches that a decoder's graph writes for each token."""
    return tuple(field_of(graph, name) for name, kind in graph.signature.items() if "capacity" in kind.dims)


class Scratch:
    """Named buffers that are reused at any shape, and replaced only by a larger one."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._buffers: dict[tuple[str, np.dtype], Tensor] = {}
        self.views: dict[str, dict[Any, Any]] = {}  # each launcher's cached launches, whose arrays keep buffers alive

    def forget_views(self) -> None:
        for views in self.views.values():
            views.clear()

    def get(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
        return Tensor(self.whole(name, math.prod(shape), dtype).address, shape, dtype)

    def whole(self, name: str, size: int, dtype: np.dtype) -> Tensor:
        """The flat buffer of this name, grown to at least `size` elements."""
        if (buffer := self._buffers.get((name, dtype))) is None or buffer.shape[0] < size:
            if buffer is not None:
                self._engine.free(self._buffers.pop((name, dtype)))
            buffer = self._buffers[name, dtype] = self._engine.allocate((1 << (size - 1).bit_length(),), dtype)
        return buffer

    def clear(self) -> None:
        while self._buffers:
            self._engine.free(self._buffers.popitem()[1])


class Pool:
    """The KV caches, allocated at their largest size and viewed at the extent that the current rows need.

    A view is a contiguous prefix of its buffer, so graphs never read unused width. Changing an extent copies the live
    rows into the new layout. An ordinary step copies nothing.
    """

    def __init__(self, engine: Engine, scratch: Scratch, largest: dict[Extent, int]) -> None:
        self._engine, self._scratch, self.largest = engine, scratch, largest
        self.extents: dict[Extent, int] = {"source": 0, "capacity": 0}
        self.slots = 0
        self._buffers: dict[CacheField, Tensor] = {}
        self._views: tuple[int, dict[str, Tensor]] | None = None

    def row_bytes(self, fields: Iterable[CacheField]) -> int:
        return sum(math.prod(field.shape(1, self.largest)) * field.dtype.itemsize for field in fields)

    def bytes_for(self, rows: int) -> int:
        """The bytes that the caches of this many rows take at the present extents."""
        return sum(math.prod(field.shape(rows, self.extents)) * field.dtype.itemsize for field in self._buffers)

    def shrink(self, slots: int, live: Sequence[int]) -> None:
        """Move to fresh buffers of this many slots, whose pages cost nothing until they are touched."""
        self.slots = slots
        self._reallocate(list(self._buffers), live)

    def provide(self, fields: Iterable[CacheField], slots: int, live: Sequence[int]) -> None:
        """Make sure that these fields exist and that there are this many slots, keeping the `live` slots' contents."""
        if slots > self.slots:
            self.slots = slots
            self._reallocate(list(self._buffers), live)
        for field in fields:
            if field not in self._buffers:
                self._buffers[field], self._views = self._allocate(field), None

    def resize(self, axis: Extent, size: int, live: Sequence[int]) -> None:
        """View an axis at the engine's bucket for `size`, keeping the contents of the `live` slots."""
        fields = [field for field in self._buffers if field.axis == axis]
        if size > self.largest[axis]:  # several beams share one row, and can pass the length of an output
            self.largest[axis] = self._engine.bucket(axis, 2 * self.largest[axis])
            self._reallocate(fields, live)
        extent = min(self._engine.bucket(axis, size), self.largest[axis])
        if extent == self.extents[axis]:
            return
        same, copies = [(slot, slot) for slot in live], []
        # A cache with one head and only its first slot live has the same layout at every extent, and needs no copy.
        if moving := [field for field in fields if live and (max(live) or field.heads > 1)]:
            shapes = {field: (max(live) + 1, field.heads, extent, field.dim) for field in moving}
            most = max(map(math.prod, shapes.values()))
            # The copy goes through a spare buffer, whose old contents end up in the cache's padding. Each dtype has its
            # own spare buffer, since another dtype's bytes could read as NaN.
            for field, shape in shapes.items():
                spare = self._scratch.whole("pool.spare", most, field.dtype).view(*shape)
                copies += row_copies(self.view(field), spare, same)
                copies += row_copies(spare, self._buffers[field].view(*shape), same)
        self.copy(copies)
        self.extents[axis], self._views = extent, None

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        """Copy slots to other slots."""
        views = map(self.view, self._buffers) if moves else ()
        self.copy([copy for view in views for copy in row_copies(view, view, moves)])

    def reorder(self, fields: Iterable[CacheField], slot: int, start: int, places: Sequence[int]) -> bool:
        """Gather one slot's entries at `places` into a run from `start`. Return False for caches in device memory."""
        index = np.array(places)
        for field in fields:
            if (array := self._engine.view(self.view(field))) is None:
                return False
            array[slot, :, start : start + len(places)] = array[slot].take(index, axis=1)
        return True

    def copy(self, copies: Sequence[Copy]) -> None:
        if copies:
            self._engine.prepare(copies)()

    def view(self, field: CacheField, rows: int | None = None) -> Tensor:
        return self._buffers[field].view(*field.shape(rows or self.slots, self.extents))

    def tensors(self, rows: int) -> dict[str, Tensor]:
        """Every field's first `rows` slots by graph name, with each cache's output bound over its input."""
        if self._views is None or self._views[0] != rows:
            views = {field.name: self.view(field, rows) for field in self._buffers}
            self._views = (rows, views | {updated(name): view for name, view in views.items()})
        return self._views[1]

    def clear(self) -> None:
        self.slots, self._views = 0, None
        while self._buffers:
            self._engine.free(self._buffers.popitem()[1])

    def _reallocate(self, fields: Sequence[CacheField], live: Sequence[int]) -> None:
        self._views = None
        for field in fields:
            old, self._buffers[field] = self._buffers[field], self._allocate(field)
            if live:
                kept = old.view(max(live) + 1, *self.view(field).shape[1:])
                self.copy(row_copies(kept, self.view(field), [(slot, slot) for slot in live]))
            self._engine.free(old)

    def _allocate(self, field: CacheField) -> Tensor:
        return self._engine.allocate(field.shape(self.slots, self.largest), field.dtype)
