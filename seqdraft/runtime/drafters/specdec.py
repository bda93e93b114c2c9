"""The SpecDec authors' own drafter, converted from fairseq. It reads the whole output again for each draft."""

from collections.abc import Sequence

import numpy as np

from seqdraft.bundle.drafters import SpecDecConfig
from seqdraft.bundle.graphs import aligned
from seqdraft.runtime.drafters.trained import OnePassDrafter
from seqdraft.runtime.model.caches import INT
from seqdraft.runtime.model.launch import Arrays, Tensors
from seqdraft.runtime.row import RowState

MASK = 3  # fairseq's <unk>


class SpecDecDrafter(OnePassDrafter):
    config_type = SpecDecConfig

    def inputs(self, rows: Sequence[RowState], count: int, predictions: int) -> tuple[Arrays, Tensors]:
        batch, most = self.batch, aligned(self.batch.bundle.manifest.capacity.cache)
        # The mask tokens attend to each other, so the drafter always gets as many as it was trained with.
        ends = {row.slot.index: min(len(row.output) + self.reach, batch.bundle.manifest.capacity.cache) for row in rows}
        tokens = np.full((batch.size, min(batch.engine.bucket("keys", max(ends.values())), most)), MASK, INT)
        places = np.zeros((batch.size, predictions), INT)
        for row in rows:
            tokens[row.slot.index, : len(row.output)] = row.output
            places[row.slot.index, :count] = range(len(row.output), len(row.output) + count)
        lengths = np.array([ends.get(slot, 1) for slot in range(batch.size)], INT)
        arrays = {"tokens": tokens, "logits_indices": places, "lengths": lengths}
        return arrays | {"source_lengths": batch.source_lengths}, {}
