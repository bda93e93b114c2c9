"""Audio as 16 kHz mono samples, from an array or from any file that FFmpeg reads."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import chain, groupby
from numbers import Real
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import numpy as np

from seqdraft.errors import InputError
from seqdraft.extras import require
from seqdraft.speech.container import Unusable, opened
from seqdraft.speech.recording import IN_MEMORY, RATE, Recording
from seqdraft.speech.track import Track
from seqdraft.speech.transcript import Stretch

log = logging.getLogger("seqdraft")

RATES = (1000, 768000)  # the lowest and the highest sample rate that an array may have
OPPOSED = -0.7  # two channels that correlate less than this are one sound with opposite polarity
NAMED = 5  # the most lost stretches that a message lists

Sound = str | os.PathLike[str] | IO[bytes] | np.ndarray | Mapping[str, Any]


def open_recording(sound: Any, index: int = 0, rate: int = RATE) -> Recording:
    """Read a whole recording, so that a bad file fails before any work.

    `index` is the recording's place among the inputs. `rate` is the sample rate of an array that does not state its
    own.
    """
    name, lost = "the audio", list[Stretch]()
    try:
        sound, rate = _unwrapped(sound, rate)
        if is_file := isinstance(sound, str | os.PathLike) or hasattr(sound, "read"):
            path = os.fspath(sound) if isinstance(sound, str | os.PathLike) else getattr(sound, "name", None)
            name = path if isinstance(path, str) else "the file"
        recording = Recording(_decoded(sound, lost) if is_file else _sliced(sound, rate))
    except Unusable as error:
        raise InputError(f"{name} {error}", index) from error
    if not recording.samples:
        recording.close()
        raise InputError(f"{name} has no samples. Give a recording with some sound in it.", index)
    if lost:
        recording.lost = tuple(lost)
        log.warning("%s", describe_loss(name, lost))
    return recording


def describe_loss(name: str, lost: Sequence[Stretch]) -> str:
    spans = [f"{start:.2f} s to {'the end' if end is None else f'{end:.2f} s'}" for start, end in lost[:NAMED]]
    more = f", and in {len(lost) - NAMED} more places" if len(lost) > NAMED else ""
    return f"{name} is damaged or cut off: its sound is lost from {', from '.join(spans)}{more}. Copy it again."


def stated_seconds(path: Path) -> float:
    """The length that a file's header states, for showing progress.

    Errors are reported later, when the file is read.
    """
    require("audio", "Reading an audio file", "av")
    import av

    with suppress(av.FFmpegError, OSError), path.open("rb") as file:
        if file.peek(1):  # PyAV prints a traceback for an empty file
            with opened(file) as container:
                return (container.duration or 0) / 1e6
    return 0.0


def _unwrapped(sound: Any, rate: int) -> tuple[Any, int]:
    """The samples and their rate, out of the forms that `datasets` and transformers' pipeline use."""
    if hasattr(sound, "get_all_samples"):  # torchcodec's decoder, which is what `datasets` 4 gives
        decoded = sound.get_all_samples()
        return decoded.data, decoded.sample_rate
    if not isinstance(sound, Mapping):
        return sound, rate
    if (samples := sound.get("array", sound.get("raw"))) is None or (stated := sound.get("sampling_rate")) is None:
        raise Unusable(f"is a dict with the keys {list(sound)!s:.80}. Give one with 'array' and 'sampling_rate'.")
    if not isinstance(stated, Real) or not RATES[0] <= float(stated) <= RATES[1]:
        raise Unusable(f"has the sampling_rate {stated!r:.40}. Give its samples a second, such as 44100.")
    return samples, round(float(stated))


def _sliced(sound: Any, rate: int) -> Iterator[np.ndarray]:
    if isinstance(sound, bytes | bytearray | memoryview):
        raise Unusable("is bytes. Wrap a file's bytes in io.BytesIO, or give its samples as an array.")
    samples = np.asarray(sound)
    if samples.dtype.kind != "f" and samples.dtype != np.int16:
        given = f"an array of {samples.dtype}" if samples.ndim else type(sound).__name__
        raise Unusable(f"is {given}. Give a path, a binary file, or samples as floats or int16.")
    if samples.ndim == 2 and 0 < min(samples.shape) <= 8 < max(samples.shape):
        samples = samples.T if samples.shape[0] < samples.shape[1] else samples
    elif samples.ndim != 1:
        raise Unusable(f"has the shape {samples.shape}. Give one recording's samples, or a list of such arrays.")
    scale = 32768 if samples.dtype == np.int16 else 1
    seconds = (samples[start : start + rate].astype(np.float32) / scale for start in range(0, len(samples), rate))
    pieces = (_mixed(second.reshape(len(second), -1)) for second in seconds)
    if rate == RATE:
        return pieces
    require("audio", "Changing the sample rate", "av")
    return _resampled(_frame(piece, rate) for piece in pieces)


def _frame(samples: np.ndarray, rate: int) -> Any:
    import av

    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate = rate
    return frame


def _decoded(sound: Any, lost: list[Stretch]) -> Iterator[np.ndarray]:
    """Decode a file. The stretches that cannot be read are added to `lost`."""
    require("audio", "Reading an audio file", "av")
    import av

    with ExitStack() as stack:
        try:
            file = sound if hasattr(sound, "read") else stack.enter_context(Path(sound).expanduser().open("rb"))
            if not isinstance(file.read(0), bytes):
                raise Unusable("is open as text. Open it with the mode 'rb'.")
            if not (hasattr(file, "seekable") and file.seekable()) or file.tell():
                file = _copied(file, stack)  # an MP4 may have its index at the end
            if not file.read(1):
                raise Unusable("is empty. Give a recording with some sound in it.")
            for kind, alike in groupby(Track(file, lost).play(), _kind):
                yield from (_resampled if kind else _silence)(alike)
        except av.FFmpegError as error:
            raise Unusable(
                f"is not audio, or is cut off or damaged ({error.strerror}). Check that it plays, or copy it again."
            ) from error
        except OSError as error:
            raise Unusable(f"cannot be read: {error.strerror or error}. Check the path.") from error


def _copied(file: IO[bytes], stack: ExitStack) -> IO[bytes]:
    copy = stack.enter_context(SpooledTemporaryFile(IN_MEMORY))  # noqa: SIM115
    copy.writelines(iter(lambda: file.read(1 << 20), b""))
    copy.seek(0)
    return copy


def _kind(played: Any) -> tuple[str, str, int] | None:
    """A key for grouping frames by format, since joined files can change rate or channels. A silence gives None."""
    return None if isinstance(played, float) else (played.format.name, played.layout.name, played.sample_rate)


def _silence(pauses: Iterable[float]) -> Iterator[np.ndarray]:
    for left in range(round(sum(pauses) * RATE), 0, -RATE):
        yield np.zeros(min(left, RATE), np.float32)


def _resampled(frames: Iterable[Any]) -> Iterator[np.ndarray]:
    import av

    resampler = av.AudioResampler("flt", rate=RATE, frame_size=RATE)
    for frame in chain(frames, [None]):
        if frame is not None:
            frame.pts = None  # the timestamps have been dealt with, so only the order counts
        for part in resampler.resample(frame):
            yield _mixed(part.to_ndarray().reshape(part.samples, -1))


def _mixed(channels: np.ndarray) -> np.ndarray:
    """[samples, channels] -> their mean, after inverting any channel that would cancel the loudest"""
    if not np.isfinite(channels).all():
        raise Unusable("has samples that are not finite. Replace them with zeros.")
    if channels.shape[1] == 1:
        return channels[:, 0]
    centred = channels - channels.mean(axis=0, dtype=np.float64)
    products = np.einsum("si,sj->ij", centred, centred)
    loudest = (powers := products.diagonal()).argmax()
    opposed = products[loudest] < OPPOSED * np.sqrt(powers * powers[loudest])
    # The first channel keeps its sign, so that consecutive pieces join up whichever channel is the loudest in each.
    return np.where(opposed != opposed[0], -channels, channels).mean(axis=1)
