"""The layout of a weight matrix on the device, which follows the tensor cores' fragments (common.cuh)."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from seqdraft.engines.fused.calls import Weight

TILE_ROWS, TILE_INPUTS = 16, 64  # must match common.cuh
PIECE_VALUES = 1 << 20  # the values that are rearranged at a time, so that no whole matrix is copied on the host


class Fragments(NamedTuple):
    """A matrix that is uploaded in fragment order."""

    weight: Weight
    gated: bool = False  # the first half of its rows are gates, and each gate goes beside its value


def ceil_div(total: int, each: int) -> int:
    return -(-total // each)


def padded_shape(rows: int, inputs: int) -> tuple[int, int]:
    return ceil_div(rows, TILE_ROWS) * TILE_ROWS, ceil_div(inputs, TILE_INPUTS) * TILE_INPUTS


def in_fragment_order(matrix: np.ndarray, dtype: np.dtype, gated: bool) -> Iterator[np.ndarray]:
    """[rows, inputs] -> consecutive pieces of the padded matrix in `dtype`, each [some tiles, a tile's values]"""
    (rows, inputs), (_, padded_inputs) = matrix.shape, padded_shape(*matrix.shape)
    at_once = ceil_div(PIECE_VALUES, TILE_ROWS * padded_inputs) * TILE_ROWS
    for first in range(0, rows, at_once):
        count = min(at_once, rows - first)
        piece = np.zeros(padded_shape(count, inputs), dtype)
        if gated:
            for side in range(2):
                start = (side * rows + first) // 2
                piece[side:count:2, :inputs] = matrix[start : start + count // 2]
        else:
            piece[:count, :inputs] = matrix[first : first + count]
        words = piece.view(np.uint32).reshape(len(piece) // TILE_ROWS, -1)
        yield words.take(_word_order(padded_inputs), axis=1).view(dtype)


@lru_cache(maxsize=16)
def _word_order(inputs: int) -> np.ndarray:
    """For each 32-bit word of a tile in fragment order, its place in the row-major tile."""
    groups, sides, chunks, quarters, steps, words = range(6)
    places = np.arange(TILE_ROWS * inputs // 2).reshape(8, 2, inputs // 32, 4, 2, 2)
    return places.transpose(chunks, steps, groups, quarters, words, sides).ravel()
