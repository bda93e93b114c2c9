"""The rows that are being decoded together, and the slots that hold their caches."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import ENCODER, attention_names
from seqdraft.bundle.manifest import FLOAT_TYPES
from seqdraft.engines.base import Engine, Tensor
from seqdraft.errors import OptionError
from seqdraft.runtime.model.caches import INT, Extent, Field, Pool, Scratch
from seqdraft.runtime.model.encoder import Encoder, Sources
from seqdraft.runtime.row import Row

SETTLED = 12  # calls between one copy of the caches and another that only narrows them: about what it takes to pay


class Batch:
    """Rows fill the first slots of the pool without gaps, so a graph runs on the start of each buffer."""

    def __init__(self, engine: Engine, bundle: Bundle, max_cache_bytes: int | None = None) -> None:
        manifest = bundle.manifest
        self.engine, self.bundle = engine, bundle
        self.rows: list[Row] = []
        self.max_source = min(manifest.capacity.source, engine.limit("source") or manifest.capacity.source)
        self.max_block = min(manifest.capacity.block, (engine.limit("block") or 1 << 30) - 1)
        self.scratch = Scratch(engine)
        self.pool = Pool(engine, self.scratch, {"source": self.max_source, "capacity": manifest.capacity.cache})
        stack, dtype = manifest.architecture.decoder, FLOAT_TYPES[manifest.precision]
        axes: dict[str, Extent] = {"cross": "source", "self": "capacity"}
        fields = [
            Field(name, axis, stack.heads, stack.head_dim, dtype)
            for kind, axis in axes.items()
            for name in attention_names(kind, stack.layers)
        ]
        self.encoder = Encoder(bundle.graph(ENCODER if self.runs_on_cpu(ENCODER) else "encoder"), tuple(fields))
        self.max_rows = self._max_rows(max_cache_bytes)
        self._shared: dict[str, Tensor] = {}
        self._calls = 0  # since the caches were last laid out
        self._sources = Sources(engine, self.scratch, self.pool, manifest.architecture.width)

    @property
    def size(self) -> int:
        """The batch dimension of a call: the rows, padded to the engine's bucket."""
        return self.engine.bucket("batch", len(self.rows))

    def runs_on_cpu(self, graph: str) -> bool:
        """Whether this is the CPU, and the bundle has that graph for it."""
        return self.engine.device == "cpu" and f"{graph}.onnx" in self.bundle.manifest.files

    def seat(
        self,
        leaving: Collection[Row],
        joining: Sequence[Sequence[Row]],
        extra: Sequence[Encoder] = (),
        upcoming: Iterable[Sequence[Row]] = (),
    ) -> None:
        """Free some rows' slots and give others theirs. Rows that join as one group share a source.

        `upcoming` are the groups that will join next, longest first. A few may be encoded ahead.
        """
        staying = [row for row in self.rows if row not in leaving]
        new = [row for group in joining for row in group]
        count = len(staying) + len(new)
        free = sorted(set(range(count)) - {row.slot for row in staying}, reverse=True)
        outside = [row for row in staying if row.slot >= count]
        moves = [(row.slot, free.pop()) for row in outside]
        self.pool.move(moves)
        for row, (_, slot) in zip(outside, moves, strict=True):
            row.slot = slot
        for row in new:
            row.slot = free.pop()
        self.rows = sorted(staying + new, key=lambda row: row.slot)
        if new:
            self._make_room(staying, [field for encoder in (self.encoder, *extra) for field in encoder.fields])
            self._sources.fill(joining, (self.encoder, *extra), upcoming)
        if self.rows:
            lengths = self.padded([len(row.source) for row in self.rows], 1)
            self._shared = {"source_lengths": self.scratch.put("source_lengths", lengths)}

    def tensors(self, positions: int = 0) -> dict[str, Tensor]:
        """The caches, with room for that many positions, and `source_lengths`. The caller owns the dict."""
        self._calls += 1
        if positions > self.pool.extents["capacity"]:
            self._resize("capacity", positions, range(len(self.rows)))
        return self.pool.tensors(self.size) | self._shared

    def padded(self, values: Sequence[int], filler: int = 0) -> np.ndarray:
        """One value for each row -> [size]"""
        return np.array([*values, *[filler] * (self.size - len(values))], INT)

    def clear(self) -> None:
        """Forget every row and buffer. After a failure a cache may hold NaN, which a mask does not hide."""
        self.rows = []
        self._sources.forget()
        self.pool.clear()
        self.scratch.clear()

    def _max_rows(self, max_cache_bytes: int | None) -> int:
        most, each = self.engine.limit("batch") or 1 << 16, self.pool.row_bytes(self.encoder.fields)
        if max_cache_bytes is None:
            return most
        most = min(most, max_cache_bytes // each)
        while most and self.engine.bucket("batch", most) * each > max_cache_bytes:
            most -= 1
        if not most:
            raise OptionError(
                f"max_cache_bytes is {max_cache_bytes:,}, but one row's caches take {each:,} bytes. "
                "Raise it, or export with a smaller --max-source and --max-output."
            )
        return most

    def _make_room(self, staying: Sequence[Row], fields: Sequence[Field]) -> None:
        live = [row.slot for row in staying]
        doubled = min(1 << (len(self.rows) - 1).bit_length(), self.max_rows)
        self.pool.provide(fields, self.engine.bucket("batch", doubled), live)
        longest = max(len(row.source) for row in self.rows)
        # An output is usually about as long as its source. A wrong guess only costs a copy.
        positions = max(min(longest, 48), *(row.cached + 1 for row in self.rows))
        needs: dict[Extent, int] = {"source": longest, "capacity": positions}
        slack = 0.75 if self._calls >= SETTLED else 0
        for axis, need in needs.items():
            if not live or not slack * self.pool.extents[axis] < need <= self.pool.extents[axis]:
                self._resize(axis, need, live)

    def _resize(self, axis: Extent, size: int, live: Sequence[int]) -> None:
        before = self.pool.extents[axis]
        self.pool.resize(axis, size, live)
        if self.pool.extents[axis] != before:
            self._calls = 0
