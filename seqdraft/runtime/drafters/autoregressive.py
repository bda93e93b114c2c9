"""`ar`: a tiny EAGLE-like decoder. The first step reads the output so far, and each later step extends a draft tree.

The tree's shape is static, so several steps can share a launch with no return to the host. On our CPU kernels, a chain
is a single run, which stops early by itself.
"""

from collections.abc import Sequence
from functools import cache, cached_property, partial
from operator import add

import numpy as np

from seqdraft.bundle.graphs import ALTERNATIVES, Graph
from seqdraft.engines.base import Operation, Run
from seqdraft.runtime.drafters.distilled import CachingDrafter
from seqdraft.runtime.drafters.trained import Feed
from seqdraft.runtime.drafters.trees import TYPICAL_ACCEPTANCE, TreeShape
from seqdraft.runtime.model.block import causal_mask, chain_parents, tree_layout, write_tree_mask
from seqdraft.runtime.model.caches import INT
from seqdraft.runtime.model.drafts import DeferredDraft
from seqdraft.runtime.model.launch import Arrays, Binding, LaunchPart, Tensors, specs_of
from seqdraft.runtime.row import RowState

TREE_WIDTH = 4  # the nodes that each step extends, where verifying nodes is nearly free


class ArShape(TreeShape):
    """Each step after the first extends `width` nodes: the tip of the best chain, and the likeliest other nodes."""

    def __init__(self, steps: int, width: int) -> None:
        chances, read, tip = list(TYPICAL_ACCEPTANCE), list[int](), 0
        for _ in range(steps - 1):
            others = sorted({*range(len(chances))} - {tip, *read}, key=lambda node: (-chances[node], node))
            nodes, tip = [tip, *others[: width - 1]], len(chances)
            chances += [chances[node] * usual for node in nodes for usual in TYPICAL_ACCEPTANCE]
            read += nodes
        super().__init__(1 + len(read), steps, {node: ALTERNATIVES * (1 + at) for at, node in enumerate(read)})
        self.width, self.read = width, read  # `read` has the extended nodes, in the order of the KV cache
        # Each extended node's parent, as an index in `read`.
        self.parents = tuple(node // ALTERNATIVES - 1 for node in read)
        self.in_line = next((at for at, parent in enumerate(self.parents) if parent != at - 1), len(read))


class ArDrafter(CachingDrafter):
    @cached_property
    def _chain_graph(self) -> Graph | None:
        return self.batch.engine.chain_graph(self.graph)

    def load(self) -> None:
        super().load()
        if self._chain_graph:
            self.batch.engine.load(self._chain_graph)

    def shape(self, rows: Sequence[RowState], block_size: int, depth: int, *, broad: bool) -> ArShape:
        width = min(TREE_WIDTH, self.batch.max_block) if broad else 1
        return _shape(max(1, min(depth, self.batch.max_block // width + 1, self.reach if broad else depth)), width)

    def advance(
        self, rows: Sequence[RowState], shape: ArShape, steps: range, drafted: list[list[int]]
    ) -> list[DeferredDraft]:
        parts = []
        if 0 in steps:
            starts, unread = self.unread(rows, self.batch.max_block + 1)
            parts.append(self.part(*self.block_inputs(rows, starts, unread, [len(each) - 1 for each in unread])))
        if steps[-1]:
            given, states = self.state_inputs((), ())
            read = slice((max(1, steps.start) - 1) * shape.width, steps[-1] * shape.width)
            given |= self._nodes(shape, read, drafted)
            parts.append(self.part(given, states, _feed(shape, steps)))
        return parts

    def note_read(self, rows: Sequence[RowState], shape: ArShape, drafted: list[list[int]]) -> None:
        in_line = shape.read[: min(shape.in_line, len(drafted[0]) // ALTERNATIVES - 1)]
        for row in rows:
            tokens = tuple([drafted[row.slot.index][node] for node in in_line])
            row.slot.drafter_wrote(self.config.kind, row.output, tokens)

    def _run_ahead(
        self, rows: Sequence[RowState], rooms: Sequence[int], shape: TreeShape
    ) -> tuple[list[list[int]], list[list[float]]]:
        assert isinstance(shape, ArShape)
        if shape.width > 1 or not (graph := self._chain_graph):
            return super()._run_ahead(rows, rooms, shape)
        batch = self.batch
        starts, unread = self.unread(rows, batch.max_block + 1)
        counts, limits = [len(tokens) for tokens in unread], [0] * batch.size
        filled, steps = max(map(add, starts, counts)), shape.steps
        if not rows[0].fixed_block:  # widening copies every cache, which is not worth the chance of a long chain
            steps = min(steps, max(2, batch.pool.extents["capacity"] - filled + 1))
        for row, room in zip(rows, rooms, strict=True):
            limits[row.slot.index] = min(room, steps)
        keys = batch.reserve(filled + steps - 1)
        newest = [count - 1 for count in counts]
        end_tokens = list(frozenset.intersection(*[row.processors.ends for row in rows]))
        state_arrays, states = self.state_inputs(rows, newest)
        key = graph, batch.shape(), len(end_tokens), states["states"]
        launch = batch.launcher.get(LaunchPart(key, partial(self._bind_chain, graph, len(end_tokens), states)))

        (arrays,), tokens = launch.arrays, [token for own in unread for token in own]
        arrays["tokens"].reshape(-1)[: len(tokens)], arrays["logits_indices"][:, 0] = tokens, newest
        given = {"starts": starts, "counts": counts, "limits": limits, "end_tokens": end_tokens}
        least = self._min_probability(rows[0]) * len(rows) / batch.size  # the other slots count as ended
        others = {"parents": chain_parents(keys), "min_probability": least}
        for name, values in (given | others | state_arrays).items():
            arrays[name][...] = values
        launch.run()

        length = int(arrays["chain_length"][0])
        drafted = arrays["chain_ids"][:, :length].reshape(batch.size, -1).tolist()
        self.note_read(rows, shape, drafted)
        return drafted, arrays["chain_confidence"][:, :length].reshape(batch.size, -1).tolist()

    def _bind_chain(self, graph: Graph, end_tokens: int, states: Tensors) -> Binding:
        """The tensors have room for any block and any chain, so that one launch serves every step."""
        batch, most = self.batch, self.batch.max_block + 1
        sizes = {"batch": batch.size, "block": most, "keys": batch.keys(0), "predictions": 1}
        sizes |= {"chain_steps": most, "end_tokens": end_tokens}
        on_device = batch.pool.tensors(batch.size) | states

        def operations(tensors: Tensors, *_: object) -> list[Operation]:
            return [Run.of(graph, on_device | tensors)]

        inputs, outputs = ([name for name in names if name not in on_device] for names in (graph.inputs, graph.outputs))
        return Binding(specs_of(graph, sizes, inputs), specs_of(graph, sizes, outputs), operations)

    def _nodes(self, shape: ArShape, read: slice, drafted: list[list[int]]) -> Arrays:
        """The inputs of the steps that extend the nodes `shape.read[read]`.

        All but `logits_indices` are [steps, batch, ...].
        """
        batch, width, known = self.batch, shape.width, len(drafted[0]) if drafted else 0
        (depths, inner), filled = tree_layout(shape.parents, self.reach), self.filled(batch.max_output)
        bases = np.array(filled, INT)
        positions = bases[:, None] + np.array(depths[read]).reshape(-1, 1, width)
        mask = causal_mask(batch.reserve(max(filled) + read.stop), self.reach)[positions]
        for index, base in enumerate(filled if width > 1 else ()):
            write_tree_mask(mask[:, index], base, inner[read, : read.stop].reshape(-1, width, read.stop))
        tokens = np.zeros(positions.shape, INT)
        for at, node in enumerate(shape.read[read] if known else ()):
            if node < known:  # later nodes' tokens are made in this launch
                tokens[at // width, :, at % width] = [own[node] for own in drafted]
        starts = bases + batch.counting[read][::width, None]
        logits_indices = np.zeros((batch.size, 1), INT) + batch.counting[:width]
        return {
            "tokens": tokens,
            "starts": starts,
            "positions": positions,
            "attention_mask": mask,
            "logits_indices": logits_indices,
        }


_shape = cache(ArShape)


@cache
def _feed(shape: ArShape, steps: range) -> Feed:
    """For each step that extends nodes, where to find the nodes' tokens that earlier steps of this launch make."""
    feed, width = [], shape.width
    for step in range(max(1, steps.start), steps.stop):
        copies = []
        for column, node in enumerate(shape.read[(step - 1) * width : step * width]):
            before, place = divmod(node - ALTERNATIVES, width * ALTERNATIVES) if node >= ALTERNATIVES else (-1, node)
            if before + 1 in steps:
                copies.append((column, step - before - 1, place))
        feed.append(tuple(copies))
    return tuple(feed)
