"""The SpecDec authors' own drafter, converted from fairseq. It reads the whole output again for each draft."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from seqdraft.bundle.drafters import SpecDecConfig, read_config
from seqdraft.bundle.graphs import attention_names
from seqdraft.bundle.manifest import FLOAT_TYPES
from seqdraft.runtime.drafters.base import Draft
from seqdraft.runtime.model.caches import FLOAT, INT, Field
from seqdraft.runtime.model.decoder import Decoder
from seqdraft.runtime.model.encoder import Encoder
from seqdraft.runtime.row import Row

MASK = 3  # fairseq's <unk>


class SpecDecDrafter:
    def __init__(self, verifier: Decoder, folder: Path) -> None:
        config, self._batch = read_config(folder, SpecDecConfig), verifier.batch
        stack, dtype = config.architecture.decoder, FLOAT_TYPES[self._batch.bundle.manifest.precision]
        names = attention_names("nar.cross", stack.layers)
        fields = [Field(name, "source", stack.heads, stack.head_dim, dtype) for name in names]
        if config.copies:
            fields.append(Field("nar.embedded", "source", 1, config.architecture.width, FLOAT))
        self.encoders = [Encoder(folder / "source.onnx", tuple(fields))]
        self._graph, self._masks = folder / "draft.onnx", config.block

    def load(self) -> None:
        for graph in (self.encoders[0].graph, self._graph):
            self._batch.engine.load(graph)

    def draft(self, rows: Sequence[Row], block_size: int) -> list[Draft]:
        batch = self._batch
        engine, scratch, most = batch.engine, batch.scratch, batch.pool.largest["capacity"]
        count = min(block_size, self._masks, batch.max_block)
        # Masks see each other, so it gets as many as it was trained with, however few are wanted.
        ends = {row.slot: min(len(row.output) + self._masks, most) for row in rows}
        tokens = np.full((batch.size, min(engine.bucket("capacity", max(ends.values())), most)), MASK, INT)
        places = np.zeros((batch.size, min(engine.bucket("block", count), batch.max_block + 1)), INT)
        for row in rows:
            tokens[row.slot, : len(row.output)] = row.output
            places[row.slot, :count] = range(len(row.output), len(row.output) + count)
        lengths = batch.padded([ends.get(row.slot, 1) for row in batch.rows], 1)
        tensors = batch.tensors() | {
            "tokens": scratch.put("nar.tokens", tokens),
            "places": scratch.put("nar.places", places),
            "lengths": scratch.put("nar.lengths", lengths),
            "ids": scratch.get("nar.ids", places.shape, INT),
            "confidence": scratch.get("nar.confidence", places.shape, FLOAT),
        }
        engine.run(self._graph, tensors)
        ids, confidence = engine.download(tensors["ids"], tensors["confidence"])
        confidence = np.nan_to_num(confidence)  # an overflow in a drafter should cost only time
        return [Draft(ids[row.slot, :count].tolist(), confidence[row.slot, :count].tolist()) for row in rows]
