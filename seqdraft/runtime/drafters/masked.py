"""`nar`, after SpecDec's drafter. One pass over the output so far and some mask tokens gives a whole block."""

from collections.abc import Sequence

import numpy as np

from seqdraft.runtime.drafters.distilled import CachingDrafter
from seqdraft.runtime.drafters.trained import OnePassDrafter
from seqdraft.runtime.model.launch import Arrays, Tensors
from seqdraft.runtime.row import RowState


class NarDrafter(CachingDrafter, OnePassDrafter):
    def inputs(self, rows: Sequence[RowState], count: int, predictions: int) -> tuple[Arrays, Tensors]:
        # The newest token's own position gives the first drafted token.
        masks = tuple(range(self.start + 1, self.start + count))
        starts, unread = self.unread(rows, self.batch.max_block + 1 - len(masks))
        newest = [len(tokens) - 1 for tokens in unread]
        arrays, states = self.block_inputs(rows, starts, [tokens + masks for tokens in unread], newest)
        arrays["logits_indices"] = arrays["logits_indices"] + np.minimum(np.arange(predictions), count - 1)
        # The mask tokens attend to each other in both directions.
        mutual = np.subtract.outer(range(len(masks)), range(len(masks))) + 1 + self.reach
        for attention_mask, start, tokens in zip(arrays["attention_mask"], starts, unread, strict=True):
            attention_mask[len(tokens) :, start + len(tokens) :][: len(masks), : len(masks)] = mutual
        return arrays, states
