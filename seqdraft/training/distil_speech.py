"""Distillation from audio: each window of it is one example."""

import hashlib
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import IO, Any

import numpy as np

from seqdraft.bundle.graphs import memory_width
from seqdraft.generator import Generator, session_of, speech_request_of
from seqdraft.runtime.ids import Ids
from seqdraft.speech.audio import open_recording
from seqdraft.speech.recording import RATE
from seqdraft.speech.rows import decoded_rows
from seqdraft.speech.spectrogram import HOP
from seqdraft.speech.window import INAUDIBLE
from seqdraft.training.distil import Distiller

log = logging.getLogger("seqdraft")

MOST_BYTES = 8 << 30  # of the encoder's output, which is nearly all that a shard holds
GREEDY = {"drafter": "none", "num_beams": 1, "temperature": 0, "no_speech_threshold": None}


class SpeechDistiller(Distiller):
    """A window has no ids, so its source is a checksum of its samples, padded to the encoder's positions."""

    def __init__(self, generator: Generator, options: Mapping[str, Any], waiting: IO[bytes]) -> None:
        """`waiting` is an empty file, in which the windows are kept until they have been distilled."""
        self._request = request = speech_request_of(generator, {**options, **GREEDY})
        language = request.language(options.get("language")) or "en"
        self.prompt_length = (
            len(request.vocabulary.opening(language, request.whisper_task, request.speech.timestamps)) - 1
        )
        self._waiting = waiting
        self._places: dict[Ids, int] = {}  # by checksum
        super().__init__(generator, options)

    def encoded(self, sources: Iterable[Any], reading: Mapping[str, Any]) -> Iterator[Ids]:
        audio, architecture = self._request.audio, session_of(self._generator).bundle.manifest.architecture
        most = MOST_BYTES // (2 * audio.positions * memory_width(architecture))
        for samples in _windows(sources, audio.frames * HOP):
            if (checksum := tuple(hashlib.sha256(samples.data).digest())) in self._places:
                continue
            if len(self._places) == most:
                hours = most * audio.frames * HOP / RATE / 3600
                log.warning("Only the first %d windows are used, at most %.1f hours, to bound the disk.", most, hours)
                return
            self._places[checksum] = self._waiting.tell()
            np.save(self._waiting, samples)
            yield checksum + (0,) * (audio.positions - len(checksum))

    def _start(self) -> int:
        return self._request.vocabulary.start

    def _outputs(self, sources: Sequence[Ids]) -> list[tuple[object, Sequence[int]]]:
        def samples(source: Ids) -> np.ndarray:
            self._waiting.seek(self._places[source[: hashlib.sha256().digest_size]])
            return np.asarray(np.load(self._waiting))

        heard = decoded_rows(self._request, list(map(samples, sources)), first_only=True)
        return [(rows[0], rows[0].output) for rows, _ in heard]


def _windows(sounds: Iterable[Any], length: int) -> Iterator[np.ndarray]:
    for index, sound in enumerate(sounds):
        with closing(open_recording(sound, index)) as recording:
            for start in range(0, recording.samples, length):
                samples = recording.read(start, min(start + length, recording.samples))
                if np.abs(samples).max() >= INAUDIBLE:
                    yield samples
