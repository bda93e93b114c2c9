"""Blockwise Parallel Decoding: Medusa-like heads on the verifier's hidden state that chose the newest token."""

from collections.abc import Sequence

import numpy as np

from seqdraft.runtime.drafters.distilled import DistilledDrafter
from seqdraft.runtime.drafters.trained import OnePassDrafter
from seqdraft.runtime.model.caches import INT
from seqdraft.runtime.model.launch import Arrays, Tensors
from seqdraft.runtime.row import RowState


class BlockwiseDrafter(DistilledDrafter, OnePassDrafter):
    def inputs(self, rows: Sequence[RowState], count: int, predictions: int) -> tuple[Arrays, Tensors]:
        size = self.batch.size
        arrays, states = self.state_inputs(rows, [0] * size)
        arrays["tokens"] = newest = np.zeros((size, 1), INT)
        for row in rows:
            newest[row.slot.index] = row.output[-1] if row.output else self.start
        arrays["logits_indices"] = np.broadcast_to(np.minimum(np.arange(predictions), count - 1), (size, predictions))
        return arrays, states
