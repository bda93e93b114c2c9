"""The int8 form of a linear layer, which export writes and the CPU's kernels also give a drafter as they load it."""

import numpy as np

NEGLIGIBLE = 1e-20  # smaller weights are stored as zeros, since dividing a bias by their scale could overflow


def per_channel(name: str, weight: np.ndarray) -> dict[str, np.ndarray]:
    """[outputs, inputs] -> int8 [inputs, outputs] and a scale for each output: an int8 bundle's form.

    Without VNNI, x86 adds neighbouring products of an activation (up to 255) and a weight in 16 bits,
    and saturates. The scale keeps each such pair of weights within 128, so every processor computes
    the same exact sum. That costs well under the whole bit that 7-bit weights would.
    """
    pairs = weight[:, 0:-1:2] + weight[:, 1::2]
    peak = np.maximum(np.abs(weight).max(axis=1), np.abs(pairs).max(axis=1, initial=0))
    scale = np.where(peak > NEGLIGIBLE, peak / np.float32(127), np.float32(1))  # rounding adds at most 1 to a pair
    integers = np.rint(weight / scale[:, None]).astype(np.int8)
    return {f"{name}.weight": integers.T, f"{name}.scale": scale}
