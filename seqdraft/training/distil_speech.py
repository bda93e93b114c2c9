"""Distillation from audio: each window of it is one example."""

import hashlib
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from seqdraft.bundle.graphs import memory_width
from seqdraft.generator import Generator, speech_request_of
from seqdraft.speech.audio import open_recording
from seqdraft.speech.recording import RATE
from seqdraft.speech.rows import decoded_rows
from seqdraft.speech.spectrogram import HOP
from seqdraft.speech.window import INAUDIBLE
from seqdraft.training.distil import Distiller, Source

log = logging.getLogger("seqdraft")

MOST_BYTES = 8 << 30  # the most bytes of the encoder's output, which is nearly all that a shard holds
GREEDY = {"drafter": "none", "num_beams": 1, "temperature": 0, "no_speech_threshold": None}


class SpeechDistiller(Distiller):
    def __init__(self, generator: Generator, options: Mapping[str, Any], most_bytes: int = MOST_BYTES) -> None:
        self._request = request = speech_request_of(generator, {**options, **GREEDY})
        language = request.language(options.get("language")) or "en"
        self.prompt_length = (
            len(request.vocabulary.opening(language, request.whisper_task, request.speech.timestamps)) - 1
        )
        self._most = most_bytes // (2 * request.audio.positions * memory_width(request.manifest.architecture))
        super().__init__(generator, options)

    def encoded(self, sources: Iterable[Any], reading: Mapping[str, Any]) -> Iterator[Source]:
        audio, most, seen = self._request.audio, self._most, set[str]()
        for samples in _windows(sources, audio.frames * HOP):
            if (checksum := hashlib.sha256(samples.data).hexdigest()) in seen:
                continue
            if len(seen) == most:
                hours = most * audio.frames * HOP / RATE / 3600
                log.warning("Only the first %d windows are used, at most %.1f hours, to bound the disk.", most, hours)
                return
            seen.add(checksum)
            yield Source(checksum, audio.positions, samples)

    def _start(self) -> int:
        return self._request.vocabulary.start

    def _outputs(self, sources: Sequence[Source]) -> list[tuple[object, Sequence[int]]]:
        decoded = decoded_rows(self._request, [source.samples for source in sources], first_only=True)
        return [(rows[0], rows[0].output) for rows, _ in decoded]


def _windows(sounds: Iterable[Any], length: int) -> Iterator[np.ndarray]:
    for index, sound in enumerate(sounds):
        with closing(open_recording(sound, index)) as recording:
            for start in range(0, recording.samples, length):
                samples = recording.read(start, min(start + length, recording.samples))
                if np.abs(samples).max() >= INAUDIBLE:
                    yield samples
