"""transformers' Whisper in fp32, made to write our tokens so that it can judge every one of them."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from seqdraft.errors import SeqdraftError
from seqdraft.evaluation.original import first_line, load_reference
from seqdraft.evaluation.speech.workload import SpeechWorkload
from seqdraft.evaluation.workload import GENERATION
from seqdraft.export.readers.folder import Checkpoint
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.processors.logarithms import logsumexp
from seqdraft.speech.recording import RATE
from seqdraft.speech.spectrogram import HOP

Timed = tuple[float, float, Ids]  # a segment's start, end and tokens
TIME = r"(<\|\d+\.\d+\|>)?"  # older tokenizers have no piece for one


class Divergence(NamedTuple):
    """A place where transformers would not have written our token."""

    window: int
    place: int
    expected: int | None  # None where it would have ended
    behind: float  # how far the logits would have to move


class _Diverged(Exception):
    """transformers has gone where our output cannot follow."""


class SpeechOracle:
    def __init__(self, workload: SpeechWorkload, checkpoint: Checkpoint, threads: int | None = None) -> None:
        self._model, self._tokenizer = load_reference(checkpoint, threads)
        import torch
        from transformers import WhisperFeatureExtractor

        for layer in self._model.model.encoder.children():
            if hasattr(layer, "base_layer") and hasattr(layer.base_layer, "stride"):
                layer.stride = layer.base_layer.stride  # the encoder reads it, and PEFT's wrapper has none
        config, settings, get = self._model.config, self._model.generation_config, workload.options.get
        self._window = 2 * config.max_source_positions * HOP
        self._extractor = WhisperFeatureExtractor(config.num_mel_bins, chunk_length=self._window // RATE)
        self._times = settings.no_timestamps_token_id + 1
        self._options = workload.pick(GENERATION, ["condition_on_prev_tokens"])
        self._options |= {"return_timestamps": get("timestamps", True), "return_segments": True, "num_beams": 1}
        if getattr(settings, "is_multilingual", False):
            self._options |= _language_and_task(self._model, get("language"), get("task"))
        if prompt := get("prompt", "").strip():
            ids = self._tokenizer(f" {prompt}", add_special_tokens=False).input_ids
            room = config.max_target_positions // 2 - 1
            self._options["prompt_ids"] = torch.tensor([settings.prev_sot_token_id, *ids[-room:]])

    def decode(self, ids: Sequence[int]) -> str:
        markers = range(self._model.config.eos_token_id, self._times)
        pieces = zip(ids, self._tokenizer.convert_ids_to_tokens(list(ids)), strict=True)
        words = [token for token, piece in pieces if token not in markers and not re.fullmatch(TIME, piece or "")]
        return str(self._tokenizer.decode(words, skip_special_tokens=True)).strip()

    def transcribe(self, samples: np.ndarray, beams: Mapping[str, Any]) -> list[Timed]:
        """Its own segments, with these settings for beam search."""
        return _timed(self._generate(samples, **beams))

    def follow(self, samples: np.ndarray, outputs: Sequence[Ids]) -> tuple[list[Divergence], list[Timed] | None]:
        """`outputs` has each window's tokens after the first. -> its objections, and its segments if it got through"""
        import torch

        divergences: list[Divergence] = []
        raw: list[np.ndarray] = []  # the logits of the first call, which detects the language, and of the latest
        window, place = -1, math.inf

        def keep(_: Any, __: Any, logits: Any) -> None:
            raw[1:] = [logits[0, -1].numpy().copy()]

        def check_end() -> None:
            if window >= 0 and place + 1 < len(outputs[window]):
                divergences.append(Divergence(window, int(place) + 1, None, math.inf))
                raise _Diverged

        def steer(ids: Any, scores: Any) -> Any:  # a caller's processor runs after Whisper's own
            nonlocal window, place
            row, read = scores[0].numpy(), ids[0, 1:].tolist()
            if len(read) != place + 1 or tuple(read) != outputs[window][: len(read)]:
                check_end()
                window += 1
            place, ours = len(read), outputs[window] if window < len(outputs) else ()
            for at, token in enumerate([*read, int(row.argmax())]):
                if at >= len(ours) or (at < place and token != ours[at]):
                    detected = at < len(ours) and not window and len(raw) > 1 and not self._options.get("language")
                    behind = float(raw[0][token] - raw[0][ours[at]]) if detected else math.inf
                    divergences.append(Divergence(window, at, token, behind))
                    raise _Diverged
            if token != ours[place]:
                divergences.append(Divergence(window, place, token, self._behind(raw[-1], row, ours[place])))
            forced = torch.full_like(scores, -torch.inf)
            forced[0, ours[place]] = 0
            return forced

        try:
            with self._model.proj_out.register_forward_hook(keep):
                made = self._generate(samples, logits_processor=[steer])
            check_end()
        except _Diverged:
            return divergences, None
        if window + 1 < len(outputs):
            return [*divergences, Divergence(window + 1, 0, None, math.inf)], None
        return divergences, _timed(made)

    def _generate(self, samples: np.ndarray, **options: Any) -> Any:
        import torch

        whole = {"truncation": False, "padding": "longest"} if len(samples) > self._window else {}
        features = self._extractor(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features
        try:
            with torch.inference_mode():
                return self._model.generate(features, **self._options | options)
        except ValueError as error:
            raise SeqdraftError(f"transformers cannot transcribe with these options. {first_line(error)}") from error

    def _behind(self, raw: np.ndarray, scores: np.ndarray, token: int) -> float:
        """Between text and a time, it is the times' summed probability that decides."""
        best, times = int(scores.argmax()), scores[self._times :]
        if not self._options["return_timestamps"] or (best < self._times) == (token < self._times):
            return float(scores[best] - scores[token])
        if token < self._times:
            return abs(logsumexp(times) - float(raw[token]))
        if not np.isfinite(scores[token]):
            return math.inf
        return max(float(scores[best]) - logsumexp(times), float(times.max() - scores[token]))


def _timed(made: Any) -> list[Timed]:
    segments = [(float(s["start"]), float(s["end"]), tuple(s["tokens"].tolist())) for s in made["segments"][0]]
    return [(round(start, 3), round(end, 3), ids) for start, end, ids in segments if ids]


def _language_and_task(model: Any, language: str | None, task: str | None) -> dict[str, str | None]:
    """What to pass to `generate`. The checkpoint's own are left for it to read, so that a misreading of ours shows.

    But where nothing names a task it would leave that token out, and Whisper was never trained without one.
    """
    settings = model.generation_config
    if language == "auto":
        settings.language = None
        return {"task": task or getattr(settings, "task", None) or "transcribe"}
    if language or task or getattr(settings, "language", None) or getattr(settings, "task", None):
        return {"language": language, "task": task}
    forced = getattr(settings, "forced_decoder_ids", None)
    forced = dict((getattr(model.config, "forced_decoder_ids", None) if forced is None else forced) or ())
    if 1 in forced and forced.get(2) in settings.task_to_id.values():
        return {}
    named = (name for name, token in settings.lang_to_id.items() if token == forced.get(1))
    return {"language": next(named, None), "task": "transcribe"}
