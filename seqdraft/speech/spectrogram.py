"""Whisper's log-mel features, computed a window at a time."""

from collections.abc import Iterator
from functools import cache, cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from seqdraft.bundle.manifest import Audio
from seqdraft.runtime.row import Features
from seqdraft.speech.recording import RATE, Samples

FFT, HOP = 400, 160  # samples in a frame, and from one frame to the next
FRAME = HOP / RATE  # seconds
RANGE = 8  # the dynamic range of the features, in powers of ten below the recording's loudest value
HANN = np.hanning(FFT + 1)[:-1].astype(np.float32)


class Spectrogram:
    """A recording shorter than a window is padded with silence. A longer recording's features are padded with zeros."""

    def __init__(self, recording: Samples, audio: Audio) -> None:
        self.recording, self._audio = recording, audio
        self._samples = max(recording.samples, audio.frames * HOP)
        self.frames = self._samples // HOP
        self._latest: tuple[int, np.ndarray, np.ndarray] | None = None  # a window's start, power and logs

    def window(self, start: int) -> Features:
        """The encoder's input from this frame on."""
        floor, logs = self._loudest - RANGE, self._spectra(start)[1]
        values = np.zeros((self._audio.frames, self._audio.mels), np.float32)
        values[: len(logs)] = (np.maximum(logs, floor) + 4) / 4
        return Features(values, self._audio.positions)

    def peak(self, start: int) -> float:
        """The largest sample in the window from this frame on."""
        return float(np.abs(self.recording.read(start * HOP, (start + self._audio.frames) * HOP)).max())

    def power(self, start: int) -> np.ndarray:
        """The power spectrum of the window from this frame on. -> [frames, 201]"""
        return self._spectra(start)[0]

    def powers(self) -> Iterator[np.ndarray]:
        """The whole recording's power spectrum, in pieces of [frames, 201]."""
        return map(self._power, range(0, self.frames, self._audio.frames))

    @cached_property
    def _loudest(self) -> np.float32:
        # The windows are scanned backwards, so that the first window's spectra stay cached.
        return max(self._spectra(start)[1].max() for start in reversed(range(0, self.frames, self._audio.frames)))

    def _spectra(self, start: int) -> tuple[np.ndarray, np.ndarray]:
        """-> the power [frames, 201], and the logarithms of its mel bands [frames, mels]"""
        if self._latest is None or self._latest[0] != start:
            # The filters are sparse, and a matrix product would leave BLAS's threads spinning against the engine's.
            bins, weights, firsts = _mel_filters(self._audio.mels)
            power = self._power(start)
            mel = np.add.reduceat(power[:, bins] * weights, firsts, axis=1)
            self._latest = start, power, np.log10(np.maximum(mel, 1e-10))
        return self._latest[1:]

    def _power(self, start: int) -> np.ndarray:
        """Each frame is centred on its hop, and the recording is reflected at both ends."""
        end = min(start + self._audio.frames, self.frames)
        first, last = start * HOP - FFT // 2, (end - 1) * HOP + FFT // 2
        inside = self.recording.read(max(first, 0), min(last, self._samples))
        samples = np.pad(inside, (max(-first, 0), max(last - self._samples, 0)), "reflect")
        spectrum = np.fft.rfft(sliding_window_view(samples, FFT)[::HOP] * HANN)
        return np.asarray(spectrum.real**2 + spectrum.imag**2)


@cache
def _mel_filters(mels: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Triangular filters of equal area on Slaney's scale. -> all their bins, their weights, and each one's start"""
    step = np.log(6.4) / 27  # the scale is linear up to 1 kHz, which is 15 mel, and then logarithmic
    scale = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, mels + 2)
    corners = np.where(scale < 15, scale * 200 / 3, 1000 * np.exp((scale - 15) * step))[:, None]
    low, middle, high, hertz = corners[:-2], corners[1:-1], corners[2:], np.fft.rfftfreq(FFT, 1 / RATE)
    heights = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle))
    filters, bins = np.nonzero((heights > 0) | (heights == heights.max(axis=1, keepdims=True)))
    weights = (np.maximum(heights, 0) * 2 / (high - low))[filters, bins]
    return bins, weights.astype(np.float32), np.searchsorted(filters, np.arange(mels))
