"""The SpecDec authors' own drafter, converted from fairseq. It reads the whole output again for each draft."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from seqdraft.bundle.drafters import SpecDecConfig, read_config
from seqdraft.bundle.graphs import Graphs, aligned
from seqdraft.runtime.drafters.trained import OnePassDrafter
from seqdraft.runtime.model.caches import FLOAT, INT, Field, attention_fields
from seqdraft.runtime.model.decoder import Decoder
from seqdraft.runtime.model.encoder import Encoder
from seqdraft.runtime.model.launch import Arrays, Tensors
from seqdraft.runtime.request.tokenizer import Text
from seqdraft.runtime.row import Row

MASK = 3  # fairseq's <unk>


class SpecDecDrafter(OnePassDrafter):
    def __init__(self, verifier: Decoder, text: Text, folder: Path, graphs: Graphs) -> None:
        super().__init__(verifier, text, folder, graphs)
        config = read_config(folder, SpecDecConfig)
        fields = attention_fields("nar.cross", "source", config.architecture.decoder, self.graph.target, self.dtype)
        if config.copies:
            fields.append(Field("nar.embedded", "source", 1, config.architecture.width, FLOAT))
        self.encoders, self.reach = [Encoder(graphs["source"], tuple(fields))], config.block

    def inputs(self, rows: Sequence[Row], count: int, picks: int) -> tuple[Arrays, Tensors]:
        batch, most = self.batch, aligned(self.batch.bundle.manifest.capacity.cache)
        # Masks see each other, so it gets as many as it was trained with, however few are wanted.
        ends = {row.slot: min(len(row.output) + self.reach, batch.bundle.manifest.capacity.cache) for row in rows}
        tokens = np.full((batch.size, min(batch.engine.bucket("keys", max(ends.values())), most)), MASK, INT)
        places = np.zeros((batch.size, picks), INT)
        for row in rows:
            tokens[row.slot, : len(row.output)] = row.output
            places[row.slot, :count] = range(len(row.output), len(row.output) + count)
        lengths = np.array([ends.get(slot, 1) for slot in range(batch.size)], INT)
        return {"tokens": tokens, "picks": places, "lengths": lengths, "source_lengths": batch.source_lengths}, {}
