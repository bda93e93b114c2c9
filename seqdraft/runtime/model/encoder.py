"""Encoding sources into their rows' slots."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from seqdraft.bundle.graphs import Graph
from seqdraft.bundle.manifest import Audio, Tokens
from seqdraft.engines.base import Engine, Operation, Run, row_copies
from seqdraft.runtime.model.caches import FLOAT, INT, CacheField, Pool, Scratch
from seqdraft.runtime.model.launch import Binding, Launcher, LaunchPart, Spec, Tensors
from seqdraft.runtime.row import Features, RowState

# When one slot is refilled, its one short source is too little work to amortise reading the encoder's weights. So
# sources that are still waiting for a slot are encoded in the same batch, up to this many tokens in all.
PREFETCH_TOKENS = 320
MIN_LENGTH_RATIO = 0.8  # the shortest source in a chunk is at least this share of the longest


class Encoder(NamedTuple):
    """A graph that runs once for each source, with the caches that its decoder uses.

    The graph may read `source`, `source_lengths` and the main encoder's outputs. It writes every field except the
    self-attention caches.
    """

    graph: Graph
    fields: tuple[CacheField, ...]


class SourceEncoder:
    """Encodes a chunk of sources at a time, and holds the results until the next chunk is encoded."""

    def __init__(
        self, engine: Engine, scratch: Scratch, pool: Pool, memory: CacheField, source: Tokens | Audio
    ) -> None:
        """`memory` is the encoder's output."""
        self._engine, self._scratch, self._pool, self._memory = engine, scratch, pool, memory
        self._reads_audio = isinstance(source, Audio)
        self._launcher = Launcher(engine, scratch, "source")
        self._encoders: Sequence[Encoder] = ()
        self._results: Tensors = {}
        self._places: dict[RowState, int] = {}  # each encoded row's index in `_results`

    def fill(self, joining: Sequence[RowState], encoders: tuple[Encoder, ...], upcoming: Iterable[RowState]) -> None:
        """Give each row's slot its source, encoded in chunks of similar length."""
        if self._reads_audio:
            for row in joining:
                self._encode_audio(row, encoders)
            return
        if encoders != self._encoders:
            self.forget()
        rows = self._copy(sorted(joining, key=lambda row: -len(row.source)))
        while rows:
            width = min(self._engine.bucket("source", len(rows[0].source)), self._pool.largest["source"])
            chunk = [
                row for row in rows[: max(1, self._engine.encoder_tokens // width)] if self._fits_chunk(row, width)
            ]
            if len(chunk) == len(rows):
                room = max(0, PREFETCH_TOKENS // width - len(chunk))
                chunk += [row for row in islice(upcoming, room) if self._fits_chunk(row, width)]
            self._encode(chunk, width, encoders)
            rows = self._copy(rows)

    def forget(self) -> None:
        self._places = {}

    def _encode_audio(self, row: RowState, encoders: tuple[Encoder, ...]) -> None:
        """Encode one window of audio straight into its slot.

        One window is enough work for the device without batching, and its caches are too large to copy.
        """
        if not isinstance(row.source, Features):  # a warm-up row needs no real contents in its slot
            return
        # A draft model that shares the verifier's encoder only projects that encoder's output.
        name = "encoded" if encoders[0].graph.role == "project" else "features"
        width, values = self._pool.extents["source"], row.source.values
        shape = (1, width if name == "encoded" else len(values), values.shape[1])

        def operations(tensors: Tensors, *_: object) -> list[Operation]:
            tensors["memory"] = self._scratch.get("source.memory", self._memory.shape(1, {"source": width}), FLOAT)
            tensors |= {
                field.name: self._pool.view(field).rows(row.slot.index, 1) for field in _encoder_outputs(encoders)
            }
            return [Run.of(graph, tensors) for graph in dict.fromkeys(encoder.graph for encoder in encoders)]

        inputs = {"source": Spec((1, width), INT), "source_lengths": Spec((1,), INT), name: Spec(shape, FLOAT)}
        part = LaunchPart((row.slot.index, width, encoders), lambda: Binding(inputs, {}, operations))
        (arrays,), _, run, _ = self._launcher.get(part)
        arrays["source"][:], arrays["source_lengths"][:] = 0, len(row.source)
        arrays[name][0, : len(values)], arrays[name][0, len(values) :] = values, 0
        run()
        row.slot.encoders = encoders

    def _fits_chunk(self, row: RowState, width: int) -> bool:
        return len(row.source) <= width and self._engine.bucket("source", len(row.source)) >= MIN_LENGTH_RATIO * width

    def _encode(self, chunk: Sequence[RowState], width: int, encoders: tuple[Encoder, ...]) -> None:
        shape = self._engine.bucket("batch", len(chunk)), width
        launch = self._launcher.get(LaunchPart((shape, encoders), partial(self._bind, shape, encoders)))
        source, lengths = launch.arrays[0]["source"], launch.arrays[0]["source_lengths"]
        source[:], lengths[:] = 0, 1
        for index, row in enumerate(chunk):
            source[index, : len(row.source)], lengths[index] = row.source, len(row.source)
        launch.run()
        self._encoders, self._results = encoders, launch.tensors
        self._places = {row: index for index, row in enumerate(chunk)}

    def _bind(self, shape: tuple[int, int], encoders: Sequence[Encoder]) -> Binding:
        count, width = shape

        def operations(tensors: Tensors, *_: object) -> list[Operation]:
            for field in (*_encoder_outputs(encoders), self._memory):
                sizes = field.shape(count, {"source": width})
                tensors[field.name] = self._scratch.get(f"source.{field.name}", sizes, field.dtype)
            return [Run.of(encoder.graph, tensors) for encoder in encoders]

        return Binding({"source": Spec(shape, INT), "source_lengths": Spec((count,), INT)}, {}, operations)

    def _copy(self, rows: Sequence[RowState]) -> list[RowState]:
        """Copy the rows that have been encoded into their slots. Return the rows that have not."""
        others = [row for row in rows if row not in self._places]
        if moves := [(self._places.pop(row), row.slot.index) for row in rows if row in self._places]:
            ends = ((self._results[field.name], self._pool.view(field)) for field in _encoder_outputs(self._encoders))
            self._pool.copy([copy for source, target in ends for copy in row_copies(source, target, moves)])
        return others


def _encoder_outputs(encoders: Sequence[Encoder]) -> list[CacheField]:
    return [field for encoder in encoders for field in encoder.fields if field.axis != "capacity"]
