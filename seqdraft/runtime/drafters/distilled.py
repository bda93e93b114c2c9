"""What the drafters that `seqdraft train` makes share at run time: their caches, and the verifier's states."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from seqdraft.bundle.drafters import DrafterConfig
from seqdraft.runtime.drafters.trained import TrainedDrafter
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.model.block import chain_distances
from seqdraft.runtime.model.caches import INT
from seqdraft.runtime.model.launch import Arrays, Tensors
from seqdraft.runtime.row import RowState

NOWHERE = 1 << 20  # a place past any block


class DistilledDrafter(TrainedDrafter):
    config_type = DrafterConfig

    @cached_property
    def start(self) -> int:
        """Its first token, which follows the vocabulary. nar's masks come after that."""
        return self.batch.bundle.manifest.architecture.decoder.vocab_size

    def state_inputs(self, rows: Sequence[RowState], places: Sequence[int]) -> tuple[Arrays, Tensors]:
        """The state that chose each row's newest token, and by slot, the place in the block that reads it."""
        size = self.batch.size
        newest = {row.slot.index: state for row in rows if (state := row.slot.newest_state)}
        states = next((holder for holder, _ in newest.values()), self.verifier.states)
        stated, chosen = [NOWHERE] * size, [0] * size
        for index, (holder, node) in newest.items():
            if holder is states:
                stated[index], chosen[index] = places[index], node
        arrays = {"stated": np.array(stated, INT), "state_places": np.array(chosen, INT)}
        return arrays | {"source_lengths": self.batch.source_lengths}, {"states": states.tensor()}


class CachingDrafter(DistilledDrafter):
    """A drafter with a self-attention cache, which may be any number of steps behind."""

    def filled(self, most: int) -> list[int]:
        """By slot: how many places of its cache are in use, up to `most`."""
        return self.batch.padded([min(row.slot.drafter_filled(self.config.kind), most) for row in self.batch.rows])

    def unread(self, rows: Sequence[RowState], most: int) -> tuple[list[int], list[Ids]]:
        """By slot: the place to write at, and up to `most` tokens that end with the newest.

        Any earlier ones are read into the cache here. A row that is not among `rows` gets a dummy token,
        which lands past all that its cache is known to hold.
        """
        batch, kind = self.batch, self.config.kind
        starts = self.filled(batch.max_output - 1)
        unread: list[Ids] = [(0,)] * len(starts)
        for row in rows:
            tokens, index = (self.start, *row.output), row.slot.index
            starts[index] = min(starts[index], row.slot.drafter_reads(kind, tokens))
            unread[index] = tokens[starts[index] :]
        while max(map(len, unread)) > most:
            early = [tokens[: min(len(tokens) - 1, batch.max_block + 1)] for tokens in unread]
            inputs = self.block_inputs((), starts, [tokens or (0,) for tokens in early], [0] * len(starts))
            self.run([self.part(*inputs)])
            starts = [start + len(tokens) for start, tokens in zip(starts, early, strict=True)]
            unread = [tokens[len(read) :] for tokens, read in zip(unread, early, strict=True)]
        return starts, unread

    def block_inputs(
        self, rows: Sequence[RowState], starts: list[int], blocks: Sequence[Ids], newest: Sequence[int]
    ) -> tuple[Arrays, Tensors]:
        """A chain in each slot, whose `newest` real token is picked."""
        width = self.batch.engine.bucket("block", max(map(len, blocks)))
        arrays, states = self.state_inputs(rows, newest)
        arrays["tokens"] = np.array([block + (0,) * (width - len(block)) for block in blocks], INT)
        arrays["starts"], arrays["picks"] = np.array(starts, INT), np.array(newest, INT)[:, None]
        arrays["positions"] = arrays["starts"][:, None] + np.arange(width)
        arrays["distances"] = chain_distances(self.batch.reserve(max(starts) + width), self.reach)[arrays["positions"]]
        return arrays, states
