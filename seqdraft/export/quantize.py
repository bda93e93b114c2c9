"""Integer forms of a linear layer's weights, for the CPU."""

from collections.abc import Mapping

import numpy as np

from seqdraft.bundle.int8 import NEGLIGIBLE, per_channel
from seqdraft.bundle.manifest import Architecture
from seqdraft.export.readers.folder import Loader

FOUR_BIT_STEP = 0.34  # standard deviations: the step at which 16 levels round normal values best


def smoothed_head(
    weights: Mapping[str, Loader], architecture: Architecture, head: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The head in a form that quantises well: `x @ head.T == (x * smoothing) @ (rest + shift).T`.

    -> rest [vocabulary, width], shift [1, width], smoothing [width]

    A few of the decoder's output channels are far larger than the others, and would take the whole of
    a row's scale. Half of that imbalance is moved into the weights. What all tokens share is taken
    out as `shift`, since its rounding error then moves every score alike.
    """
    last = f"decoder.{architecture.decoder.layers - 1}.ffn.norm"
    norm = "decoder.final_norm" if "decoder.final_norm.weight" in weights else last
    outputs = np.sqrt(sum(weights[name]() ** 2 for name in (f"{norm}.weight", f"{norm}.bias") if name in weights))
    shift = head.mean(axis=0, keepdims=True, dtype=np.float64).astype(np.float32)
    rest = head - shift
    columns = np.sqrt(np.einsum("ij,ij->j", rest, rest))
    outputs, columns = (np.maximum(size / max(size.mean(), 1e-30), 0.05) for size in (outputs, columns))
    smoothing = np.sqrt(columns / outputs).astype(np.float32)
    rest /= smoothing
    return rest, shift / smoothing, smoothing


def smoothed_int8(name: str, weight: np.ndarray, peaks: np.ndarray | None) -> dict[str, np.ndarray]:
    """`per_channel` after SmoothQuant, which moves half of the imbalance in the input's `peaks` into the weights."""
    if peaks is None:
        return per_channel(name, weight)
    columns = np.linalg.norm(weight, axis=0)
    sizes = np.maximum(columns, 0.05 * columns.mean() + 1e-30) / np.maximum(peaks, np.median(peaks))
    smoothing = np.sqrt(sizes / np.median(sizes), dtype=np.float32)
    return per_channel(name, weight / smoothing) | {f"{name}.input_smoothing": smoothing}


def int4_per_channel(name: str, weight: np.ndarray) -> dict[str, np.ndarray]:
    """[outputs, inputs] -> bytes [inputs / 2, outputs] and a scale for each output: the twin's head on our kernels.

    Of each eight inputs, the first four are in the bytes' low halves and the others in their high halves, 8 too large.
    With so few levels it is better to clip an output's largest weights than to make room for them.
    """
    weight = np.pad(weight, ((0, 0), (0, -weight.shape[1] % 8)))
    spread = np.sqrt(np.einsum("ij,ij->i", weight, weight) / weight.shape[1])
    scale = np.where(spread > NEGLIGIBLE, spread * np.float32(FOUR_BIT_STEP), np.float32(1))
    weight /= scale[:, None]
    levels = (np.rint(weight, out=weight).clip(-8, 7, out=weight).astype(np.int8) + 8).view(np.uint8)
    halves = levels.reshape(len(weight), -1, 2, 4)
    packed = (halves[:, :, 0] | halves[:, :, 1] << 4).reshape(len(weight), -1)
    return {f"{name}.weight": packed.T, f"{name}.scale": scale}


def per_block(name: str, weight: np.ndarray) -> dict[str, np.ndarray]:
    """[outputs, inputs] -> MatMulNBits' blocks of bytes and their scales: a trained drafter's form.

    This kernel is the faster and the more exact for one token at a time, and the slower for many.
    """
    outputs, inputs = weight.shape
    size = next((size for size in (128, 64) if inputs % size == 0), 32)
    blocks = np.pad(weight, ((0, 0), (0, -inputs % size))).reshape(outputs, -1, size)
    # The integer range is asymmetric, so the value of largest magnitude is mapped to its longer, negative end.
    high, low = blocks.max(axis=2), blocks.min(axis=2)
    scales = np.where(high > -low, high, low) / np.float32(-128)
    scales[np.abs(scales) < NEGLIGIBLE] = 1
    blocks /= scales[..., None]
    blocks += 128.5
    return {f"{name}.blocks8": np.minimum(blocks, 255, out=blocks).astype(np.uint8), f"{name}.scales": scales}
