"""Recordings, and the settings with which every system transcribes them."""

from contextlib import closing
from typing import Any

import numpy as np

from seqdraft.evaluation.workload import GENERATION, READING, SCHEDULING, Workload
from seqdraft.speech.audio import open_recording
from seqdraft.speech.options import SpeechOptions

SPEECH = ("language", "prompt", *SpeechOptions.__struct_fields__)


class SpeechWorkload(Workload):
    """Its `texts` are the paths of audio files."""

    def greedy_options(self) -> dict[str, Any]:
        return self.pick(READING, SCHEDULING, GENERATION, SPEECH) | {"num_beams": 1}

    def allow(self, command: str, *groups: Any) -> None:
        super().allow(command, SPEECH, *groups)

    def copies(self, limit: int) -> None:
        return None

    def samples(self, index: int, most: int | None = None) -> np.ndarray:
        with closing(open_recording(self.texts[index], index)) as recording:
            return recording.read(0, min(recording.samples, most or recording.samples))
