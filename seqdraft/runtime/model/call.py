"""The tensors of one forward pass of a decoder: their shapes, the operations on them, and writing their inputs."""

import struct
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from seqdraft.engines.base import Copy, Operation, Run, Tensor
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.block import Block, causal_mask, chain_parents
from seqdraft.runtime.model.caches import FLOAT, INT
from seqdraft.runtime.model.head import EDITS, Head, HeadCall
from seqdraft.runtime.model.launch import Arrays, Binding, Spec, Tensors, specs_of

PER_STEP = ("starts", "positions", "attention_mask")  # the inputs that the host writes for each step of a launch


class BatchShape(NamedTuple):
    """Everything that the shapes of a forward pass's tensors depend on."""

    caches: tuple[int, int, int]  # the batch, and the extents of the sources and the outputs
    width: int  # the length of the longest block, padded to a bucket
    keys: int  # the entries of the KV cache that attention reads
    nodes: tuple[int, int]  # [1, all rows' tokens end to end] if they are `packed`, or else [batch, width]
    steps: int  # above 1 for a multi-step launch
    packed: bool  # the rows' tokens lie end to end, with no padding

    def sizes(self) -> dict[str, int]:
        """The sizes of the decoder graph's named dimensions. The heads' graphs see only `nodes`."""
        return {"batch": self.caches[0], "block": self.width, "keys": self.keys, "nodes": self.nodes[1]}


class BlockPlacement(NamedTuple):
    """Where each row's block goes in one forward pass."""

    shape: BatchShape
    firsts: Sequence[int]  # the index of each block's first node among the nodes of all rows
    starts: list[int]  # each block's first place in its KV cache
    lengths: list[int]
    tokens: list[int]  # by node, with zeros for padding


def lay_out(batch: Batch, blocks: Sequence[Block], packed: bool, steps: int) -> BlockPlacement:
    """Choose the shapes for these blocks, and make room for the blocks in the caches."""
    starts, lengths = [block.start for block in blocks], [len(block.tokens) for block in blocks]
    width = batch.bucket("block", max(lengths))
    tokens: list[int] = []
    firsts: Sequence[int]
    if packed:
        for block in blocks:
            tokens += block.tokens
        firsts, nodes = list(accumulate(lengths, initial=0))[:-1], (1, len(tokens))
    else:
        firsts, nodes = range(0, len(blocks) * width, width), (batch.size, width)
        padding = _paddings(width)
        for block in blocks:
            tokens += block.tokens
            tokens += padding[len(block.tokens)]
        tokens += padding[0] * (batch.size - len(blocks))
    keys = batch.reserve(max(starts) + width + steps - 1)
    return BlockPlacement(BatchShape(batch.shape(), width, keys, nodes, steps, packed), firsts, starts, lengths, tokens)


@cache
def _paddings(width: int) -> list[Ids]:
    """By a block's length, the zeros that pad the block to `width`."""
    return [(0,) * (width - length) for length in range(width + 1)]


def write_blocks(arrays: Arrays, batch: Batch, blocks: Sequence[Block], placement: BlockPlacement) -> None:
    """Fill the decoder's inputs. With several steps, the `PER_STEP` inputs have one more axis in front."""
    shape, firsts, starts, lengths, tokens = placement
    if "given" in arrays:  # the graph takes a placeholder as a flag in `deferred` and an index in `given`
        _write_integers(given := arrays["given"], tokens)
        np.invert(given, out=given, where=np.less(given, 0, out=arrays["deferred"]))
    else:
        _write_integers(arrays["tokens"], tokens)
    arrays["source_lengths"][:] = batch.source_lengths
    if (parents := arrays.get("parents")) is None:
        _write_mask(arrays, batch, blocks, shape, firsts)
        return
    # Our kernels derive the attention mask and the positions from the starts, and from each cache place's parent.
    if shape.steps == 1:
        _write_integers(arrays["starts"], batch.padded(starts))
    else:
        arrays["starts"][:] = batch.padded(starts) + batch.counting[: shape.steps, None]
    parents[:] = chain_parents(shape.keys)
    for index, block in enumerate(blocks):
        if type(block) is not Block:
            block.write_parents(parents[index])
    if shape.packed:
        _write_integers(arrays["counts"], lengths)


def _write_integers(array: np.ndarray, values: list[int]) -> None:
    """Fill a contiguous array of any shape. This is several times faster than numpy's conversion of a list."""
    struct.pack_into(f"{len(values)}{array.dtype.char}", array.data, 0, *values)


def _write_mask(
    arrays: Arrays, batch: Batch, blocks: Sequence[Block], shape: BatchShape, firsts: Sequence[int]
) -> None:
    """An ONNX graph takes a dense attention mask, and positions."""
    (size, *_), width, keys, _, steps, packed = shape
    if size == steps == 1 and type(blocks[0]) is Block:  # the usual case, in which slices are quicker than indexing
        arrays["starts"][0] = start = blocks[0].start
        arrays["attention_mask"][0] = causal_mask(keys)[start : start + width]
        positions = np.arange(start, start + width)[None]
    else:
        positions = _write_starts_and_masks(arrays, batch, blocks, shape)
    if packed:
        positions = _pack(arrays, [len(block.tokens) for block in blocks], firsts, positions, batch.counting[:width])
    if "positions" in arrays:
        arrays["positions"][:] = positions.reshape(arrays["positions"].shape)


def _write_starts_and_masks(arrays: Arrays, batch: Batch, blocks: Sequence[Block], shape: BatchShape) -> np.ndarray:
    """Write each block's start and attention mask. -> the nodes' positions"""
    starts = np.array(batch.padded([block.start for block in blocks]))
    arrays["starts"][:] = starts = starts if shape.steps == 1 else starts + batch.counting[: shape.steps, None]
    positions: np.ndarray = starts[..., None] + batch.counting[: shape.width]
    trees = [(index, block) for index, block in enumerate(blocks) if type(block) is not Block]
    for index, tree in trees:
        own = tree.positions
        positions[index], positions[index, : len(own)] = own[0], own  # padding may have any valid position
    arrays["attention_mask"][:] = causal_mask(shape.keys)[positions]
    for index, tree in trees:
        tree.write_mask(arrays["attention_mask"][index])
    return positions


def _pack(
    arrays: Arrays, lengths: list[int], firsts: Sequence[int], positions: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Write where each row's tokens lie among the packed nodes. -> the positions of the nodes that are not padding"""
    if "counts" in arrays:
        arrays["counts"][:] = lengths
    if sum(lengths) == arrays["spread"].size:
        arrays["spread"].reshape(-1)[:] = places = np.arange(arrays["spread"].size)
    else:
        real = offsets < np.array(lengths)[:, None]
        places, positions = np.flatnonzero(real), positions[real]
        arrays["spread"][:] = np.array(firsts)[:, None] + offsets * real
    if "places" in arrays:
        arrays["places"][:] = places
    return positions


class HiddenStates:
    """The decoder's hidden state at each node of its latest forward pass, for trained drafters to read."""

    def __init__(self, batch: Batch) -> None:
        self._batch, self._width = batch, batch.bundle.manifest.architecture.width
        self._buffer: Tensor | None = None

    def tensor(self) -> Tensor:
        """-> [the most nodes of a forward pass, width]"""
        batch, old = self._batch, self._buffer
        nodes = batch.pool.slots * (batch.max_block + 1)
        if old is None or old.shape[0] < nodes:
            self._buffer = new = batch.engine.allocate((nodes, self._width), FLOAT)
            if old is not None:
                batch.pool.copy([Copy(old.address, old.nbytes, new.address, old.nbytes, old.nbytes, 1)])
                batch.engine.free(old)
            return new
        return old


def bind_call(head: Head, states: HiddenStates, shape: BatchShape, call: HeadCall, deferred_tokens: int) -> Binding:
    """The inputs, outputs and operations of a forward pass with this shape.

    The host supplies every graph input that is neither a cache nor an earlier graph's output. `deferred_tokens`
    counts the tokens that drafters leave on the device for each row, earlier in the launch.
    """
    batch, steps, (size, *_) = head.batch, shape.steps, shape.caches
    graphs, fetched = head.graphs_and_outputs(call)
    graphs = [batch.graphs["splice"], *graphs] if deferred_tokens else graphs
    edits = call.edits or batch.bucket("edits", 1)
    inputs: dict[str, Spec] = {}
    made: dict[str, Spec] = {}
    for graph in graphs:
        by_nodes = {"batch": shape.nodes[0], "block": shape.nodes[1], "edits": edits}
        sizes, present = shape.sizes() if "starts" in graph.inputs else by_nodes, {*batch.pool.tensors(size), *made}
        inputs |= specs_of(graph, sizes, [name for name in graph.inputs if name not in present and name != "drafted"])
        made |= specs_of(graph, sizes, graph.outputs)
    outputs, hidden = {name: made.pop(name) for name in fetched}, made.pop("hidden")
    if steps > 1:
        inputs |= {f"later_{name}": inputs[name] for name in EDITS if name in inputs}

    def operations(tensors: Tensors, earlier: Sequence[Tensors], step: int) -> list[Operation]:
        listed: list[Operation] = []
        if deferred_tokens:
            listed = _gather_drafts(batch, tensors, [each["drafted"] for each in earlier], deferred_tokens)
        if step:
            _feed_from_previous_step(earlier[-1], tensors)
        for name, spec in made.items():
            # A step reads one state of the timestamp rules while it writes the next, so two buffers alternate.
            tensors[name] = batch.scratch.get(f"{name}.{step % 2 * (name == 'next_timestamps')}", *spec)
        tensors["hidden"] = states.tensor().rows(step * size, size).view(*hidden.shape)
        return listed + [Run.of(graph, tensors | batch.pool.tensors(size)) for graph in graphs]

    return Binding(inputs, outputs, operations, steps, PER_STEP)


def _feed_from_previous_step(last: Tensors, tensors: Tensors) -> None:
    """Feed a later step of a launch the previous step's tokens, and the logit edits that apply after any token."""
    tensors["tokens"] = last["processed_ids" if "processed_ids" in last else "ids"]
    tensors |= {name: tensors[f"later_{name}"] for name in EDITS if name in tensors}
    if "next_timestamps" in last:
        tensors["timestamps"] = last["next_timestamps"]


def _gather_drafts(batch: Batch, tensors: Tensors, drafted: Sequence[Tensor], deferred_tokens: int) -> list[Operation]:
    """Put the drafters' outputs side by side, as the input `drafted`."""
    if len(drafted) == 1:
        tensors["drafted"] = drafted[0]
        return []
    tensors["drafted"] = whole = batch.scratch.get("drafted", (batch.size, deferred_tokens), INT)
    copies: list[Operation] = []
    address = whole.address
    for each in drafted:
        width = each.shape[1] * INT.itemsize
        copies.append(Copy(each.address, width, address, deferred_tokens * INT.itemsize, width, batch.size))
        address += width
    return copies
