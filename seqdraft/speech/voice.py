"""Voice detection without a model: speech rises and falls with each syllable, which hiss and hum do not."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from seqdraft.speech.audio import RATE, Recording
from seqdraft.speech.spectrogram import HOP, Spectrogram

BANDS = (5, 20, 50, 100)  # bins of 40 Hz. Noise seldom covers a voice in all three
RISE = 10  # decibels above the quietest moment nearby
QUIETEST = -45  # decibels of power in a band: about the rounding of 16-bit audio
# In frames of 10 ms. The last two are faster-whisper's.
SMOOTHED, NEARBY, SYLLABLE, PAUSE, MARGIN = 5, 100, 10, 200, 40


class Timeline:
    """Where each moment of a recording that has been cut down lies in the whole."""

    def __init__(self, spans: Sequence[tuple[int, int]] = ((0, 0),)) -> None:
        """`spans` are the samples that were kept."""
        self._spans = spans or ((0, 0),)
        self._starts = list(accumulate((end - start for start, end in self._spans[:-1]), initial=0))

    def original(self, seconds: float, ending: bool) -> float:
        """At a cut, an ending belongs to the stretch before."""
        sample = round(seconds * RATE)
        index = max(0, (bisect_left if ending else bisect_right)(self._starts, sample) - 1)
        return (self._spans[index][0] + sample - self._starts[index]) / RATE


def only_voice(spectrogram: Spectrogram) -> tuple[Recording, Timeline]:
    whole = spectrogram.recording
    spans = [(max(0, start * HOP), min(end * HOP, whole.samples)) for start, end in _voiced(spectrogram)]
    places = ((at, min(at + 60 * RATE, end)) for start, end in spans for at in range(start, end, 60 * RATE))
    return Recording(whole.read(*place) for place in places), Timeline(spans)


def _voiced(spectrogram: Spectrogram) -> list[tuple[int, int]]:
    """The frames around speech."""
    bands = np.concatenate([np.add.reduceat(power, BANDS, axis=1)[:, :-1] for power in spectrogram.powers()])
    voiced = np.zeros(max(1, spectrogram.recording.samples // HOP), bool)
    for band in bands[: len(voiced)].T:
        level = 10 * np.log10(np.maximum(_around(band, SMOOTHED // 2).mean(axis=1), 10 ** (QUIETEST / 10)))
        # A steady sound that starts or stops has quiet on only one side.
        quiet = _around(level, NEARBY)
        voiced |= level > np.maximum(quiet[:, :NEARBY].min(axis=1), quiet[:, NEARBY:].min(axis=1)) + RISE
    spans: list[tuple[int, int]] = []
    for start, end in np.flatnonzero(np.diff(voiced, prepend=False, append=False)).reshape(-1, 2).tolist():
        if end - start >= SYLLABLE:
            joins = spans and start - spans[-1][1] < PAUSE
            spans.append((spans.pop()[0] if joins else start, end))
    return [(start - MARGIN, end + MARGIN) for start, end in spans]


def _around(values: np.ndarray, reach: int) -> np.ndarray:
    """[frames] -> [frames, 2 * reach + 1]"""
    return sliding_window_view(np.pad(values, reach, "reflect"), 2 * reach + 1)
