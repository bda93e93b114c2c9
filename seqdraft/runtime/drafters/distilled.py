"""What the drafters from `seqdraft train` share at run time: their KV caches, and the verifier's hidden states."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from seqdraft.bundle.drafters import DrafterConfig
from seqdraft.runtime.drafters.trained import TrainedDrafter
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.model.block import causal_mask
from seqdraft.runtime.model.caches import INT
from seqdraft.runtime.model.launch import Arrays, Tensors
from seqdraft.runtime.row import RowState

NO_NODE = 1 << 20  # a node index beyond any block, so that no node reads a hidden state


class DistilledDrafter(TrainedDrafter):
    config_type = DrafterConfig

    @cached_property
    def start(self) -> int:
        """The drafter's start token, whose id follows the vocabulary.

        The mask tokens of `nar` follow the start token.
        """
        return self.batch.bundle.manifest.architecture.decoder.vocab_size

    def state_inputs(self, rows: Sequence[RowState], places: Sequence[int]) -> tuple[Arrays, Tensors]:
        """The inputs that give the drafter the verifier's hidden state for each row's newest token.

        `places` has, by slot, the node of the drafter's block that reads the state.
        """
        size = self.batch.size
        newest = {row.slot.index: state for row in rows if (state := row.slot.newest_state)}
        states = next((holder for holder, _ in newest.values()), self.verifier.states)
        first_nodes, chosen = [NO_NODE] * size, [0] * size
        for index, (holder, node) in newest.items():
            if holder is states:
                first_nodes[index], chosen[index] = places[index], node
        arrays = {"first_state_node": np.array(first_nodes, INT), "state_places": np.array(chosen, INT)}
        return arrays | {"source_lengths": self.batch.source_lengths}, {"states": states.tensor()}


class CachingDrafter(DistilledDrafter):
    """A drafter with a self-attention KV cache, which may lag behind the output by any number of tokens."""

    def filled(self, most: int) -> list[int]:
        """By slot: how many places of the drafter's KV cache are in use, up to `most`."""
        return self.batch.padded([min(row.slot.drafter_filled(self.config.kind), most) for row in self.batch.rows])

    def unread(self, rows: Sequence[RowState], most: int) -> tuple[list[int], list[Ids]]:
        """By slot: the cache place to write at, and up to `most` uncached tokens that end with the newest token.

        Any earlier uncached tokens are run through the drafter here. A row that is not among `rows` gets a dummy token,
        whose keys and values are written after the valid part of that row's cache.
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
        """The inputs for a chain of tokens in each slot. The graph drafts after the node at index `newest`."""
        width = self.batch.engine.bucket("block", max(map(len, blocks)))
        arrays, states = self.state_inputs(rows, newest)
        arrays["tokens"] = np.array([block + (0,) * (width - len(block)) for block in blocks], INT)
        arrays["starts"], arrays["logits_indices"] = np.array(starts, INT), np.array(newest, INT)[:, None]
        arrays["positions"] = arrays["starts"][:, None] + np.arange(width)
        arrays["attention_mask"] = causal_mask(self.batch.reserve(max(starts) + width), self.reach)[arrays["positions"]]
        return arrays, states
