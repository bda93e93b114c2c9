"""What the drafters that `seqdraft train` makes share at run time: their graphs, caches and inputs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from seqdraft.bundle.drafters import Config, read_config
from seqdraft.bundle.graphs import attention_names
from seqdraft.bundle.manifest import FLOAT_TYPES
from seqdraft.engines.base import Tensor
from seqdraft.runtime.model.caches import FLOAT, INT, Extent, Field
from seqdraft.runtime.model.decoder import Decoder
from seqdraft.runtime.model.encoder import Encoder
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.rules import Ids, shared_length

NOWHERE = 1 << 20  # a place past any block


class SmallDrafter:
    """Its caches lie beside the verifier's, so its graphs run on every slot, whichever rows it is asked about."""

    def __init__(self, verifier: Decoder, folder: Path) -> None:
        """`verifier` is the decoder that it drafts for, which may be the twin."""
        self._verifier, self._batch = verifier, verifier.batch
        self._config = config = read_config(folder, Config)
        self._graph, manifest = folder / "draft.onnx", verifier.batch.bundle.manifest
        self._start = manifest.architecture.decoder.vocab_size  # its own first token; nar's masks follow
        self._state_width = manifest.architecture.width
        kind, shape = config.kind, (config.heads, config.width // config.heads, FLOAT_TYPES[manifest.precision])
        fields = [Field(f"{kind}.source", "source", 1, 1, INT)]
        if config.copies:
            fields.append(Field(f"{kind}.pointer", "source", 1, config.width, FLOAT))
        axes: dict[str, Extent] = {} if kind == "blockwise" else {"cross": "source", "self": "capacity"}
        for cache, axis in axes.items():
            fields += [Field(f"{kind}.{name}", axis, *shape) for name in attention_names(cache, config.layers)]
        self.encoders = [Encoder(folder / "source.onnx", tuple(fields))]

    def load(self) -> None:
        for graph in (self.encoders[0].graph, self._graph):
            self._batch.engine.load(graph)

    def _length(self, rows: Sequence[Row], block_size: int) -> int:
        """How many tokens to draft in one pass. Where verifying them is dear, the far ones would go unused."""
        most = max(1, min(block_size, self._config.block))
        if rows[0].fixed_block:
            return most
        return min(most, max(2, round(1.25 / self._verifier.costs.slope(self._batch.size) ** 0.5)))

    def _put(self, name: str, values: np.ndarray) -> Tensor:
        return self._batch.scratch.put(f"drafter.{name}", values)

    def _outputs(self, width: int, name: object = "") -> dict[str, Tensor]:
        get, shape = self._batch.scratch.get, (self._batch.size, width)
        return {
            "ids": get(f"drafter.ids{name}", shape, INT),
            "confidence": get(f"drafter.confidence{name}", shape, FLOAT),
        }

    def _state(self, rows: Sequence[Row], places: Sequence[int]) -> dict[str, Tensor]:
        """The verifier's state that chose each row's newest token, and the place in the block that reads it."""
        batch = self._batch
        state = batch.scratch.get("drafter.state", (batch.size, 1, 1, self._state_width), FLOAT)
        stated = np.full(batch.size, NOWHERE, INT)
        moves: dict[Tensor, list[tuple[int, int]]] = {}
        for row in rows:
            if row.newest_state:
                hidden, place = row.newest_state
                moves.setdefault(hidden, []).append((place, row.slot))
                stated[row.slot] = places[row.slot]
        for hidden, listed in moves.items():
            batch.engine.copy_rows(hidden.view(hidden.shape[0] * hidden.shape[1], *state.shape[1:]), state, listed)
        return {"state": state, "stated": self._put("stated", stated)}


class SmallDecoder(SmallDrafter, ABC):
    """A drafter with a self-attention cache, which may be any number of steps behind."""

    def _unread(self, rows: Sequence[Row], most: int) -> tuple[list[int], list[Ids]]:
        """By slot: the position to write at, and up to `most` tokens that end with the newest.

        Any earlier ones are read into the cache here. A row that is not among `rows` gets a dummy token,
        which lands past all that its cache is known to hold.
        """
        batch = self._batch
        starts = [min(len(self._held(row)), batch.bundle.manifest.capacity.output - 1) for row in batch.rows]
        unread: list[Ids] = [(0,)] * len(starts)
        for row in rows:
            tokens = (self._start, *row.output)
            start = starts[row.slot] = min(starts[row.slot], shared_length(self._held(row), tokens[:-1]))
            unread[row.slot] = tokens[start:]
        while max(map(len, unread)) > most:
            early = [tokens[: min(len(tokens) - 1, batch.max_block + 1)] for tokens in unread]
            self._read(starts, [tokens or (0,) for tokens in early])
            starts = [start + len(tokens) for start, tokens in zip(starts, early, strict=True)]
            unread = [tokens[len(read) :] for tokens, read in zip(unread, early, strict=True)]
        return starts, unread

    def _held(self, row: Row) -> Ids:
        """The tokens in a row's cache. Any of them may since have been rejected, the twin's too."""
        # By graph, not by drafter: `auto`, the twin and a call that names this kind each have one, with one cache.
        held: Ids = row.state.get(self._graph, ())
        return held

    def _remember(self, row: Row, guessed: Sequence[int] = ()) -> None:
        row.state[self._graph] = (self._start, *row.output, *guessed)

    def _inputs(
        self, rows: Sequence[Row], starts: Sequence[int], blocks: Sequence[Ids], newest: Sequence[int], ahead: int = 0
    ) -> dict[str, Tensor]:
        """A call on each slot's block, whose newest real token is at `newest`. The caches get room for `ahead` more."""
        batch = self._batch
        width = min(batch.engine.bucket("block", max(map(len, blocks))), batch.max_block + 1)
        tokens = np.zeros((batch.size, width), INT)
        for slot, block in enumerate(blocks):
            tokens[slot, : len(block)] = block
        end = max(start + max(width, place + 1 + ahead) for start, place in zip(starts, newest, strict=True))
        given = {"tokens": self._put("tokens", tokens), "positions": self._put("positions", batch.padded(starts))}
        return batch.tensors(end) | given | self._state(rows, newest)

    @abstractmethod
    def _read(self, starts: Sequence[int], blocks: Sequence[Ids]) -> None:
        """Write each slot's block into the cache, and draft nothing."""
