"""16 kHz mono samples that can be read from anywhere, and excerpts of them."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from tempfile import SpooledTemporaryFile

import numpy as np

from seqdraft.errors import SeqdraftError
from seqdraft.speech.transcript import Stretch

RATE = 16000
IN_MEMORY = 8 << 20  # bytes of samples. A longer recording waits in a temporary file


class Recording:
    """Its cost in memory does not grow with its length."""

    def __init__(self, pieces: Iterable[np.ndarray]) -> None:
        self._file = SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115
        self.samples = 0
        self.lost: tuple[Stretch, ...] = ()  # what could not be read of its file
        try:
            for piece in pieces:
                self._append(piece)
        except BaseException:
            self.close()
            raise

    @property
    def seconds(self) -> float:
        return self.samples / RATE

    def read(self, start: int, end: int) -> np.ndarray:
        """-> float32 [end - start], with zeros past the last sample"""
        samples = np.zeros(end - start, np.float32)
        self._file.seek(4 * start)
        self._file.readinto(samples.data)
        return samples

    def original(self, seconds: float, ending: bool) -> float:
        return seconds

    def close(self) -> None:
        self._file.close()

    def _append(self, piece: np.ndarray) -> None:
        try:
            self._file.write(piece.astype(np.float32, copy=False).tobytes())
        except OSError as error:
            raise SeqdraftError(
                f"Could not hold the decoded audio: {error.strerror}. It takes 230 MB an hour in the temporary "
                "folder. Free some space there, or choose another with TMPDIR."
            ) from error
        self.samples += len(piece)


class Excerpt:
    """Some spans of a recording or of another excerpt, read as if they were joined."""

    def __init__(self, whole: "Samples", spans: Sequence[tuple[int, int]]) -> None:
        self._whole, self._spans = whole, spans or ((0, 0),)
        *self._starts, self.samples = accumulate((end - start for start, end in self._spans), initial=0)

    def read(self, start: int, end: int) -> np.ndarray:
        """-> float32 [end - start], with zeros past the last sample"""
        samples = np.zeros(end - start, np.float32)
        for index in range(bisect_right(self._starts, start) - 1, bisect_left(self._starts, end)):
            shift = self._spans[index][0] - self._starts[index]
            first, last = max(start, self._starts[index]), min(end, self._spans[index][1] - shift)
            if first < last:
                samples[first - start : last - start] = self._whole.read(first + shift, last + shift)
        return samples

    def original(self, seconds: float, ending: bool) -> float:
        """Where a moment lies in the recording. At a cut, an ending belongs to the span before."""
        sample = round(seconds * RATE)
        index = max(0, (bisect_left if ending else bisect_right)(self._starts, sample) - 1)
        return self._whole.original((self._spans[index][0] + sample - self._starts[index]) / RATE, ending)


Samples = Recording | Excerpt
