"""Generation options under transformers' names: the checkpoint's own, overridden by a call's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from seqdraft.bundle.graphs import TOP
from seqdraft.bundle.manifest import Manifest
from seqdraft.errors import OptionError
from seqdraft.runtime.request.unsupported import UNSUPPORTED, UNSUPPORTED_SAMPLING, check_names, check_supported

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Factor = Annotated[float, Meta(ge=1e-30, le=1e30)]  # so that scaled scores stay finite
Tokens = int | tuple[int, ...]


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
    repetition_penalty: Factor = 1.0
    no_repeat_ngram_size: Count = 0
    encoder_no_repeat_ngram_size: Count = 0
    bad_words_ids: tuple[Annotated[tuple[int, ...], Meta(min_length=1)], ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()


class Sampling(Group, frozen=True):
    do_sample: bool = False
    temperature: Factor = 1.0
    top_k: Count = 50
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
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


class Report(Group, frozen=True):
    num_return_sequences: Annotated[int, Meta(ge=1, le=1 << 16)] = 1
    logprobs: bool = False
    trace: bool = False


GROUPS = (Lengths, Constraints, Sampling, Beams, Acceptance, Report)
FIELDS = {field.name: field for group in GROUPS for field in msgspec.structs.fields(group)}
# Options about the inputs, which `Call` reads. All others are generation settings.
READING = ("prefix", "truncate", "src_lang", "tgt_lang", "target_prefix", "guess")
# For scoring and warming up, which decode nothing and so must not be stopped by the checkpoint's settings.
NO_DECODING: dict[str, Any] = dict.fromkeys(UNSUPPORTED | UNSUPPORTED_SAMPLING) | {"do_sample": False, "num_beams": 1}
GroupType = TypeVar("GroupType", bound=Group)


@dataclass(frozen=True)
class Settings:
    lengths: Lengths
    constraints: Constraints
    sampling: Sampling
    beams: Beams
    acceptance: Acceptance
    report: Report


def resolve(manifest: Manifest, options: Mapping[str, Any]) -> Settings:
    """Merge a call's options over the checkpoint's. An option given as None turns that setting off."""
    given = {name: _plain(value) for name, value in options.items()}
    check_names(given, (*FIELDS, *READING, "pad_token_id", "drafter", "block_size", "batch_size", "batch_tokens"))
    ours = {"num_beams", "num_return_sequences", "seed", "logprobs", "trace", *Acceptance.__struct_fields__}
    for bound in ("max", "min"):
        if given.get(f"{bound}_length") is not None:
            ours.add(f"{bound}_new_tokens")
    inherited = {name: value for name, value in manifest.generation.items() if name not in ours}
    if not given.get("do_sample", inherited.get("do_sample")):
        inherited = {name: value for name, value in inherited.items() if name not in Sampling.__struct_fields__}
        if given.get("temperature") == 0:  # a common way of asking for greedy decoding, which this is
            del given["temperature"]
    elif given.get("temperature") == 0:
        raise OptionError("temperature=0 cannot be combined with do_sample. For greedy decoding, use do_sample=False.")
    merged = {name: value for name, value in (inherited | given).items() if value is not None}
    if given.get("top_k", 0) is None:
        merged["top_k"] = 0

    def group(kind: type[GroupType]) -> GroupType:
        names = [name for name in kind.__struct_fields__ if name in merged]
        return kind(**{name: _convert(name, merged[name], name in given) for name in names})

    settings = Settings(
        group(Lengths), group(Constraints), group(Sampling), group(Beams), group(Acceptance), group(Report)
    )
    check_supported(merged, given, settings.sampling.do_sample)
    _check_tokens(settings.constraints, manifest.architecture.decoder.vocab_size)
    _check_combinations(settings, given)
    for name, size, room in (
        ("max_new_tokens", settings.lengths.max_new_tokens, 0),
        ("max_length", settings.lengths.max_length, 1),
    ):
        if name in given and size and size > manifest.capacity.output + room:
            raise OptionError(
                f"{name} is {size}, but this bundle holds outputs of at most {manifest.capacity.output} tokens. "
                "Ask for fewer, or export with a larger --max-output."
            )
    return settings


def as_tuple(tokens: Tokens | None) -> tuple[int, ...]:
    return () if tokens is None else (tokens,) if isinstance(tokens, int) else tokens


def whole_number(name: str, value: Any, lowest: int = 1) -> int | None:
    """Check an optional count that is an argument and not a generation setting."""
    if value is not None and (isinstance(value, bool) or not hasattr(value, "__index__") or value < lowest):
        raise OptionError(f"{name} must be a whole number of at least {lowest}, not {value!r}.")
    return None if value is None else int(value)


def _plain(value: Any) -> Any:
    """Arrays, tensors and their scalars as Python's own values, at any depth."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return [_plain(entry) for entry in value] if isinstance(value, list | tuple | set | range) else value


def _convert(name: str, value: object, given: bool) -> Any:
    try:
        return msgspec.convert(value, FIELDS[name].type)
    except msgspec.ValidationError as error:
        whose, fix = ("", "") if given else ("The checkpoint's ", f" Pass {name} to override it.")
        raise OptionError(f"{whose}{name}={value!r} is not valid: {error}.{fix}") from error


def _changes(name: str, value: object) -> bool:
    return value is not None and name in FIELDS and value != FIELDS[name].default


def _check_tokens(constraints: Constraints, vocabulary: int) -> None:
    if constraints.decoder_start_token_id is None:
        raise OptionError("decoder_start_token_id cannot be None: the output has to start with some token.")
    for name, value in msgspec.structs.asdict(constraints).items():
        if name.endswith(("_id", "_ids", "_tokens")):
            for token in (token for entry in as_tuple(value) for token in as_tuple(entry)):
                if not 0 <= token < vocabulary:
                    raise OptionError(f"{name} has the token {token}. Use ids from 0 to {vocabulary - 1}.")
    if len(set(constraints.suppress_tokens)) == vocabulary:
        raise OptionError("suppress_tokens has every token, so nothing could be written. Leave some out.")


def _check_combinations(settings: Settings, given: Mapping[str, Any]) -> None:
    changed = {name for name, value in given.items() if _changes(name, value)}
    beams, sampling, count = (
        settings.beams.num_beams,
        settings.sampling.do_sample,
        settings.report.num_return_sequences,
    )
    needs = (
        (
            {"temperature", "top_p"} | ({"top_k"} if settings.sampling.top_k else set()),
            sampling,
            "do_sample=True",
        ),
        ({"length_penalty", "early_stopping"}, beams > 1, "num_beams above 1"),
        (
            {"num_return_sequences"},
            sampling or beams >= count,
            f"do_sample=True or num_beams of at least {count}",
        ),
        ({"accept_tolerance"}, given.get("accept_top") is not None, "accept_top"),
    )
    for names, met, requirement in needs:
        if not met and (unusable := sorted(names & changed)):
            raise OptionError(f"{unusable[0]} needs {requirement}. Add that, or leave it out.")
    relaxed = sorted(changed & set(Acceptance.__struct_fields__))[:1] if settings.acceptance.lossy else []
    exclusive = ["num_beams"] * (beams > 1) + ["do_sample"] * sampling + relaxed
    if len(exclusive) > 1:
        inherited = sampling and "do_sample" not in given
        fix = "The checkpoint turns sampling on: pass do_sample=False." if inherited else "Turn one of them off."
        raise OptionError(f"{exclusive[0]} cannot be combined with {exclusive[1]}. {fix}")
    if beams > 1 and settings.report.trace:
        raise OptionError("trace cannot be combined with num_beams: beam search does not draft.")
    most = TOP // max(2, 1 + len(as_tuple(settings.constraints.eos_token_id)))
    if beams > max(1, most):
        raise OptionError(f"num_beams is {beams}, but at most {most} beams are supported. Ask for fewer.")
