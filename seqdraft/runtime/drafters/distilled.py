"""What the drafters that `seqdraft train` makes share at run time: their caches, and the verifier's states."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from seqdraft.bundle.drafters import DrafterConfig, read_config
from seqdraft.bundle.graphs import ALTERNATIVES, Graph, Graphs
from seqdraft.engines.base import Operation, Tensor
from seqdraft.runtime.drafters.trained import TrainedDrafter, write_inputs
from seqdraft.runtime.model.block import chain_distances
from seqdraft.runtime.model.caches import FLOAT, INT, Field, attention_fields
from seqdraft.runtime.model.decoder import Decoder
from seqdraft.runtime.model.encoder import Encoder
from seqdraft.runtime.model.launch import Arrays, Spec, Tensors, Work
from seqdraft.runtime.request.tokenizer import Text
from seqdraft.runtime.row import Row, shared_length
from seqdraft.runtime.search.rules import Ids

NOWHERE = 1 << 20  # a place past any block


class DistilledDrafter(TrainedDrafter):
    def __init__(self, verifier: Decoder, text: Text, folder: Path, graphs: Graphs) -> None:
        super().__init__(verifier, text, folder, graphs)
        self.config = config = read_config(folder, DrafterConfig)
        architecture, kind = self.batch.bundle.manifest.architecture, config.kind
        self.reach = config.block
        self.start = architecture.decoder.vocab_size  # its own first token; nar's masks follow
        fields = [Field(f"{kind}.source", "source", 1, 1, INT)]
        if config.copies:
            fields.append(Field(f"{kind}.pointer", "source", 1, config.width, FLOAT))
        if config.attention_layers:
            layout = config.architecture(architecture).decoder, self.graph.target, self.dtype
            fields += attention_fields(f"{kind}.cross", "source", *layout)
            self.own_cache = attention_fields(f"{kind}.self", "capacity", *layout)
            fields += self.own_cache
        self.encoders = [Encoder(graphs["source"], tuple(fields))]

    def state_inputs(self, rows: Sequence[Row], places: Sequence[int]) -> tuple[Arrays, Tensor]:
        """The state that chose each row's newest token, and by slot, the place in the block that reads it."""
        size = self.batch.size
        states = next((row.newest_state[0] for row in rows if row.newest_state), self.verifier.states)
        stated, chosen = [NOWHERE] * size, [0] * size
        for row in rows:
            if row.newest_state and row.newest_state[0] is states:
                stated[row.slot], chosen[row.slot] = places[row.slot], row.newest_state[1]
        arrays = {"stated": np.array(stated, INT), "state_places": np.array(chosen, INT)}
        return arrays | {"source_lengths": self.batch.source_lengths}, states.tensor()


class CachingDrafter(DistilledDrafter):
    """A drafter with a self-attention cache, which may be any number of steps behind."""

    def unread(self, rows: Sequence[Row], most: int) -> tuple[list[int], list[Ids]]:
        """By slot: the place to write at, and up to `most` tokens that end with the newest.

        Any earlier ones are read into the cache here. A row that is not among `rows` gets a dummy token,
        which lands past all that its cache is known to hold.
        """
        batch, kind, last = self.batch, self.config.kind, self.batch.bundle.manifest.capacity.output - 1
        starts = batch.padded([min(len(row.held.get(kind, ())), last) for row in batch.rows])
        unread: list[Ids] = [(0,)] * len(starts)
        for row in rows:
            tokens = (self.start, *row.output)
            start = starts[row.slot] = min(starts[row.slot], shared_length(row.held.get(kind, ()), tokens[:-1]))
            unread[row.slot], row.held[kind] = tokens[start:], tokens
        while max(map(len, unread)) > most:
            early = [tokens[: min(len(tokens) - 1, batch.max_block + 1)] for tokens in unread]
            self.launch(
                self.graph, *self.block_inputs((), starts, [tokens or (0,) for tokens in early], [0] * len(starts))
            )
            starts = [start + len(tokens) for start, tokens in zip(starts, early, strict=True)]
            unread = [tokens[len(read) :] for tokens, read in zip(unread, early, strict=True)]
        return starts, unread

    def block_inputs(
        self, rows: Sequence[Row], starts: list[int], blocks: Sequence[Ids], newest: Sequence[int], ahead: int = 0
    ) -> tuple[Arrays, Tensor]:
        """A chain in each slot, whose `newest` real token is picked. The caches get room for `ahead` more after it."""
        width = self.batch.engine.bucket("block", max(map(len, blocks)))
        end = max(start + max(width, place + 1 + ahead) for start, place in zip(starts, newest, strict=True))
        arrays, states = self.state_inputs(rows, newest)
        arrays["tokens"] = np.array([block + (0,) * (width - len(block)) for block in blocks], INT)
        arrays["starts"], arrays["picks"] = np.array(starts, INT), np.array(newest, INT)[:, None]
        arrays["positions"] = arrays["starts"][:, None] + np.arange(width)
        arrays["distances"] = chain_distances(self.batch.reserve(end), self.reach)[arrays["positions"]]
        return arrays, states

    def launch(self, graph: Graph, given: Arrays, states: Tensor) -> Arrays:
        """Run on these inputs. -> `draft.ids` and `draft.confidence`, with the inputs for running again"""
        key = (graph, self.batch.shape(), given["distances"].shape, given["picks"].shape, states)
        launch = self.batch.launcher.get(key, partial(self._work, graph, given, states))
        write_inputs(given, launch.arrays)
        launch.run()
        return launch.arrays

    def _work(self, graph: Graph, given: Arrays, states: Tensor) -> Work:
        def operations(tensors: Tensors) -> list[Operation]:
            return [self.run(graph, tensors, states=states)]

        shape = (*given["picks"].shape, ALTERNATIVES)
        return Work(
            self.specs(given), {"draft.ids": Spec(shape, INT), "draft.confidence": Spec(shape, FLOAT)}, operations
        )
