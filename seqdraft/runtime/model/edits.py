"""The inputs of the heads that follow the decoder: each node's edits, and which of its scores are wanted."""

from collections.abc import Iterable, Sequence

import numpy as np

from seqdraft.runtime.model.block import Block
from seqdraft.runtime.model.caches import BOOL, FLOAT, INT
from seqdraft.runtime.model.launch import Arrays, Spec
from seqdraft.runtime.search.rules import Edits

EDITS: dict[str, np.dtype] = {"edit_ids": INT, "edit_penalties": FLOAT, "edit_biases": FLOAT}
WANTS: dict[str, np.dtype] = {"targets": INT, "last_kept": INT, "beams": BOOL}

Listed = list[tuple[int, Edits]]  # by node, counted across rows


def listed_edits(blocks: Iterable[Block], firsts: Iterable[int]) -> Listed:
    listed = []
    for block, first in zip(blocks, firsts, strict=False):
        row = block.row
        if row.needs != "logits" and row.rules.edits(len(row.output)):
            edits_after = row.rules.edits_after
            listed += [(first + node, edits) for node, output in block.outputs() if (edits := edits_after(output))]
    return listed


def edit_specs(nodes: tuple[int, int], most: int) -> dict[str, Spec]:
    return {name: Spec((*nodes, most), dtype) for name, dtype in EDITS.items()}


def write_edits(arrays: Arrays, listed: Listed) -> None:
    """Two edits of one id would overwrite each other, so each list is padded with its last."""
    ids, penalties, biases = (arrays[name].reshape(-1, arrays[name].shape[2]) for name in EDITS)
    ids[:], penalties[:], biases[:] = 0, 1, 0
    most = ids.shape[1]
    for node, (banned, changed) in listed:
        tokens = [*changed, *banned]
        ids[node] = tokens + tokens[-1:] * (most - len(tokens))
        if banned:
            biases[node, len(changed) :] = -np.inf
        if changed:
            values = list(changed.values())
            values += [] if banned else values[-1:] * (most - len(values))
            biases[node, : len(values)], penalties[node, : len(values)] = zip(*values, strict=True)


def write_wants(arrays: Arrays, blocks: Sequence[Block], firsts: Iterable[int]) -> None:
    targets, last_kept, beams = (arrays[name].reshape(-1) for name in WANTS)
    targets[:], last_kept[:], beams[:] = 0, 0, False
    candidates = arrays["top_ids"].shape[2]
    for block, first in zip(blocks, firsts, strict=False):
        row, nodes = block.row, slice(first, first + len(block.tokens))
        if row.top_k:
            last_kept[nodes] = min(row.top_k, candidates) - 1
        if row.needs == "beams":
            beams[nodes] = True
        if row.needs in ("scores", "scored samples") or (row.needs == "beams" and row.rules.forced):
            targets[nodes] = list(map(block.target, range(len(block.tokens))))
