"""Timing transcription, from a file to its text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

from seqdraft.errors import SeqdraftError
from seqdraft.evaluation.bench import Bench
from seqdraft.evaluation.original import find_checkpoint
from seqdraft.evaluation.peer_ctranslate2 import converted
from seqdraft.evaluation.quality import Scorer
from seqdraft.evaluation.speech.peer_faster_whisper import MISSING, FasterWhisper, faster_whisper_options
from seqdraft.evaluation.speech.workload import SpeechWorkload
from seqdraft.evaluation.systems import Seqdraft, System, SystemOutput
from seqdraft.evaluation.workload import Workload
from seqdraft.extras import require
from seqdraft.generator import Generator, speech_request_of
from seqdraft.speech.options import RECORDINGS, WINDOWS
from seqdraft.speech.recording import RATE


class SeqdraftSpeech(Seqdraft):
    streams = False

    @staticmethod
    def outputs(generator: Generator, texts: Sequence[Any], options: Mapping[str, Any]) -> list[SystemOutput]:
        results = generator.transcribe(list(texts), **options)
        for error in filter(None, (result.error for result in results)):
            raise SeqdraftError(error)
        return [SystemOutput(result.text, result.token_ids, result.steps) for result in results]

    def timings(self) -> dict[str, float]:
        spent = super().timings()
        return spent | {"decode": spent["draft"] + spent["verify"] + spent["host"]}


class SpeechBench(Bench):
    peers = ("faster-whisper",)
    system = SeqdraftSpeech
    served_rows = RECORDINGS
    workload: SpeechWorkload

    def __init__(self, workload: Workload, *arguments: Any, **settings: Any) -> None:
        usual = {"batch_size": WINDOWS} if workload.options.get("batched") else {}
        super().__init__(replace(workload, options={**usual, **workload.options}), *arguments, **settings)

    def scorer(self, metric: str | None, references: Sequence[Sequence[str]], generator: Generator) -> Scorer:
        """English has a normaliser of its own. If the language is left to be detected, the first recording's counts."""
        request = speech_request_of(generator, self.workload.greedy_options())
        language = request.language(self.workload.options.get("language"))
        if language is None:
            language = generator.transcribe(self._opening, timestamps=False, max_new_tokens=1, temperature=0).language
        return Scorer(metric or "wer", references, language == "en" or request.whisper_task == "translate")

    def _check_inputs(self, generator: Generator) -> None:
        self._opening = self.workload.samples(0, 30 * RATE)
        request = speech_request_of(
            generator, self.workload.greedy_options() | {"num_beams": self.beams, "drafter": "none"}
        )
        self._peer_options = faster_whisper_options(self.workload, request, self.limit)

    def _is_lossy(self, generator: Generator, options: Mapping[str, Any]) -> bool:
        request = speech_request_of(generator, options)
        if request.drafters:
            request.drafters.load()
        return request.settings.acceptance.lossy

    def _peer(self, library: str, workload: Workload, moved: str | None) -> Callable[[], System]:
        require("bench", "It", "ctranslate2", "transformers", "torch")
        if find_spec("faster_whisper") is None:
            raise SeqdraftError(MISSING)
        checkpoint = find_checkpoint(workload.bundle.manifest, moved)
        assert checkpoint is not None
        folder, precision = converted(workload, checkpoint), workload.bundle.manifest.precision
        return partial(FasterWhisper, folder, precision, self.machine, *self._peer_options)

    def _warm_up(self) -> list[list[Any]]:
        """One window, since a whole recording may be the whole run."""
        return [[self._opening] * min(self.workload.options["batch_size"], len(self.workload.texts))]
