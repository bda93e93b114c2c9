"""One call to transcribe: its options, checked against the model."""

import logging
import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from seqdraft.errors import Option, OptionError
from seqdraft.runtime.drafters.base import DrafterSet
from seqdraft.runtime.drafters.input import InputDrafter
from seqdraft.runtime.drafters.script import ScriptDrafter
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.request.request import Request
from seqdraft.runtime.settings.groups import Acceptance, Settings
from seqdraft.runtime.settings.options import CALLBACKS, FIELDS, SCHEDULING_OPTIONS, resolve
from seqdraft.runtime.settings.unsupported import check_names
from seqdraft.speech.options import (
    FOR_EACH,
    INSTEAD,
    RECORDINGS,
    WINDOWS,
    SpeechOptions,
    clips_of,
    converted,
    speech_options,
)
from seqdraft.speech.vocabulary import Vocabulary

log = logging.getLogger("seqdraft")


class SpeechRequest(Request):
    """Everything is checked here, before any audio is read."""

    task = "speech"
    batch_size: int
    error: Exception | None = None  # an error that the caller's own code raised

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        verifier, most, tokens = self.session.runner, self.session.batch.max_rows, self.batch_tokens
        if self.drafters and self.options.get("guess") is not None:
            script = ScriptDrafter(verifier, self.session.text, self.vocabulary.times)
            others = [each for each in self.drafters.members if not isinstance(each, InputDrafter)]
            self.drafters = DrafterSet([script, *others], custom=self.drafters.custom)
        size = self.batch_size or (most if tokens else WINDOWS if self.speech.batched else RECORDINGS)
        self.batch_size = max(1, min(size, most, tokens // self.audio.positions if tokens else size))

    def _read(self, given: dict[str, Any]) -> Settings:
        session, manifest, options, audio = self.session, self.manifest, self.options, self.manifest.architecture.audio
        assert audio is not None
        if session.batch.max_source < audio.positions:
            raise OptionError(
                "These engines are too small for a window. Build them without ", Option("max_source"), "."
            )
        self.speech = speech = speech_options(options, manifest.generation)
        temperatures = speech.temperature if isinstance(speech.temperature, tuple) else (speech.temperature,)
        # With these settings, which are transformers' defaults, the tokens and times are transformers' too.
        self.like_transformers = temperatures == (0,) and speech.no_speech_threshold is None
        # transformers also goes through the silence that a short recording is padded with.
        self.pads = self.like_transformers and not speech.batched and not speech.vad_filter
        self.audio, self.vocabulary = audio, Vocabulary(manifest, session.text, self.like_transformers)
        self.whisper_task, self._language = self._saved(manifest.generation)
        self.vocabulary.check_task(self.whisper_task)
        self.clips = clips_of(speech.clip_timestamps)
        if speech.word_timestamps and not audio.alignment_heads:
            raise OptionError(
                Option("word_timestamps"),
                f" needs alignment_heads, and {manifest.origin.model} names none that its decoder has. "
                "Add them to its generation_config.json.",
            )
        positions = manifest.architecture.max_positions or manifest.capacity.output
        self.capacity = min(manifest.capacity.output, positions - 1)  # the start token takes one position
        self.max_prompt_tokens = (self.capacity + 1) // 2 - 1  # the most tokens of earlier text in a prompt
        self.hotwords = self._hotwords()
        # Whether the log-probability of each token is needed, which takes all of a step's scores.
        self.needs_logprobs = (
            speech.word_timestamps or len(temperatures) > 1 or (temperatures[0] > 0 and speech.best_of > 1)
        )
        ours = (*SpeechOptions.__struct_fields__, *FOR_EACH, *INSTEAD)
        check_names(options, (*ours, *SCHEDULING_OPTIONS, *CALLBACKS, *FIELDS, "pad_token_id"))
        given = {name: value for name, value in given.items() if name not in ours}
        self.attempts = [
            (each, resolve(manifest, given | _at_temperature(each, at))) for at, each in enumerate(temperatures)
        ]
        settings = self.attempts[0][1]
        seed = settings.sampling.seed  # without one, only a call that asks for samples differs from run to run
        self.seed = seed if seed is not None else secrets.randbits(64) if temperatures[0] else 0
        return replace(settings, ignored=self.attempts[-1][1].ignored)  # a fallback uses the settings for sampling

    def _takes_guess(self, drafter: Any) -> bool:
        """A guess works with any drafter, since the script's drafter is asked first."""
        return bool(drafter != "none")

    def language(self, given: object) -> str | None:
        """The code for a recording's `language`, or else the checkpoint's. None means that it is to be detected."""
        return self.vocabulary.language(given or self._language)

    def after(self, settings: Settings, prompt: Ids) -> Settings:
        """An attempt's settings for a window with this prompt, which transformers does not count in `max_length`."""
        length = settings.lengths.max_length and settings.lengths.max_length + min(len(prompt), self.max_prompt_tokens)
        return replace(
            settings,
            lengths=msgspec.structs.replace(settings.lengths, max_length=length),
            constraints=msgspec.structs.replace(settings.constraints, decoder_start_token_id=prompt[0]),
        )

    def tokens(self, name: str, value: object) -> Ids:
        """An option that is text, or token ids."""
        if value is None or isinstance(value, str):
            return self.vocabulary.encode((value or "").encode(errors="replace").decode())
        size = self.manifest.architecture.decoder.vocab_size
        kind = tuple[Annotated[int, Meta(ge=0, lt=size)], ...]
        return tuple(converted(name, value, kind))

    def prompt(self, value: object) -> Ids:
        tokens = self.tokens("prompt", value)
        tokens = tokens[tokens[:1] == (self.vocabulary.previous,) :]
        if len(tokens) > (room := self.max_prompt_tokens - len(self.hotwords)):
            message = "%s has %d tokens, so only the last %d are used: the rest of the model's room is for its output."
            log.warning(message, Option("prompt"), len(tokens), room)
        return tokens[max(0, len(tokens) - room) :]

    def _hotwords(self) -> Ids:
        given = self.speech.hotwords
        tokens = self.tokens("hotwords", given if isinstance(given, str) else ", ".join(given))
        if len(tokens) > self.max_prompt_tokens:
            message = "%s has %d tokens, so only the first %d are used: the rest of the model's room is for its output."
            log.warning(message, Option("hotwords"), len(tokens), self.max_prompt_tokens)
        return tokens[: self.max_prompt_tokens]

    def _saved(self, checkpoint: Mapping[str, Any]) -> tuple[str, object]:
        """The task, and the checkpoint's language. As in transformers, giving either overrides `forced_decoder_ids`."""
        task = checkpoint.get("task") if self.speech.task is None else self.speech.task
        language, given = checkpoint.get("language"), self.options.get("language")
        if task is None and language is None and not any(given if isinstance(given, list | tuple) else [given]):
            language, task = self.vocabulary.forced()
        return "transcribe" if task is None else task, language

    def _fail(self, error: Exception) -> None:
        self.error = self.error or error


def _at_temperature(temperature: float, attempt: int) -> dict[str, Any]:
    """The settings for one temperature. A fallback samples, whatever the first attempt did."""
    if not temperature:
        return {"do_sample": False}
    exact = dict.fromkeys(("num_beams", *Acceptance.__struct_fields__))
    plain = exact | dict.fromkeys(("length_penalty", "early_stopping")) if attempt else {}
    return {"do_sample": True, "temperature": temperature} | plain
