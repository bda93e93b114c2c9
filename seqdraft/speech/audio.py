"""Audio as 16 kHz mono samples, from an array or from any file that FFmpeg reads."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import groupby
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import numpy as np

from seqdraft.errors import InputError, SeqdraftError
from seqdraft.extras import require
from seqdraft.speech.truncation import lacks_its_end

log = logging.getLogger("seqdraft")

RATE = 16000
IN_MEMORY = 8 << 20  # bytes of samples. A longer recording waits in a temporary file
SHORTFALL = 0.25  # seconds by which a whole file may miss the length that it states
LATEST_START = 600  # seconds. A track that claims to start later than this has a clock of its own
CUT_OFF = "Copy it again, or keep what is there with `ffmpeg -i FILE whole.flac`."

Sound = str | os.PathLike[str] | IO[bytes] | np.ndarray


class Recording:
    """Samples that can be read from anywhere, at a cost in memory that does not grow with their number."""

    def __init__(self, pieces: Iterable[np.ndarray]) -> None:
        self._file = SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115
        self.samples = 0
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


def open_recording(sound: Any, index: int = 0) -> Recording:
    """Read all of it, so that a damaged file fails before any work. `index` is its place among the inputs."""
    is_file = isinstance(sound, str | os.PathLike) or hasattr(sound, "read")
    name = os.fspath(sound) if isinstance(sound, str | os.PathLike) else getattr(sound, "name", None)
    name = name if is_file and isinstance(name, str) else "the file" if is_file else "the audio"
    try:
        recording = Recording(map(_finite, _decoded(sound, name) if is_file else _sliced(sound)))
    except _Unusable as error:
        raise InputError(f"{name} {error}", index) from error
    if not recording.samples:
        recording.close()
        raise InputError(f"{name} has no samples. Give a recording with some sound in it.", index)
    return recording


def stated_seconds(path: Path) -> float:
    """A file's own word for its length, for showing progress. What is wrong with it is said when it is read."""
    require("audio", "Reading an audio file", "av")
    import av

    with suppress(av.FFmpegError, OSError), path.open("rb") as file:
        if file.peek(1):  # PyAV prints a traceback for an empty one
            with _opened(file) as container:
                return (container.duration or 0) / 1e6
    return 0.0


class _Unusable(Exception):
    """What is wrong with some audio, in words that follow its name."""


def _finite(samples: np.ndarray) -> np.ndarray:
    if not np.isfinite(samples).all():
        raise _Unusable("has samples that are not finite. Replace them with zeros.")
    return samples


def _sliced(sound: Any) -> Iterator[np.ndarray]:
    if isinstance(sound, bytes | bytearray | memoryview):
        raise _Unusable("is bytes. Wrap a file's bytes in io.BytesIO, or give its samples as an array.")
    samples = np.asarray(sound)
    if samples.dtype.kind != "f" and samples.dtype != np.int16:
        given = f"an array of {samples.dtype}" if samples.ndim else type(sound).__name__
        raise _Unusable(f"is {given}. Give a path, a binary file, or 16 kHz samples as floats or int16.")
    if samples.ndim == 2 and 0 < min(samples.shape) <= 8 < max(samples.shape):
        samples = samples.T if samples.shape[0] < samples.shape[1] else samples
    elif samples.ndim != 1:
        raise _Unusable(f"has the shape {samples.shape}. Give one recording's samples, or a list of such arrays.")
    for start in range(0, len(samples), 60 * RATE):
        piece = samples[start : start + 60 * RATE].astype(np.float32) / (32768 if samples.dtype == np.int16 else 1)
        yield piece if piece.ndim == 1 else piece.mean(axis=1)


def _decoded(sound: Any, name: str) -> Iterator[np.ndarray]:
    require("audio", "Reading an audio file", "av")
    import av

    with ExitStack() as stack:
        try:
            file = sound if hasattr(sound, "read") else stack.enter_context(Path(sound).expanduser().open("rb"))
            if not isinstance(file.read(0), bytes):
                raise _Unusable("is open as text. Open it with the mode 'rb'.")
            if not (hasattr(file, "seekable") and file.seekable()) or file.tell():
                file = _copied(file, stack)  # an MP4 may have its index at the end
            if not file.read(1):
                raise _Unusable("is empty. Give a recording with some sound in it.")
            file.seek(0)
            container = stack.enter_context(_opened(file))
            if not container.streams.audio:
                raise _Unusable("has no audio track. Give a recording, or a video with sound.")
            yield from _samples(container, name)
            if lacks_its_end(file, container.format.name):
                raise _Unusable(f"is cut off: it ends before its audio does. {CUT_OFF}")
        except av.FFmpegError as error:
            raise _Unusable(
                f"is not audio, or is cut off or damaged ({error.strerror}). Check that it plays, or copy it again."
            ) from error
        except OSError as error:
            raise _Unusable(f"cannot be read: {error.strerror or error}. Check the path.") from error


def _opened(file: IO[bytes]) -> Any:
    """FFmpeg is given an open file and no protocol, so that neither a name nor a playlist makes it fetch more."""
    import av

    # Before 19, which needs Python 3.12, PyAV refuses tags that are not UTF-8 unless it is told not to.
    tags: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
    return av.open(file, "r", container_options={"protocol_whitelist": "none"}, **tags)


def _copied(file: IO[bytes], stack: ExitStack) -> IO[bytes]:
    copy = stack.enter_context(SpooledTemporaryFile(IN_MEMORY))  # noqa: SIM115
    copy.writelines(iter(lambda: file.read(1 << 20), b""))
    copy.seek(0)
    return copy


def _samples(container: Any, name: str) -> Iterator[np.ndarray]:
    """Those of the main audio track, after silence if it starts later than the picture."""
    stream = container.streams.best("audio")
    if stream is None or stream.codec_context is None:
        raise _Unusable("is cut off, or in a codec that FFmpeg cannot decode. Copy it again, or convert it to FLAC.")
    late = float((stream.start_time or 0) * stream.time_base) - (container.start_time or 0) / 1e6
    if SHORTFALL < late < LATEST_START:
        yield np.zeros(round(late * RATE), np.float32)
    yield from _mono(_frames(container, stream, name))


def _frames(container: Any, stream: Any, name: str) -> Iterator[Any]:
    """Every track counts towards the length that the file states."""
    import av

    reached, packets, damaged = 0.0, 0, 0
    for packet in container.demux():
        if packet.pts is not None:
            reached = max(reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index == stream.index:
            packets += 1
            try:
                yield from packet.decode()
            except av.InvalidDataError:  # such as the tags between MP3s that have been joined, which players skip too
                damaged += 1
    if 2 * damaged >= packets > 1:
        raise _Unusable("is not audio, or is cut off or damaged. Check that it plays, or copy it again.")
    states = container.format.name.split(",")[0] in ("flac", "mov", "matroska", "aiff")  # for others it is a guess
    if states and (stated := (container.duration or 0) / 1e6) > reached + SHORTFALL:
        raise _Unusable(f"is cut off: it has {reached:.1f} of its {stated:.1f} seconds. {CUT_OFF}")
    if damaged:
        log.warning("%s has %d packets that are not audio or are damaged. They were skipped.", name, damaged)


def _mono(frames: Iterable[Any]) -> Iterator[np.ndarray]:
    """The channels' mean. Files that have been joined can change their rate or channels on the way."""
    import av

    for _, alike in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler("flt", rate=RATE, frame_size=RATE)
        for frame in _then_none(alike):
            for part in resampler.resample(frame):
                yield part.to_ndarray().reshape(part.samples, -1).mean(axis=1)


def _then_none(frames: Iterable[Any]) -> Iterator[Any]:
    for frame in frames:
        frame.pts = None  # only the order counts
        yield frame
    yield None
