"""Voice detection without a model: speech rises and falls with each syllable, which hiss and hum do not."""

from collections.abc import Iterable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

BANDS = (5, 20, 50, 100)  # band edges, in bins of 40 Hz. Noise seldom masks a voice in all three bands.
RISE = 10  # a voice rises this many decibels above the quietest moment nearby
QUIETEST = -45  # decibels of power in a band: about the rounding of 16-bit audio
SMOOTHED, NEARBY, SYLLABLE = 5, 100, 10  # in frames of 10 ms

# The bands for detecting steady noise. That test is far more sensitive than the test for a voice, so that noisy speech
# is not taken for noise.
STEADY_BANDS = (3, 20, 50, 100, 200)
STEADY_SMOOTHED, STEADY_SHORTEST = 21, 30  # frames
# In multiples of a band's usual change between frames, or in decibels if that change is under 1 dB.
MAX_STEADY_RISE = 2.8
EDGE = 2  # frames that reach past either end of a recording


def voiced_spans(powers: Iterable[np.ndarray], frames: int, pause: int) -> list[tuple[int, int]]:
    """Where there is a voice in the first `frames` of a spectrum. Spans less than `pause` apart are joined."""
    bands = np.concatenate([np.add.reduceat(power, BANDS, axis=1)[:, :-1] for power in powers])[: max(1, frames)]
    voiced = np.zeros(len(bands), bool)
    for band in bands.T:
        level = 10 * np.log10(np.maximum(_around(band, SMOOTHED // 2).mean(axis=1), 10 ** (QUIETEST / 10)))
        voiced |= _rise(level) > RISE
    spans: list[tuple[int, int]] = []
    for start, end in runs(voiced):
        if end - start >= SYLLABLE:
            joins = spans and start - spans[-1][1] < pause
            spans.append((spans.pop()[0] if joins else start, end))
    return spans


def is_steady(power: np.ndarray) -> bool:
    """Whether a spectrum [frames, 201] is of noise alone: no band rises further than noise does by chance."""
    power = power[EDGE:-EDGE]
    if len(power) < STEADY_SHORTEST:
        return False
    whitened = power / np.maximum(power.mean(axis=0), 1e-6)  # so that a loud hum does not hide a voice in its band
    for band in np.maximum(np.add.reduceat(whitened, STEADY_BANDS, axis=1)[:, :-1], 0.01).T:
        unsmoothed, level = (10 * np.log10(each) for each in (band, _around(band, STEADY_SMOOTHED // 2).mean(axis=1)))
        chance = max(1.0, np.median(np.abs(unsmoothed[2:] - unsmoothed[:-2])))  # narrow noise wanders more than hiss
        # A clip of one word may have no quiet around the word.
        rise = np.ptp(level) if len(level) < NEARBY else sliding_window_view(_rise(level), SYLLABLE).min(axis=1).max()
        if rise > MAX_STEADY_RISE * chance:
            return False
    return True


def runs(flags: np.ndarray) -> list[list[int]]:
    """The start and the end of each run of true values."""
    return list(np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist())


def _rise(level: np.ndarray) -> np.ndarray:
    """Decibels above the quiet on both sides. A steady sound that starts or stops has quiet on only one side."""
    nearby = _around(level, NEARBY)
    return np.asarray(level - np.maximum(nearby[:, :NEARBY].min(axis=1), nearby[:, NEARBY:].min(axis=1)))


def _around(values: np.ndarray, reach: int) -> np.ndarray:
    """[frames] -> [frames, 2 * reach + 1]"""
    return sliding_window_view(np.pad(values, reach, "reflect"), 2 * reach + 1)
