"""Laying a call's blocks out, and writing whichever inputs the decoder's graph takes for them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.block import Block, chain_distances
from seqdraft.runtime.model.launch import Arrays


class Layout(NamedTuple):
    """All that the shapes of a call's tensors depend on."""

    caches: tuple[int, int, int]  # the batch, and the extents of the sources and the outputs
    width: int  # of the longest block, padded
    keys: int
    nodes: tuple[int, int]  # [1, all rows' tokens end to end] for a graph that packs them, or else [batch, width]
    steps: int

    def sizes(self) -> dict[str, int]:
        """Of the decoder's own dimensions. The heads know only the nodes."""
        return {"batch": self.caches[0], "block": self.width, "keys": self.keys, "nodes": self.nodes[1]}


def lay_out(batch: Batch, blocks: Sequence[Block], packed: bool, steps: int) -> tuple[Layout, Sequence[int]]:
    """This makes room in the caches. -> the layout, and the place of each block's first node"""
    lengths = [len(block.tokens) for block in blocks]
    width = batch.engine.bucket("block", max(lengths))
    firsts: Sequence[int]
    if packed:
        *firsts, total = accumulate(lengths, initial=0)
        nodes = (1, total)
    else:
        firsts, nodes = range(0, len(blocks) * width, width), (batch.size, width)
    keys = batch.reserve(max([block.start for block in blocks]) + width + steps - 1)
    return Layout(batch.shape(), width, keys, nodes, steps), firsts


def write_blocks(arrays: Arrays, batch: Batch, blocks: Sequence[Block], layout: Layout, firsts: Sequence[int]) -> None:
    """With several steps, `starts`, `positions` and `distances` have one more axis in front."""
    (size, *_), width, keys, _, steps = layout
    packed, tokens = "spread" in arrays, list[int]()
    for block in blocks:
        tokens += block.tokens if packed else block.tokens + (0,) * (width - len(block.tokens))
    given = arrays["given" if "given" in arrays else "tokens"].reshape(-1)
    given[:] = tokens + [0] * (len(given) - len(tokens))
    if "deferred" in arrays:
        (deferred := arrays["deferred"].reshape(-1))[:] = False
        for block, first in zip(blocks, firsts, strict=True):
            deferred[first + block.known : first + len(block.tokens)] = True
    arrays["source_lengths"][:] = batch.source_lengths
    if size == steps == 1 and type(blocks[0]) is Block:  # the usual call, for which slices are quicker
        arrays["starts"][0] = start = blocks[0].start
        arrays["distances"][0] = chain_distances(keys)[start : start + width]
        positions = np.arange(start, start + width)[None]
    else:
        positions = _write_places(arrays, batch, blocks, layout)
    if packed:
        positions = _pack(arrays, [len(block.tokens) for block in blocks], firsts, positions, batch.counting[:width])
    if "positions" in arrays:
        arrays["positions"][:] = positions.reshape(arrays["positions"].shape)


def _write_places(arrays: Arrays, batch: Batch, blocks: Sequence[Block], layout: Layout) -> np.ndarray:
    """Each block's start, and the keys that each node sees. -> the nodes' positions"""
    starts = np.array(batch.padded([block.start for block in blocks]))
    arrays["starts"][:] = starts = starts if layout.steps == 1 else starts + batch.counting[: layout.steps, None]
    positions: np.ndarray = starts[..., None] + batch.counting[: layout.width]
    trees = [(index, block) for index, block in enumerate(blocks) if type(block) is not Block]
    for index, tree in trees:
        own = tree.positions
        positions[index], positions[index, : len(own)] = own[0], own  # any place that exists will do for padding
    arrays["distances"][:] = chain_distances(layout.keys)[positions]
    for index, tree in trees:
        tree.mark(arrays["distances"][index])
    return positions


def _pack(
    arrays: Arrays, lengths: list[int], firsts: Sequence[int], positions: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Say where each row's tokens lie among all the nodes. -> the positions of the real ones"""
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
