"""Generation options under transformers' names: the checkpoint's own, overridden by a call's."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from seqdraft.bundle.graphs import TOP
from seqdraft.bundle.manifest import Manifest
from seqdraft.errors import Option, OptionError
from seqdraft.runtime.request.checks import Notice, check_combinations, check_lengths, check_tokens, ignored, unapplied
from seqdraft.runtime.request.unsupported import UNSUPPORTED, UNSUPPORTED_SAMPLING, check_names, check_supported

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Factor = Annotated[float, Meta(ge=1e-30, le=1e30)]  # so that scaled scores stay finite
Share = Annotated[float, Meta(ge=0, le=1)]
Tokens = int | tuple[int, ...]
Word = Annotated[tuple[int, ...], Meta(min_length=1)]
Stop = Annotated[str, Meta(min_length=1, max_length=1024, pattern="^[^\ud800-\udfff]*$")]


class Group(msgspec.Struct, frozen=True):
    """Options that belong together. Each default is the value that does nothing."""


class Lengths(Group, frozen=True):
    max_new_tokens: Positive | None = None
    max_length: Annotated[int, Meta(ge=2)] | None = None  # counts the start token, as min_length does
    min_new_tokens: Count | None = None
    min_length: Count = 0


class Constraints(Group, frozen=True):
    decoder_start_token_id: int | None = None
    eos_token_id: Tokens = ()
    forced_bos_token_id: int | None = None
    forced_eos_token_id: Tokens = ()
    forced_decoder_ids: tuple[tuple[Positive, int | None], ...] = ()  # places count the start token
    repetition_penalty: Factor = 1.0
    encoder_repetition_penalty: Factor = 1.0
    exponential_decay_length_penalty: tuple[int, Factor] | None = None
    no_repeat_ngram_size: Count = 0
    encoder_no_repeat_ngram_size: Count = 0
    bad_words_ids: tuple[Word, ...] = ()
    sequence_bias: tuple[tuple[Word, float], ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()


class Stopping(Group, frozen=True):
    stop_strings: Stop | tuple[Stop, ...] = ()
    max_time: Annotated[float, Meta(ge=0)] | None = None

    @property
    def strings(self) -> tuple[str, ...]:
        return (self.stop_strings,) if isinstance(self.stop_strings, str) else self.stop_strings


class Sampling(Group, frozen=True):
    do_sample: bool = False
    temperature: Factor = 1.0
    top_k: Count = 50
    top_p: Share = 1.0
    min_p: Share = 0.0
    typical_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    seed: int | None = None


class Beams(Group, frozen=True):
    num_beams: Positive = 1
    length_penalty: Annotated[float, Meta(ge=-50, le=50)] = 1.0
    early_stopping: bool | Literal["never"] = False
    renormalize_logits: bool = False


class Acceptance(Group, frozen=True):
    """Lossy rules that keep a drafted token although the verifier would have chosen another."""

    accept_top: Annotated[int, Meta(ge=1, le=TOP)] = 1
    accept_tolerance: Annotated[float, Meta(ge=0)] | None = None
    accept_distance: Count = 0
    accept_min_block: Positive = 1

    @property
    def lossy(self) -> bool:
        return self.accept_top > 1 or self.accept_distance > 0 or self.accept_min_block > 1


class Reporting(Group, frozen=True):
    num_return_sequences: Annotated[int, Meta(ge=1, le=1 << 16)] = 1
    logprobs: bool = False
    trace: bool = False


GROUPS = (Lengths, Constraints, Stopping, Sampling, Beams, Acceptance, Reporting)
FIELDS = {field.name: field for group in GROUPS for field in msgspec.structs.fields(group)}
# Options about the inputs, which `Request` reads.
READING = ("prefix", "truncate", "src_lang", "tgt_lang", "target_prefix", "guess")
CALLBACKS = ("logits_processor", "prefix_allowed_tokens_fn")
RUNNING = ("drafter", "block_size", "batch_size", "batch_tokens", "warn_unknown")
# For scoring and warming up, which decode nothing and so must not be stopped by the checkpoint's settings.
NO_DECODING: dict[str, Any] = {
    **dict.fromkeys((*UNSUPPORTED, *UNSUPPORTED_SAMPLING, *Stopping.__struct_fields__)),
    **dict.fromkeys(("exponential_decay_length_penalty", "forced_decoder_ids")),
    **{"do_sample": False, "num_beams": 1},
}


@dataclass(frozen=True)
class Settings:
    lengths: Lengths
    constraints: Constraints
    stopping: Stopping
    sampling: Sampling
    beams: Beams
    acceptance: Acceptance
    report: Reporting
    ignored: tuple[Notice, ...] = ()  # about the call's settings that have no effect
    unapplied: tuple[Notice, ...] = ()  # and about the checkpoint's


def resolve(manifest: Manifest, options: Mapping[str, Any]) -> Settings:
    """Merge a call's options over the checkpoint's. An option given as None turns that setting off.

    The checkpoint's beams give way to what beams cannot do: samples, a trace or relaxed acceptance.
    """
    check_names(options, (*FIELDS, *READING, *CALLBACKS, *RUNNING, "pad_token_id"))
    given = {name: _plain(value) for name, value in options.items()}
    if given.get("num_beams") == "checkpoint":
        given["num_beams"] = manifest.generation.get("num_beams")
    ours = {"num_return_sequences", "seed", "logprobs", "trace", "forced_decoder_ids"}
    ours.update(Acceptance.__struct_fields__)
    for bound in ("max", "min"):
        if given.get(f"{bound}_length") is not None:
            ours.add(f"{bound}_new_tokens")
    inherited = {name: value for name, value in manifest.generation.items() if name not in ours}
    if not given.get("do_sample", inherited.get("do_sample")):
        inherited = {name: value for name, value in inherited.items() if name not in Sampling.__struct_fields__}
        if given.get("temperature") == 0:  # a common way of asking for greedy decoding, which this is
            del given["temperature"]
    elif given.get("temperature") == 0:
        raise OptionError(
            Option("temperature", 0),
            " cannot be combined with ",
            Option("do_sample"),
            ". For greedy decoding, use ",
            Option("do_sample", False),
            ".",
        )
    merged = {name: value for name, value in (inherited | given).items() if value is not None}
    if given.get("top_k", 0) is None:
        merged["top_k"] = 0

    def group(kind: Any) -> Any:
        names = [name for name in kind.__struct_fields__ if name in merged]
        return kind(**{name: _convert(name, merged[name], name in given) for name in names})

    settings = Settings(*map(group, GROUPS))
    if "num_beams" not in given and (settings.sampling.do_sample or settings.report.trace or settings.acceptance.lossy):
        settings = replace(settings, beams=msgspec.structs.replace(settings.beams, num_beams=1))
    changed = {name for name, value in given.items() if _changes(name, value)}
    check_supported(merged, given, settings.sampling.do_sample)
    check_tokens(settings, manifest.architecture.decoder.vocab_size)
    check_combinations(settings, given, changed)
    check_lengths(settings, given, manifest.capacity.output)
    return replace(
        settings,
        ignored=tuple(ignored(settings, given, changed)),
        unapplied=tuple(unapplied(settings, manifest.generation, given)),
    )


def for_stream(options: Mapping[str, Any]) -> dict[str, Any]:
    """Beams rank whole outputs, so a stream uses one unless the call itself names more."""
    return {"num_beams": 1, **options}


def as_tuple(tokens: Tokens | None) -> tuple[int, ...]:
    return () if tokens is None else (tokens,) if isinstance(tokens, int) else tokens


def whole_number(name: str, value: Any, lowest: int = 1) -> int | None:
    """Check an optional count that is an argument and not a generation setting."""
    if value is not None and (isinstance(value, bool) or not hasattr(value, "__index__") or value < lowest):
        raise OptionError(Option(name), f" must be a whole number of at least {lowest}, not {value!r}.")
    return None if value is None else int(value)


def _plain(value: Any) -> Any:
    """Arrays, tensors and their scalars as Python's own values, at any depth, and a mapping as its pairs."""
    if hasattr(value, "tolist"):
        return value.tolist()
    value = list(value.items()) if isinstance(value, dict) else value
    return [_plain(entry) for entry in value] if isinstance(value, list | tuple | set | range) else value


def _convert(name: str, value: object, given: bool) -> Any:
    try:
        return msgspec.convert(value, FIELDS[name].type)
    except (msgspec.ValidationError, UnicodeError) as error:
        whose, fix = ("", ()) if given else ("The checkpoint's ", (" Pass ", Option(name), " to override it."))
        raise OptionError(whose, Option(name), f"={value!r:.80} is not valid: {error}.", *fix) from error


def _changes(name: str, value: object) -> bool:
    return value is not None and name in FIELDS and value != FIELDS[name].default
