"""faster-whisper as a peer, with the same settings, on the checkpoint as CTranslate2 converts it."""

import math
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from seqdraft.evaluation.peer_ctranslate2 import COMPUTE_TYPES
from seqdraft.evaluation.systems import Machine, System, SystemOutput
from seqdraft.evaluation.workload import Workload
from seqdraft.extras import pip_command
from seqdraft.runtime.settings.options import FIELDS
from seqdraft.speech.audio import open_recording
from seqdraft.speech.request import SpeechRequest
from seqdraft.speech.vocabulary import TICK

MISSING = (
    f"It is not installed. Run: {pip_command('install', '--no-deps', 'faster-whisper')}. Without --no-deps it would "
    "bring the CPU wheel of onnxruntime, which displaces the one that seqdraft uses."
)
LACKING = ("min_length", "min_new_tokens", "bad_words_ids", "sequence_bias", "exponential_decay_length_penalty")


def faster_whisper_options(
    workload: Workload, request: SpeechRequest, limit: int
) -> tuple[dict[str, Any], int, list[str]]:
    """-> the options of its `transcribe`, its `max_length`, and notes on what it cannot be given"""
    speech, constraints, beams = request.speech, request.settings.constraints, request.settings.beams
    generation = workload.bundle.manifest.generation
    options = {
        "language": (language := request.language(workload.options.get("language"))),
        "multilingual": language is None and not request.like_transformers,
        "task": request.whisper_task,
        "hotwords": request.vocabulary.decode(request.hotwords) or None,
        "initial_prompt": workload.options.get("prompt"),
        "without_timestamps": not speech.timestamps,
        "word_timestamps": speech.word_timestamps,
        "vad_filter": speech.vad_filter,
        "condition_on_previous_text": speech.condition_on_prev_tokens,
        "temperature": [temperature for temperature, _ in request.attempts],
        "compression_ratio_threshold": speech.compression_ratio_threshold,
        "log_prob_threshold": speech.logprob_threshold,
        "no_speech_threshold": speech.no_speech_threshold,
        "beam_size": beams.num_beams,
        "best_of": speech.best_of,
        "length_penalty": beams.length_penalty,
        "repetition_penalty": constraints.repetition_penalty,
        "no_repeat_ngram_size": constraints.no_repeat_ngram_size,
        "suppress_tokens": list(constraints.suppress_tokens),
        "suppress_blank": bool(constraints.begin_suppress_tokens),
        "max_initial_timestamp": TICK * (generation.get("max_initial_timestamp_index") or request.audio.positions),
    }
    lacking = [name for name in LACKING if workload.options.get(name) not in (None, FIELDS[name].default)]
    notes = [f"It has no {name}, so its outputs can differ." for name in lacking]
    if speech.batched:
        options |= {"batch_size": request.batch_size, "vad_filter": True}
        notes.append("This is its BatchedInferencePipeline, which always leaves out silence and has no fallback.")
        if request.clips:
            notes.append("It cannot cut clips at their pauses, so it took whole recordings.")
    elif request.clips:
        options["clip_timestamps"] = [time for clip in request.clips for time in clip if math.isfinite(time)]
    if workload.options["batch_size"] > 1 and len(workload.texts) > 1:
        notes.append("It cannot batch recordings, so it took them one at a time.")
    # CTranslate2 writes at most half of max_length, so its own max_new_tokens would stop a window early.
    return options, min(2 * limit, request.capacity + 1), notes


class FasterWhisper(System):
    def __init__(
        self, folder: Path, precision: str, machine: Machine, options: dict[str, Any], length: int, notes: list[str]
    ) -> None:
        # CTranslate2 imports these if it can, only for converting, and they would count towards its memory.
        sys.modules.update(dict.fromkeys({"torch", "transformers"} - sys.modules.keys()))  # type: ignore[arg-type]
        from faster_whisper import BatchedInferencePipeline, WhisperModel
        from tqdm import tqdm

        # Even a hidden progress bar would make a named semaphore, which leaks when this process is killed.
        tqdm.set_lock(threading.RLock())
        device = "cpu" if machine.gpu is None else "cuda"
        model = WhisperModel(str(folder), device, machine.gpu or 0, COMPUTE_TYPES[precision], machine.threads)
        self._options, self.notes, model.max_length = options, notes, length
        self._spent = {"encode": 0.0, "decode": 0.0}
        model.encode = self._timed("encode", model.encode)
        if "batch_size" in options:
            self._model = BatchedInferencePipeline(model)
            self._model.generate_segment_batched = self._timed("decode", self._model.generate_segment_batched)
        else:
            self._model, model.generate_with_fallback = model, self._timed("decode", model.generate_with_fallback)

    def generate(self, texts: Sequence[Any]) -> list[SystemOutput]:
        transcripts = [list(self._model.transcribe(_samples(sound), **self._options)[0]) for sound in texts]
        return [
            SystemOutput("".join(part.text for part in segments).strip(), [t for part in segments for t in part.tokens])
            for segments in transcripts
        ]

    def timings(self) -> dict[str, float]:
        return dict(self._spent)

    def _timed(self, part: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            started, counted, result = time.perf_counter(), sum(self._spent.values()), method(*arguments)
            within = sum(self._spent.values()) - counted  # a batch is encoded inside the call that decodes it
            self._spent[part] += time.perf_counter() - started - within
            return result

        return timed


def _samples(sound: Any) -> Any:
    """By our reader, so that both pay the same for the same samples. Its own fails with PyAV 19."""
    with closing(open_recording(sound)) as recording:
        return recording.read(0, recording.samples)
