"""One call's options for speech, beside the generation settings that `generate` also takes."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from seqdraft.errors import Option, OptionError
from seqdraft.speech.audio import RATES
from seqdraft.speech.recording import RATE

FALLBACK = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
RECORDINGS = 4  # the default number of recordings at a time. Each needs far more cache than a text.
WINDOWS = 8  # the default number of windows at a time, with `batched`
# These options take one value, or a list with one for each recording.
FOR_EACH = ("language", "prompt", "target_prefix", "guess")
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
# The options of faster-whisper and of transformers' pipeline that take more than a new name to port.
OTHER_LIBRARIES = (
    *("chunk_length", "chunk_length_s", "stride_length_s", "generate_kwargs", "return_language", "multilingual"),
    *("vad_parameters", "patience", "log_progress", "max_initial_timestamp", "hallucination_silence_threshold"),
    *("prompt_reset_on_temperature", "prepend_punctuations", "append_punctuations"),
    *("language_detection_threshold", "language_detection_segments"),
)

Temperature = Annotated[float, Meta(ge=0, le=100)]


class SpeechOptions(msgspec.Struct, frozen=True):
    task: str | None = None
    timestamps: bool = True
    word_timestamps: bool = False
    vad_filter: bool = False
    batched: bool = False
    clip_timestamps: Any = None  # see `clips_of`
    sampling_rate: Annotated[int, Meta(ge=RATES[0], le=RATES[1])] = RATE
    hotwords: str | tuple[str, ...] = ""
    condition_on_prev_tokens: bool = False
    temperature: Temperature | Annotated[tuple[Temperature, ...], Meta(min_length=1)] = FALLBACK
    best_of: Annotated[int, Meta(ge=1, le=64)] = 1
    compression_ratio_threshold: Annotated[float, Meta(gt=0)] | None = 2.4
    logprob_threshold: Annotated[float, Meta(le=1e30)] | None = -1.0
    no_speech_threshold: Annotated[float, Meta(ge=0, le=1)] | None = 0.6


def speech_options(options: Mapping[str, Any], checkpoint: Mapping[str, Any]) -> SpeechOptions:
    for name, other in INSTEAD.items():
        if (value := options.get(name)) is not None and not (name == "num_return_sequences" and value == 1):
            fix = ("Use ", Option(other), ".") if other else ("Leave it out.",)
            raise OptionError(Option(name), " does not apply to speech. ", *fix)
    for name in (name for name in OTHER_LIBRARIES if name in options):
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
        field.name: converted(field.name, given[field.name], field.type)
        for field in msgspec.structs.fields(SpeechOptions)
        if field.name in given and (given[field.name] is not None or field.name.endswith("threshold"))
    }
    return SpeechOptions(**fields)


def clips_of(given: Any) -> list[tuple[float, float]]:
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


def converted(name: str, value: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(value.tolist() if hasattr(value, "tolist") else value, kind)
    except msgspec.ValidationError as error:
        raise OptionError(Option(name), f"={value!r:.80} is not valid: {error}.") from error
