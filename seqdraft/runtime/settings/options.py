"""A call's settings: the checkpoint's own, overridden by the call's options."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from seqdraft.bundle.manifest import Manifest
from seqdraft.errors import Option, OptionError
from seqdraft.runtime.settings.checks import check_combinations, check_lengths, check_tokens, ignored, unapplied
from seqdraft.runtime.settings.groups import GROUPS, Acceptance, Sampling, Settings, Stopping, Tokens
from seqdraft.runtime.settings.unsupported import UNSUPPORTED, UNSUPPORTED_SAMPLING, check_names, check_supported

FIELDS = {field.name: field for group in GROUPS for field in msgspec.structs.fields(group)}
# Options that are no generation settings. `Request` and its subclasses read them.
INPUT_OPTIONS = ("prefix", "truncate", "src_lang", "tgt_lang", "target_prefix", "guess")
CALLBACKS = ("logits_processor", "prefix_allowed_tokens_fn")
SCHEDULING_OPTIONS = ("drafter", "block_size", "batch_size", "batch_tokens", "warn_unknown")
# For scoring and warming up, which decode nothing and so must not be stopped by the checkpoint's settings.
NO_DECODING: dict[str, Any] = {
    **dict.fromkeys((*UNSUPPORTED, *UNSUPPORTED_SAMPLING, *Stopping.__struct_fields__)),
    **dict.fromkeys(("exponential_decay_length_penalty", "forced_decoder_ids")),
    **{"do_sample": False, "num_beams": 1},
}


def resolve(manifest: Manifest, options: Mapping[str, Any]) -> Settings:
    """Merge a call's options over the checkpoint's. An option given as None turns that setting off.

    The checkpoint's `num_beams` is dropped if the call asks for samples, a trace or relaxed acceptance.
    """
    check_names(options, (*FIELDS, *INPUT_OPTIONS, *CALLBACKS, *SCHEDULING_OPTIONS, "pad_token_id"))
    given = {name: _plain(value) for name, value in options.items()}
    if given.get("num_beams") == "checkpoint":
        given["num_beams"] = manifest.generation.get("num_beams")
    never_inherited = {"num_return_sequences", "seed", "logprobs", "trace", "forced_decoder_ids"}
    never_inherited.update(Acceptance.__struct_fields__)
    for bound in ("max", "min"):
        if given.get(f"{bound}_length") is not None:
            never_inherited.add(f"{bound}_new_tokens")
    inherited = {name: value for name, value in manifest.generation.items() if name not in never_inherited}
    if not given.get("do_sample", inherited.get("do_sample")):
        inherited = {name: value for name, value in inherited.items() if name not in Sampling.__struct_fields__}
        if given.get("temperature") == 0:  # a temperature of 0 is a common way to ask for greedy decoding
            del given["temperature"]
    elif given.get("temperature") == 0:
        fix = (". For greedy decoding, use ", Option("do_sample", False), ".")
        raise OptionError(Option("temperature", 0), " cannot be combined with ", Option("do_sample"), *fix)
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
    """Convert arrays, tensors and their scalars to Python values at any depth, and a mapping to its pairs."""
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
