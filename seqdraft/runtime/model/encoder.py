"""Encoding sources into their rows' slots."""

from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seqdraft.engines.base import Engine, Tensor
from seqdraft.runtime.model.caches import FLOAT, INT, Field, Pool, Scratch
from seqdraft.runtime.row import Row

Group = Sequence[Row]  # rows that share a source

# A refilled slot brings one short source, too little work for a read of the encoder's weights.
# So waiting sources are encoded with it, up to this many tokens in all.
AHEAD = 320


class Encoder(NamedTuple):
    """A graph that runs once for each source, with the caches that its decoder uses.

    It may read `source`, `source_lengths` and the main encoder's `memory`. It writes each field that
    lies along the source.
    """

    graph: Path
    fields: tuple[Field, ...]


class Sources:
    """Encodes a chunk of sources at a time, and holds its results until the next."""

    def __init__(self, engine: Engine, scratch: Scratch, pool: Pool, width: int) -> None:
        """`width` is the model's."""
        self._engine, self._scratch, self._pool, self._width = engine, scratch, pool, width
        self._encoders: Sequence[Encoder] = ()
        self._results: dict[Field, Tensor] = {}
        self._places: dict[Row, int] = {}  # in the results, by a group's first row

    def fill(self, joining: Sequence[Group], encoders: Sequence[Encoder], upcoming: Iterable[Group]) -> None:
        """Give each group's slots their source, encoded in chunks of similar length."""
        if encoders != self._encoders:
            self.forget()
        groups = self._copy(sorted(joining, key=lambda group: -len(group[0].source)))
        while groups:
            width = min(self._engine.bucket("source", len(groups[0][0].source)), self._pool.largest["source"])
            chunk = groups[: max(1, self._engine.encoder_tokens // width)]
            chunk = [group for group in chunk if self._fits(group, width)]
            if len(chunk) == len(groups):
                room = max(0, AHEAD // width - len(chunk))
                chunk += [group for group in islice(upcoming, room) if self._fits(group, width)]
            self._encode(chunk, width, encoders)
            groups = self._copy(groups)

    def forget(self) -> None:
        self._places = {}

    def _fits(self, group: Group, width: int) -> bool:
        length = len(group[0].source)
        return length <= width and self._engine.bucket("source", length) >= 0.8 * width

    def _encode(self, chunk: Sequence[Group], width: int, encoders: Sequence[Encoder]) -> None:
        scratch, count = self._scratch, self._engine.bucket("batch", len(chunk))
        source, lengths = np.zeros((count, width), INT), np.ones(count, INT)
        for index, (row, *_) in enumerate(chunk):
            source[index, : len(row.source)], lengths[index] = row.source, len(row.source)
        self._results = {
            field: scratch.get(f"source.{field.name}", (count, field.heads, width, field.dim), field.dtype)
            for encoder in encoders
            for field in encoder.fields
            if field.axis == "source"
        }
        tensors = {field.name: tensor for field, tensor in self._results.items()} | {
            "source": scratch.put("source", source),
            "source_lengths": scratch.put("source.lengths", lengths),
            "memory": scratch.get("source.memory", (count, 1, width, self._width), FLOAT),
        }
        for encoder in encoders:
            self._engine.run(encoder.graph, tensors, recurring=False)
        self._encoders, self._places = encoders, {group[0]: index for index, group in enumerate(chunk)}

    def _copy(self, groups: Sequence[Group]) -> list[Group]:
        """Fill the slots of the groups that are among the results. Return the others."""
        others = [group for group in groups if group[0] not in self._places]
        places = [(self._places.pop(group[0]), group) for group in groups if group[0] in self._places]
        if moves := [(place, row.slot) for place, group in places for row in group]:
            for field, tensor in self._results.items():
                self._engine.copy_rows(tensor, self._pool.view(field), moves)
        return others
