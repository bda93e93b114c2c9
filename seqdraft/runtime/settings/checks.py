"""Validating a call's settings against each other, and finding the settings that have no effect."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import msgspec

from seqdraft.bundle.graphs import TOP
from seqdraft.errors import Option, OptionError
from seqdraft.runtime.settings.groups import Notice, Settings
from seqdraft.runtime.settings.unsupported import UNSUPPORTED_SAMPLING


def check_tokens(settings: Settings, vocabulary: int) -> None:
    constraints = settings.constraints
    if constraints.decoder_start_token_id is None:
        raise OptionError(Option("decoder_start_token_id"), " cannot be None: the output has to start with some token.")
    fields = msgspec.structs.asdict(constraints)
    tokens = {name: value for name, value in fields.items() if name.endswith(("_id", "_ids", "_tokens"))}
    tokens["sequence_bias"] = tuple(word for word, _ in constraints.sequence_bias)
    tokens["forced_decoder_ids"] = tuple(token for _, token in constraints.forced_decoder_ids)
    for name, value in tokens.items():
        for token in _flat(value):
            if not 0 <= token < vocabulary:
                raise OptionError(Option(name), f" has the token {token}. Use ids from 0 to {vocabulary - 1}.")
    if any(math.isnan(bias) for _, bias in constraints.sequence_bias):
        raise OptionError(Option("sequence_bias"), " has a bias that is not a number. Remove it.")
    if len(set(constraints.suppress_tokens)) == vocabulary:
        raise OptionError(Option("suppress_tokens"), " has every token, so nothing could be written. Leave some out.")


def check_combinations(settings: Settings, given: Mapping[str, Any], changed: Collection[str]) -> None:
    """`changed` names the options that the call gave a value other than their default."""
    beams, sampling, count = settings.beams.num_beams, settings.sampling.do_sample, settings.report.num_return_sequences
    fix = ". Add that, or leave it out."
    if count > beams and not sampling:
        ways = (Option("do_sample", True), " or ", Option("num_beams"), f" of at least {count}")
        raise OptionError(Option("num_return_sequences"), " needs ", *ways, fix)
    if "accept_tolerance" in changed and given.get("accept_top") is None:
        raise OptionError(Option("accept_tolerance"), " needs ", Option("accept_top"), fix)
    acceptance = settings.acceptance
    relaxed = sorted(name for name in acceptance.__struct_fields__ if name in changed)[:1] if acceptance.lossy else []
    exclusive = ["num_beams"] * (beams > 1) + ["do_sample"] * sampling + relaxed
    if len(exclusive) > 1:
        way: Notice = (". Turn one of them off.",)
        if sampling and "do_sample" not in given:
            way = (". The checkpoint turns sampling on: pass ", Option("do_sample", False), ".")
        raise OptionError(Option(exclusive[0]), " cannot be combined with ", Option(exclusive[1]), *way)
    if beams > 1 and settings.report.trace:
        raise OptionError(Option("trace"), " cannot be combined with ", Option("num_beams"), ": it follows one output.")
    most = TOP // max(2, 1 + len(list(_flat(settings.constraints.eos_token_id))))
    if beams > max(1, most):
        problem = f" is {beams}, but at most {most} beams are supported. Ask for fewer."
        raise OptionError("" if "num_beams" in given else "The checkpoint's ", Option("num_beams"), problem, limit=most)


def check_lengths(settings: Settings, given: Mapping[str, Any], capacity: int) -> None:
    for name, room in (("max_new_tokens", 0), ("max_length", 1)):
        if name in given and (size := getattr(settings.lengths, name)) and size > capacity + room:
            raise OptionError(
                Option(name),
                f" is {size}, but this bundle holds outputs of at most {capacity} tokens. "
                "Ask for fewer, or export with a larger --max-output.",
                limit=capacity + room,
            )


def ignored(settings: Settings, given: Mapping[str, Any], changed: Collection[str]) -> Iterator[Notice]:
    """The call's settings that transformers would ignore too."""
    if not settings.sampling.do_sample:
        idle = [name for name in ("temperature", "top_k", "top_p", "min_p", "typical_p") if name in changed]
        idle += [name for name, harmless in UNSUPPORTED_SAMPLING.items() if given.get(name) not in (None, harmless)]
        for name in idle:
            if name != "top_k" or settings.sampling.top_k:
                yield Option(name), " is ignored without ", Option("do_sample", True), "."
    if settings.beams.num_beams == 1:
        for name in ("length_penalty", "early_stopping"):
            if name in changed:
                yield Option(name), " is ignored without ", Option("num_beams"), " above 1."


def unapplied(settings: Settings, checkpoint: Mapping[str, Any], given: Mapping[str, Any]) -> Iterator[Notice]:
    """The checkpoint's settings that this call does not apply."""
    beams = checkpoint.get("num_beams") or 1
    if beams != 1 and settings.sampling.do_sample and given.keys().isdisjoint(("num_beams", "do_sample")):
        asks = f"The checkpoint asks to sample with {beams} beams, but seqdraft samples with one. For its beams, pass "
        yield asks, Option("do_sample", False), "."
    if "forced_decoder_ids" not in given and checkpoint.get("forced_decoder_ids"):
        name = "forced_decoder_ids"
        yield "The checkpoint's ", Option(name), " is ignored, as it is by transformers. To apply it, pass it yourself."


def _flat(value: Any) -> Iterator[int]:
    for entry in value if isinstance(value, tuple) else (value,):
        if entry is not None:
            yield from entry if isinstance(entry, tuple) else (entry,)
