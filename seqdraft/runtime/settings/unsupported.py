"""The arguments of transformers' `generate` that ours lacks. Each is refused by name, with what to do instead."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from seqdraft.errors import Option, OptionError

# Settings that change transformers' output and that we do not implement, each with its harmless value.
UNSUPPORTED: dict[str, object] = {
    **dict.fromkeys(("force_words_ids", "constraints", "watermarking_config")),
    **{"guidance_scale": 1, "num_beam_groups": 1, "penalty_alpha": 0},
    **{"diversity_penalty": 0, "dola_layers": None, "token_healing": False},
}
UNSUPPORTED_SAMPLING = {"top_h": None, "epsilon_cutoff": 0, "eta_cutoff": 0}
# These cannot change an output. They are taken so that a call, or a saved generation config, carries over.
# transformers needs `tokenizer` for stop strings, and tokenizers give `token_type_ids`.
HARMLESS = {"use_cache", "cache_implementation", "bos_token_id", "transformers_version", "_from_model_config"}
HARMLESS |= {"tokenizer", "token_type_ids"}

# Arguments that are refused unless they are None or False.
ADVICE = {
    name: advice
    for names, advice in (
        ("decoder_input_ids", "Use target_prefix, without the start token."),
        ("generation_config", "Pass its settings instead: **generation_config.to_diff_dict()."),
        ("output_scores output_logits", "Use logprobs=True for the log-probabilities of the output's tokens."),
        ("return_dict_in_generate", "Leave it out: a result always has its fields."),
        ("output_attentions output_hidden_states", "Leave it out: the model's inner states are not returned."),
        ("streamer", "Use Generator.stream."),
        ("assistant_model", "Give the smaller model's folder or Hub id as drafter."),
        ("prompt_lookup_num_tokens", "Use drafter='input'."),
        ("num_assistant_tokens", "Use block_size."),
        ("remove_invalid_values", "Leave it out: scores that are not finite are always an error."),
        ("truncation", "Use truncate, with the source's length in tokens."),
        (
            "stopping_criteria",
            "Use stop_strings, max_time or eos_token_id, or read from Generator.stream and stop when you like.",
        ),
    )
    for name in names.split()
}


def check_names(given: Mapping[str, Any], known: Collection[str]) -> None:
    for name in sorted(given.keys() - {*known, *UNSUPPORTED, *UNSUPPORTED_SAMPLING, *HARMLESS}):
        if name in ADVICE and (given[name] is None or given[name] is False):
            continue
        close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
        hint = f"Did you mean {close[0]}?" if close else "docs/usage.md lists the options."
        raise OptionError(f"seqdraft has no option {name!r}. {ADVICE.get(name, hint)}")


def check_supported(merged: Mapping[str, Any], given: Mapping[str, Any], sampling: bool) -> None:
    for name, harmless in (UNSUPPORTED | UNSUPPORTED_SAMPLING).items():
        if (sampling or name in UNSUPPORTED) and merged.get(name) not in (None, harmless, [], {}):
            whose = "" if name in given else "The checkpoint's setting "
            fix = ("Leave it out.",) if name in given else ("To generate without it, pass ", Option(name, None), ".")
            problem = f"={merged[name]!r} would change the output, and seqdraft does not implement it. "
            raise OptionError(whose, Option(name), problem, *fix)
