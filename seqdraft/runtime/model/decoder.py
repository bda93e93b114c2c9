"""One call of a decoder graph: a block for each row in, the model's choices out."""

import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np

from seqdraft.bundle.graphs import CANDIDATES, RANKED, Graph
from seqdraft.engines.base import Copy, Operation, Run, Tensor
from seqdraft.errors import SeqdraftError
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.block import Block, chain_distances
from seqdraft.runtime.model.caches import BOOL, FLOAT, INT, INT32
from seqdraft.runtime.model.edits import WANTS, edit_specs, listed_edits, write_edits, write_wants
from seqdraft.runtime.model.launch import Arrays, Spec, Tensors, Work
from seqdraft.runtime.planning.costs import PADDED_SHARE, Costs

SCORED = frozenset(("ranks", "scores", "samples", "scored samples", "beams"))  # the needs that the `scores` head meets
# What a call can give beside `ids`: the type, and how many for each node if more than one.
OUTPUTS: dict[str, tuple[np.dtype, int]] = {
    "ruled_ids": (INT, 0),
    "logits": (FLOAT, 1 << 30),
    "top_ids": (INT32, CANDIDATES),
    **dict.fromkeys(("top_scores", "top_logprobs"), (FLOAT, CANDIDATES)),
    **dict.fromkeys(("target_logprobs", "mass"), (FLOAT, 0)),
    "tied": (BOOL, 0),
    "ranked": (INT, RANKED),
    **dict.fromkeys(("ranked_scores", "ranked_logprobs"), (FLOAT, RANKED)),
}


class Verdict(NamedTuple):
    """What the model made of one row's block. Its arrays last until the next call."""

    block: Block
    ids: list[int]  # the best allowed id after each node
    first: int  # the place of the block's first node in `arrays`
    arrays: Arrays  # whatever else the rows needed, each [nodes of all rows, ...]
    decoder: "Decoder"

    def logits(self, node: int) -> np.ndarray:
        """[vocabulary], before any rule. It costs a trip to the device unless some row needed them."""
        if "logits" in self.arrays:
            return np.asarray(self.arrays["logits"][self.first + node])
        return self.decoder.logits(self.first + node)


class Pending(NamedTuple):
    """A drafter's work that goes in the same launch as the call, and leaves the output `drafted` [size, guesses]."""

    key: Hashable
    work: Callable[[], Work]
    write: Callable[[Arrays], None]
    done: Callable[[list[list[int]]], None] = lambda _: None  # given `drafted`


class Scorer(Protocol):
    """What the loop needs of a decoder."""

    batch: Batch

    def run(self, blocks: Sequence[Block], pending: Pending | None = None) -> list[Verdict]: ...


class Shape(NamedTuple):
    """All that a call's graphs and tensors depend on."""

    caches: tuple[int, int, int]
    width: int
    keys: int
    nodes: tuple[int, int]
    needs: frozenset[str]
    edits: int  # the longest list, or 0 for none


class States:
    """The decoder's output at each node of its latest call, which trained drafters read before the next."""

    def __init__(self, batch: Batch) -> None:
        self._batch, self._width = batch, batch.bundle.manifest.architecture.width
        self._buffer: Tensor | None = None

    def tensor(self) -> Tensor:
        """-> [the most nodes of a call, width]"""
        batch, old = self._batch, self._buffer
        nodes = batch.pool.slots * (batch.max_block + 1)
        if old is None or old.shape[0] < nodes:
            self._buffer = new = batch.engine.allocate((nodes, self._width), FLOAT)
            if old is not None:
                batch.pool.copy([Copy(old.address, old.nbytes, new.address, old.nbytes, old.nbytes, 1)])
                batch.engine.free(old)
            return new
        return old


class Decoder:
    """Runs graphs that together have the verify graph's inputs and outputs, and chains the heads that rows need."""

    def __init__(self, batch: Batch, *graphs: Graph, token_cost: float | None = None) -> None:
        self.batch, self.graphs = batch, graphs
        self.packed = "spread" in graphs[0].inputs  # so a row's draft costs the others nothing
        self.states = States(batch)
        # Beams need a costlier head, so they are timed apart.
        self.costs, self.beam_costs = (Costs(token_cost or batch.engine.token_cost) for _ in range(2))
        self.seconds = 0.0  # that the latest call spent in the engine
        self.observer: Callable[[Sequence[Verdict]], None] | None = None  # sees every call
        self._architecture = batch.bundle.manifest.architecture
        self._steps = np.arange(batch.max_block + 1)
        self._tensors: Tensors = {}  # of the latest call

    def load(self) -> None:
        for graph in self.graphs:
            self.batch.engine.load(graph)

    def run(self, blocks: Sequence[Block], pending: Pending | None = None) -> list[Verdict]:
        """There is a block for each of the batch's rows, in slot order."""
        batch, engine = self.batch, self.batch.engine
        lengths, starts = [len(block.tokens) for block in blocks], [block.start for block in blocks]
        width = engine.bucket("block", max(lengths))
        if self.packed:
            *firsts, total = accumulate(lengths, initial=0)
            nodes = (1, total)
        else:
            firsts, nodes = list(range(0, len(blocks) * width, width)), (batch.size, width)
        keys, needs = batch.reserve(max(starts) + width), frozenset([block.row.needs for block in blocks])
        edits = listed_edits(blocks, firsts)
        most = engine.bucket("edits", max(len(banned) + len(changed) for _, (banned, changed) in edits)) if edits else 0
        shape = Shape(batch.shape(), width, keys, nodes, needs, most)
        launch = batch.launcher.get((self, shape, pending and pending.key), partial(self._work, shape, pending))
        arrays = launch.arrays
        self._write_blocks(arrays, blocks, lengths, starts, firsts, pending is not None)
        if "edit_ids" in arrays:
            write_edits(arrays, edits)
        if "targets" in arrays:
            write_wants(arrays, blocks, firsts)
        if pending:
            pending.write(arrays)

        started, self._tensors = time.perf_counter(), launch.tensors
        launch.run()
        ids, outputs = self._read(arrays, shape)
        self.seconds = time.perf_counter() - started
        costs = self.beam_costs if "beams" in needs else self.costs
        mean = nodes[0] * nodes[1] / batch.size
        costs.observe(batch.size, mean + PADDED_SHARE * (width - mean), self.seconds, alone=pending is None)

        if -1 in ids and -1 in ids[: firsts[-1] + lengths[-1]]:
            raise SeqdraftError(
                f"The model's scores are not finite in {batch.bundle.manifest.precision}, so no text "
                "was made. In fp16, activations have probably overflowed: use bf16 or fp32. Otherwise the "
                "weights are damaged: export them again."
            )
        if "ruled_ids" in outputs:
            ids = outputs["ruled_ids"].tolist()
        if pending:
            _fill_in(blocks, drafted := arrays["drafted"].tolist())
            pending.done(drafted)
        verdicts = [
            Verdict(block, ids[first : first + length], first, outputs, self)
            for block, first, length in zip(blocks, firsts, lengths, strict=True)
        ]
        if self.observer:
            self.observer(verdicts)
        return verdicts

    def logits(self, node: int) -> np.ndarray:
        """[vocabulary], at one node of the latest call."""
        logits = self._tensors["logits"]
        return self.batch.engine.download(logits.view(node + 1, logits.shape[2]).rows(node, 1))[0]

    def _write_blocks(
        self,
        arrays: Arrays,
        blocks: Sequence[Block],
        lengths: list[int],
        starts: list[int],
        firsts: list[int],
        spliced: bool,
    ) -> None:
        batch, distances = self.batch, arrays["distances"]
        size, width, keys = distances.shape
        arrays["starts"][:] = batch.padded(starts)
        arrays["source_lengths"][:] = batch.source_lengths
        tokens: list[int] = []
        trees = [index for index, block in enumerate(blocks) if type(block) is not Block]
        for block in blocks:
            tokens += block.tokens if self.packed else block.tokens + (0,) * (width - len(block.tokens))
        given = arrays["given" if spliced else "tokens"].reshape(-1)
        given[:] = tokens + [0] * (len(given) - len(tokens))
        positions = arrays["starts"][:, None] + self._steps[:width]
        for index in trees:
            positions[index] = blocks[index].positions[0]  # any place that exists will do for padding
            positions[index, : lengths[index]] = blocks[index].positions
        if size == 1 and not trees:
            distances[0] = chain_distances(keys)[starts[0] : starts[0] + width]
        else:
            distances[:] = chain_distances(keys)[positions]
        for index in trees:
            blocks[index].mark(distances[index])
        if self.packed:
            if "counts" in arrays:
                arrays["counts"][:] = lengths
            if len(tokens) == size * width:
                arrays["spread"].reshape(-1)[:] = places = np.arange(len(tokens))
            else:
                real = self._steps[:width] < np.array(lengths)[:, None]
                places, positions = np.flatnonzero(real), positions[real]
                arrays["spread"][:] = np.array(firsts)[:, None] + self._steps[:width] * real
            if "places" in arrays:
                arrays["places"][:] = places
        if "positions" in arrays:
            arrays["positions"].reshape(-1)[:] = positions.reshape(-1)

    def _read(self, arrays: Arrays, shape: Shape) -> tuple[list[int], Arrays]:
        """-> each node's best id before the rules, and the other outputs by node"""
        outputs = {name: by_node(arrays[name]) for name in OUTPUTS.keys() & arrays.keys()}
        return arrays["ids"].reshape(-1).tolist(), outputs

    def _work(self, shape: Shape, pending: Pending | None) -> Work:
        batch, (size, *_), nodes = self.batch, shape.caches, shape.nodes
        known = {"tokens": Spec(nodes, INT), "positions": Spec(nodes, INT), "places": Spec(nodes[1:], INT)}
        known |= {"starts": Spec((size,), INT), "source_lengths": Spec((size,), INT), "counts": Spec((size,), INT32)}
        known |= {"spread": Spec((size, shape.width), INT), "distances": Spec((size, shape.width, shape.keys), INT32)}
        graphs, wanted = self._chain(shape)
        known |= edit_specs(nodes, shape.edits or batch.engine.bucket("edits", 1))
        known |= {name: Spec(nodes, dtype) for name, dtype in WANTS.items()} | {"given": Spec(nodes, INT)}
        graphs = [batch.graphs["splice"], *graphs] if pending else graphs
        made = {name: spec for graph in graphs for name in graph.outputs if (spec := self._output(name, nodes))}
        read = {name for graph in graphs for name in graph.inputs} | set(wanted)

        def operations(tensors: Tensors) -> list[Operation]:
            for name, spec in made.items():
                if name not in wanted:
                    tensors[name] = batch.scratch.get(name, spec.shape, spec.dtype)
            tensors["hidden"] = self.states.tensor().view(*nodes, self._architecture.width)
            return [Run.of(graph, tensors | batch.pool.tensors(size)) for graph in graphs]

        inputs = {name: spec for name, spec in known.items() if name in read and name not in made}
        work = Work(inputs, {name: spec for name, spec in made.items() if name in wanted}, operations)
        return pending.work().then(work) if pending else work

    def _chain(self, shape: Shape) -> tuple[list[Graph], list[str]]:
        """The graphs that these needs call for, and the outputs to fetch."""
        graphs, needs, heads = list(self.graphs), shape.needs, self.batch.graphs
        wanted = ["ids", *["logits"] * ("logits" in needs)]
        if shape.edits and not needs.isdisjoint(("ids", "ranks", "scores")):
            graphs.append(heads["rules"])
            wanted.append("ruled_ids")
        if not needs.isdisjoint(SCORED):
            graphs.append(heads["scores"])
            wanted += ["top_ids", "top_scores", *["mass"] * ("beams" in needs)]
            wanted += ["tied"] if needs & {"samples", "scored samples"} else []
            wanted += ["top_logprobs", "target_logprobs"] if needs & {"scores", "scored samples", "beams"} else []
        return graphs, wanted

    def _output(self, name: str, nodes: tuple[int, int]) -> Spec | None:
        """None for a cache, or the states."""
        if name not in OUTPUTS and name not in ("ids", "tokens"):
            return None
        vocabulary = self._architecture.decoder.vocab_size
        dtype, count = OUTPUTS.get(name, (INT, 0))
        return Spec((*nodes, min(count, vocabulary)) if count else nodes, dtype)


def by_node(array: np.ndarray) -> np.ndarray:
    """[batch, block, ...] -> [batch * block, ...]"""
    return array.reshape(-1, *array.shape[2:])


def _fill_in(blocks: Sequence[Block], drafted: list[list[int]]) -> None:
    for block, made in zip(blocks, drafted, strict=False):
        block.unseen = frozenset(node for node, token in enumerate(block.tokens) if token < 0)
        block.tokens = tuple([made[-1 - token] if token < 0 else token for token in block.tokens])
