"""SpecDec's drafter: the output so far and some masks in, a whole block out of one pass."""

from collections.abc import Sequence

import numpy as np

from seqdraft.engines.base import Tensor
from seqdraft.runtime.drafters.base import Draft
from seqdraft.runtime.drafters.small import SmallDecoder
from seqdraft.runtime.model.caches import INT
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.rules import Ids


class NarDrafter(SmallDecoder):
    def draft(self, rows: Sequence[Row], block_size: int) -> list[Draft]:
        count = self._length(rows, block_size)
        masks = tuple(range(self._start + 1, self._start + count))  # the newest token's own place gives the first
        starts, unread = self._unread(rows, self._batch.max_block + 1 - len(masks))
        tensors = self._run(rows, starts, unread, masks)
        ids, confidence = (
            array.tolist() for array in self._batch.engine.download(tensors["ids"], tensors["confidence"])
        )
        drafts = []
        for row in rows:
            self._remember(row)
            places = slice(first := len(unread[row.slot]) - 1, first + count)
            drafts.append(Draft(ids[row.slot][places], confidence[row.slot][places]))
        return drafts

    def _read(self, starts: Sequence[int], blocks: Sequence[Ids]) -> None:
        self._run((), starts, blocks, ())

    def _run(self, rows: Sequence[Row], starts: Sequence[int], known: Sequence[Ids], masks: Ids) -> dict[str, Tensor]:
        tensors = self._inputs(
            rows, starts, [tokens + masks for tokens in known], [len(tokens) - 1 for tokens in known]
        )
        reach = np.zeros(tensors["tokens"].shape, INT)
        for slot, tokens in enumerate(known):
            reach[slot, len(tokens) : len(tokens) + len(masks)] = range(len(masks) - 1, -1, -1)
        tensors |= self._outputs(reach.shape[1]) | {"reach": self._put("reach", reach)}
        self._batch.engine.run(self._graph, tensors)
        return tensors
