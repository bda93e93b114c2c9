"""A tiny autoregressive decoder. Each call's output is the next one's input, so no token need leave the device."""

from collections.abc import Sequence
from pathlib import Path

from seqdraft.engines.base import Tensor
from seqdraft.runtime.drafters.base import Draft
from seqdraft.runtime.drafters.small import NOWHERE, SmallDecoder
from seqdraft.runtime.model.caches import INT
from seqdraft.runtime.model.decoder import Decoder
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.rules import Ids

LONGEST = 24  # tokens in a draft that stops when it is unsure
FEW = 4  # rows up to which 8-bit weights are the faster


class ArDrafter(SmallDecoder):
    def __init__(self, verifier: Decoder, folder: Path) -> None:
        super().__init__(verifier, folder)
        quantised = folder / "draft.cpu.onnx"
        self._for_few = quantised if verifier.batch.engine.device == "cpu" and quantised.exists() else self._graph

    def load(self) -> None:
        super().load()
        self._batch.engine.load(self._for_few)

    def draft(self, rows: Sequence[Row], block_size: int) -> list[Draft]:
        batch, engine = self._batch, self._batch.engine
        # Looking at each token is free on the CPU. On a GPU it would mean a wait, so the length is set beforehand.
        watching, fixed = engine.device == "cpu", rows[0].fixed_block
        count = block_size if fixed else min(block_size, LONGEST if watching else self._config.block)
        if not (count := min(count, max(row.room(count) for row in rows))):
            return [Draft((), ())] * len(rows)
        # A further token costs a call of the drafter and a place in the verifier's block.
        least = 0.0 if fixed else min(0.75, 0.3 + 2.5 * self._verifier.costs.slope(batch.size))
        tensors = self._first(rows, *self._unread(rows, batch.max_block + 1), ahead=count - 1)
        outputs: list[Tensor] = []
        tokens: list[list[int]] = [[] for _ in rows]
        confidence: list[list[float]] = [[] for _ in rows]
        chances = [1.0] * len(rows)
        for step in range(count):
            if step == 1:
                tensors["newest"] = self._put("zeros", batch.padded([]))
                tensors["stated"] = self._put("nowhere", batch.padded([], NOWHERE))
            if step:
                tensors["tokens"], tensors["positions"] = tensors["ids"], tensors["next_positions"]
                tensors |= self._step_outputs(step)
            engine.run(self._for_few if batch.size <= FEW else self._graph, tensors)
            outputs += [tensors["ids"], tensors["confidence"]]
            if watching or step == count - 1:
                arrays, outputs = [array.tolist() for array in engine.download(*outputs)], []
                for ids, values in zip(arrays[::2], arrays[1::2], strict=True):
                    for index, row in enumerate(rows):
                        (token,), (value,) = ids[row.slot], values[row.slot]
                        tokens[index].append(token)
                        confidence[index].append(value)
                        chances[index] *= 0.0 if token in row.rules.ends else 1.0 if fixed else value
                if not sum(chances) > least * len(rows):
                    break
        for row, drafted in zip(rows, tokens, strict=True):
            self._remember(row, drafted[:-1])  # the last was never read
        return list(map(Draft, tokens, confidence))

    def _read(self, starts: Sequence[int], blocks: Sequence[Ids]) -> None:
        self._batch.engine.run(self._graph, self._first((), starts, blocks))

    def _first(
        self, rows: Sequence[Row], starts: Sequence[int], blocks: Sequence[Ids], ahead: int = 0
    ) -> dict[str, Tensor]:
        newest = [len(block) - 1 for block in blocks]
        tensors = self._inputs(rows, starts, blocks, newest, ahead) | self._step_outputs(0)
        return tensors | {"newest": self._put("newest", self._batch.padded(newest))}

    def _step_outputs(self, step: int) -> dict[str, Tensor]:
        """Each step has buffers of its own, since TensorRT wants every address aligned."""
        positions = self._batch.scratch.get(f"drafter.positions{step}", (self._batch.size,), INT)
        return self._outputs(1, step) | {"next_positions": positions}
