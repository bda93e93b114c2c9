"""16 kHz mono samples that can be read from anywhere, and excerpts of them."""

from collections.abc import Iterable
from tempfile import SpooledTemporaryFile

import numpy as np

from seqdraft.errors import SeqdraftError
from seqdraft.speech.transcript import Stretch

RATE = 16000
IN_MEMORY = 8 << 20  # bytes of samples. A longer recording waits in a temporary file


class Recording:
    """A recording's samples. Memory use does not grow with the recording's length."""

    def __init__(self, pieces: Iterable[np.ndarray]) -> None:
        self._file = SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115
        self.samples = 0
        self.lost: tuple[Stretch, ...] = ()  # the stretches of the file that could not be read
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

    def original(self, seconds: float) -> float:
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
    """The part of a recording, or of another excerpt, between two samples."""

    def __init__(self, whole: "Samples", start: int, end: int) -> None:
        self._whole, self._start, self.samples = whole, start, end - start

    def read(self, start: int, end: int) -> np.ndarray:
        """-> float32 [end - start], with zeros past the last sample"""
        last = max(start, min(end, self.samples))
        return np.pad(self._whole.read(self._start + start, self._start + last), (0, end - last))

    def original(self, seconds: float) -> float:
        """Where a moment lies in the recording."""
        return self._whole.original(self._start / RATE + seconds)


Samples = Recording | Excerpt
