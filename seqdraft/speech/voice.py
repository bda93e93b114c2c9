"""Voice detection without a model: speech rises and falls with each syllable, which hiss and hum do not."""

from collections.abc import Iterable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

BANDS = (5, 20, 50, 100)  # bins of 40 Hz. Noise seldom covers a voice in all three
RISE = 10  # decibels above the quietest moment nearby
QUIETEST = -45  # decibels of power in a band: about the rounding of 16-bit audio
SMOOTHED, NEARBY, SYLLABLE = 5, 100, 10  # in frames of 10 ms


def voiced_spans(powers: Iterable[np.ndarray], frames: int, pause: int) -> list[tuple[int, int]]:
    """Where there is a voice in the first `frames` of a spectrum. Spans less than `pause` apart are joined."""
    bands = np.concatenate([np.add.reduceat(power, BANDS, axis=1)[:, :-1] for power in powers])[: max(1, frames)]
    voiced = np.zeros(len(bands), bool)
    for band in bands.T:
        level = 10 * np.log10(np.maximum(_around(band, SMOOTHED // 2).mean(axis=1), 10 ** (QUIETEST / 10)))
        # A steady sound that starts or stops has quiet on only one side.
        quiet = _around(level, NEARBY)
        voiced |= level > np.maximum(quiet[:, :NEARBY].min(axis=1), quiet[:, NEARBY:].min(axis=1)) + RISE
    spans: list[tuple[int, int]] = []
    for start, end in runs(voiced):
        if end - start >= SYLLABLE:
            joins = spans and start - spans[-1][1] < pause
            spans.append((spans.pop()[0] if joins else start, end))
    return spans


def runs(flags: np.ndarray) -> list[list[int]]:
    """The start and the end of each run of true values."""
    return list(np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist())


def _around(values: np.ndarray, reach: int) -> np.ndarray:
    """[frames] -> [frames, 2 * reach + 1]"""
    return sliding_window_view(np.pad(values, reach, "reflect"), 2 * reach + 1)
