"""One call's options for speech, beside the generation settings that `generate` also takes."""

import logging
import math
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from seqdraft.errors import Option, OptionError
from seqdraft.runtime.drafters.input import InputDrafter
from seqdraft.runtime.drafters.script import ScriptDrafter
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.planning.planner import Planner
from seqdraft.runtime.request.request import shared_rules
from seqdraft.runtime.request.scheduling import drafting
from seqdraft.runtime.rules.callbacks import Callbacks, Observer
from seqdraft.runtime.session import Session
from seqdraft.runtime.settings.groups import Acceptance, Settings
from seqdraft.runtime.settings.options import CALLBACKS, FIELDS, RUNNING, resolve, whole_number
from seqdraft.runtime.settings.unsupported import check_names
from seqdraft.speech.audio import RATES
from seqdraft.speech.recording import RATE
from seqdraft.speech.vocabulary import Vocabulary

log = logging.getLogger("seqdraft")

FALLBACK = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
RECORDINGS = 4  # at a time, unless a call says otherwise. Each holds far more cache than a text does
WINDOWS = 8  # at a time, with `batched`
FOR_EACH = ("language", "prompt", "target_prefix", "guess")  # these take one value, or a list with one for each
# Options of `generate` and of other programs that have no meaning here, or another name.
INSTEAD: dict[str, str | None] = {
    **dict.fromkeys(("initial_prompt", "prompt_ids"), "prompt"),
    **dict.fromkeys(("return_timestamps", "without_timestamps"), "timestamps"),
    **dict.fromkeys(("truncate", "num_return_sequences", "forced_decoder_ids", "decoder_start_token_id")),
    "prefix": "target_prefix",
    "suppress_blank": "begin_suppress_tokens",
    "src_lang": "language",
    "tgt_lang": "task",
    "beam_size": "num_beams",
    "condition_on_previous_text": "condition_on_prev_tokens",
    "log_prob_threshold": "logprob_threshold",
    "return_token_timestamps": "word_timestamps",
}
# Those of faster-whisper and of transformers' pipeline that take more than a new name to port.
FOREIGN = (
    *("chunk_length", "chunk_length_s", "stride_length_s", "generate_kwargs", "return_language", "multilingual"),
    *("vad_parameters", "patience", "log_progress", "max_initial_timestamp", "hallucination_silence_threshold"),
    *("prompt_reset_on_temperature", "prepend_punctuations", "append_punctuations"),
    *("language_detection_threshold", "language_detection_segments"),
)

Temperature = Annotated[float, Meta(ge=0, le=100)]


class Listening(msgspec.Struct, frozen=True):
    task: str | None = None
    timestamps: bool = True
    word_timestamps: bool = False
    vad_filter: bool = False
    batched: bool = False
    clip_timestamps: Any = None  # see `_clips`
    sampling_rate: Annotated[int, Meta(ge=RATES[0], le=RATES[1])] = RATE
    hotwords: str | tuple[str, ...] = ""
    condition_on_prev_tokens: bool = False
    temperature: Temperature | Annotated[tuple[Temperature, ...], Meta(min_length=1)] = FALLBACK
    best_of: Annotated[int, Meta(ge=1, le=64)] = 1
    compression_ratio_threshold: Annotated[float, Meta(gt=0)] | None = 2.4
    logprob_threshold: Annotated[float, Meta(le=1e30)] | None = -1.0
    no_speech_threshold: Annotated[float, Meta(ge=0, le=1)] | None = 0.6


class Transcribing:
    """Everything is checked here, before any audio is read."""

    def __init__(
        self,
        session: Session,
        options: Mapping[str, Any],
        planner_for: Callable[[Any], Planner | None],
        observer: Observer | None = None,
    ) -> None:
        session.scheduler.check_open()
        manifest, self.session, self.options = session.bundle.manifest, session, options
        if (audio := manifest.architecture.audio) is None:
            raise OptionError(f"{manifest.origin.model} reads text, not speech. Use generate, or a Whisper model.")
        if session.batch.max_source < audio.positions:
            raise OptionError(
                "These engines are too small for a window. Build them without ", Option("max_source"), "."
            )
        self.listening = listening = _listening(options, manifest.generation)
        temperatures = listening.temperature if isinstance(listening.temperature, tuple) else (listening.temperature,)
        # With these settings, which are transformers' defaults, the tokens and times are transformers' too.
        self.exact = temperatures == (0,) and listening.no_speech_threshold is None
        self.audio, self.vocabulary = audio, Vocabulary(manifest, session.text, self.exact)
        self.task, self._language = self._saved(manifest.generation)
        self.vocabulary.check_task(self.task)
        self.clips = _clips(listening.clip_timestamps)
        if listening.word_timestamps and not audio.alignment_heads:
            raise OptionError(
                Option("word_timestamps"),
                f" needs alignment_heads, and {manifest.origin.model} names none that its decoder has. "
                "Add them to its generation_config.json.",
            )
        positions = manifest.architecture.max_positions or manifest.capacity.output
        self.capacity = min(manifest.capacity.output, positions - 1)  # the start token takes one
        self.most_earlier = (self.capacity + 1) // 2 - 1  # tokens of earlier text in a prompt
        self.hotwords = self._hotwords()
        # Whether the log-probability of each token is needed, which takes all of a step's scores.
        self.weighs = (
            listening.word_timestamps or len(temperatures) > 1 or (temperatures[0] > 0 and listening.best_of > 1)
        )
        self.error: Exception | None = None  # from the caller's own code

        callbacks = Callbacks(options, self._fail, observer)
        ours = (*Listening.__struct_fields__, *FOR_EACH, *INSTEAD, *RUNNING, *CALLBACKS)
        check_names(options, (*ours, *FIELDS, "pad_token_id"))
        given = {name: value for name, value in options.items() if name not in ours} | callbacks.replaced()
        if given.get("max_new_tokens") is None:
            given.pop("max_new_tokens", None)
        self.attempts = [(each, resolve(manifest, given | _heated(each, at))) for at, each in enumerate(temperatures)]
        self.settings = settings = self.attempts[0][1]
        if len(temperatures) > 1:  # the settings for sampling are then for the fallback
            self.settings = replace(settings, ignored=self.attempts[-1][1].ignored)
        self.shared = shared_rules(session.batch, session.text, settings, callbacks, time.monotonic())
        seed = settings.sampling.seed  # without one, only a call that asks for samples differs from run to run
        self.seed = seed if seed is not None else secrets.randbits(64) if temperatures[0] else 0
        # A script is asked before whichever drafter is named, so only "none" is at odds with it.
        beside = {} if options.get("drafter") == "none" else {"guess": None}
        self.planner, self.block_size = drafting(session, settings, {**options, **beside}, planner_for)
        if self.planner and options.get("guess") is not None:
            script = ScriptDrafter(session.loop.verifier, session.text, self.vocabulary.times)
            others = [each for each in self.planner.drafters if not isinstance(each, InputDrafter)]
            self.planner = Planner(session.loop.verifier, [script, *others], custom=self.planner.custom)
        tokens = whole_number("batch_tokens", options.get("batch_tokens"))
        size = whole_number("batch_size", options.get("batch_size")) or (
            session.batch.max_rows if tokens else WINDOWS if listening.batched else RECORDINGS
        )
        self.batch_size = max(1, min(size, session.batch.max_rows, tokens // audio.positions if tokens else size))

    def language(self, given: object) -> str | None:
        """The code for a recording's `language`, or else the checkpoint's. None means that it is to be detected."""
        return self.vocabulary.language(given or self._language)

    def after(self, settings: Settings, prompt: Ids) -> Settings:
        """An attempt's settings for a window with this prompt, which transformers does not count in `max_length`."""
        length = settings.lengths.max_length and settings.lengths.max_length + min(len(prompt), self.most_earlier)
        return replace(
            settings,
            lengths=msgspec.structs.replace(settings.lengths, max_length=length),
            constraints=msgspec.structs.replace(settings.constraints, decoder_start_token_id=prompt[0]),
        )

    def tokens(self, name: str, value: object) -> Ids:
        """An option that is text, or token ids."""
        if value is None or isinstance(value, str):
            return self.vocabulary.encode((value or "").encode(errors="replace").decode())
        size = self.session.bundle.manifest.architecture.decoder.vocab_size
        kind = tuple[Annotated[int, Meta(ge=0, lt=size)], ...]
        return tuple(_converted(name, value, kind))

    def prompt(self, value: object) -> Ids:
        tokens = self.tokens("prompt", value)
        tokens = tokens[tokens[:1] == (self.vocabulary.previous,) :]
        if len(tokens) > (room := self.most_earlier - len(self.hotwords)):
            message = "%s has %d tokens, so only the last %d are used: the rest of the model's room is for its output."
            log.warning(message, Option("prompt"), len(tokens), room)
        return tokens[max(0, len(tokens) - room) :]

    def _hotwords(self) -> Ids:
        given = self.listening.hotwords
        tokens = self.tokens("hotwords", given if isinstance(given, str) else ", ".join(given))
        if len(tokens) > self.most_earlier:
            message = "%s has %d tokens, so only the first %d are used: the rest of the model's room is for its output."
            log.warning(message, Option("hotwords"), len(tokens), self.most_earlier)
        return tokens[: self.most_earlier]

    def _saved(self, checkpoint: Mapping[str, Any]) -> tuple[str, object]:
        """The task, and the checkpoint's language. As in transformers, either one sets `forced_decoder_ids` aside."""
        task = checkpoint.get("task") if self.listening.task is None else self.listening.task
        language, given = checkpoint.get("language"), self.options.get("language")
        if task is None and language is None and not any(given if isinstance(given, list | tuple) else [given]):
            language, task = self.vocabulary.forced()
        return "transcribe" if task is None else task, language

    def _fail(self, error: Exception) -> None:
        self.error = self.error or error


def _listening(options: Mapping[str, Any], checkpoint: Mapping[str, Any]) -> Listening:
    for name, other in INSTEAD.items():
        if (value := options.get(name)) is not None and not (name == "num_return_sequences" and value == 1):
            fix = ("Use ", Option(other), ".") if other else ("Leave it out.",)
            raise OptionError(Option(name), " does not apply to speech. ", *fix)
    for name in (name for name in FOREIGN if name in options):
        raise OptionError(Option(name), " is another library's option. docs/migrating.md says what takes its place.")
    if options.get("batched") and options.get("condition_on_prev_tokens"):
        problem = " cannot be combined with "
        why = ", whose windows do not wait for the text before them. Leave one out."
        raise OptionError(Option("condition_on_prev_tokens"), problem, Option("batched"), why)
    saved = {} if options.get("batched") else {"condition_on_prev_tokens": checkpoint.get("condition_on_prev_tokens")}
    given = saved | dict(options)
    if given.get("temperature") is None and given.get("do_sample") is not None:
        given["temperature"] = 1.0 if given["do_sample"] else 0.0
    fields = {
        field.name: _converted(field.name, given[field.name], field.type)
        for field in msgspec.structs.fields(Listening)
        if field.name in given and (given[field.name] is not None or field.name.endswith("threshold"))
    }
    return Listening(**fields)


def _clips(given: Any) -> list[tuple[float, float]]:
    """Starts and ends in turn, as numbers or with commas between them; or pairs; or dicts of "start" and "end"."""
    name, value = "clip_timestamps", [] if given is None else given
    try:
        if isinstance(value, str):
            value = [float(time) for time in value.split(",")] if value.strip() else []
        parts: list[Any] = [(part["start"], part["end"]) if isinstance(part, Mapping) else part for part in value]
        nested = [part for part in parts if isinstance(part, list | tuple)]
        times = [float(time) for start, end in nested for time in (start, end)] if nested else list(map(float, parts))
        clips = list(zip(times[::2], [*times[1::2], math.inf], strict=False))  # the last may be left open
        if len(nested) in (0, len(parts)) and all(0 <= start < end for start, end in clips):
            return clips
    except (KeyError, TypeError, ValueError):
        pass
    raise OptionError(
        Option(name), f"={given!r:.80} is not valid. Give each start and its later end in seconds, as in 0,30,60,90."
    )


def _heated(temperature: float, attempt: int) -> dict[str, Any]:
    """The settings for one temperature. A fallback samples, whatever the first attempt did."""
    if not temperature:
        return {"do_sample": False}
    exact = dict.fromkeys(("num_beams", *Acceptance.__struct_fields__))
    plain = exact | dict.fromkeys(("length_penalty", "early_stopping")) if attempt else {}
    return {"do_sample": True, "temperature": temperature} | plain


def _converted(name: str, value: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(value.tolist() if hasattr(value, "tolist") else value, kind)
    except msgspec.ValidationError as error:
        raise OptionError(Option(name), f"={value!r:.80} is not valid: {error}.") from error
