"""Blockwise Parallel Decoding's heads, on the state that the verifier had when it chose the newest token."""

from collections.abc import Sequence

import numpy as np

from seqdraft.runtime.drafters.base import Draft
from seqdraft.runtime.drafters.small import SmallDrafter
from seqdraft.runtime.model.caches import INT
from seqdraft.runtime.row import Row


class BlockwiseDrafter(SmallDrafter):
    def draft(self, rows: Sequence[Row], block_size: int) -> list[Draft]:
        batch, count = self._batch, self._length(rows, block_size)
        width = min(batch.engine.bucket("block", count), batch.max_block + 1)
        heads = np.broadcast_to(np.arange(width, dtype=INT).clip(max=count - 1), (batch.size, width))
        newest = np.zeros(batch.size, INT)
        for row in rows:
            newest[row.slot] = row.output[-1] if row.output else self._start
        tensors = batch.tensors() | self._state(rows, [0] * batch.size) | self._outputs(width)
        tensors |= {"tokens": self._put("tokens", newest[:, None]), "heads": self._put("heads", heads.copy())}
        batch.engine.run(self._graph, tensors)
        ids, confidence = (array.tolist() for array in batch.engine.download(tensors["ids"], tensors["confidence"]))
        return [Draft(ids[row.slot][:count], confidence[row.slot][:count]) for row in rows]
