"""Whisper, with its English-only, turbo and distilled forms."""

import hashlib
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from tokenizers import Tokenizer

from seqdraft.bundle.folder import TOKENIZER
from seqdraft.bundle.manifest import Architecture, Audio, Size, Stack
from seqdraft.bundle.through_transformers import quiet_transformers
from seqdraft.errors import SeqdraftError
from seqdraft.export.families import bart
from seqdraft.export.families.description import ACTIVATIONS, ModelDescription, describe_model, read_config, unsupported
from seqdraft.export.families.renamer import Renamer
from seqdraft.export.readers.folder import Checkpoint, Loader

FEATURES = {"sampling_rate": 16000, "n_fft": 400, "hop_length": 160, "dither": 0}  # all that the runtime computes
MULTILINGUAL = 51865  # the smallest vocabulary that has languages, for a checkpoint that does not say


class WhisperConfig(bart.Sizes, kw_only=True):
    num_mel_bins: Size
    max_source_positions: Size
    max_target_positions: Size


def read(checkpoint: Checkpoint) -> ModelDescription:
    config = read_config(checkpoint, WhisperConfig)
    if config.activation_function not in ACTIVATIONS:
        raise unsupported(checkpoint, "activation_function")
    for name, value in checkpoint.json("preprocessor_config.json").items():
        if value != FEATURES.get(name, value):
            raise SeqdraftError(
                f"{checkpoint.name} sets {name}={value!r} in its preprocessor_config.json. "
                f"seqdraft computes only Whisper's own features, with {FEATURES[name]}."
            )
    architecture = Architecture(
        family="whisper",
        width=config.d_model,
        encoder=bart.stack(checkpoint, config.d_model, config.encoder_layers, config.encoder_attention_heads, 1),
        decoder=bart.stack(
            checkpoint, config.d_model, config.decoder_layers, config.decoder_attention_heads, config.vocab_size
        ),
        norm="layer",
        norm_first=True,
        epsilon=1e-5,
        activation=ACTIVATIONS[config.activation_function],
        gated=False,
        max_positions=config.max_target_positions,
        scale_attention=True,
    )
    model = describe_model(checkpoint, architecture, weights := _weights(checkpoint, config))
    generation, languages = _special_tokens(checkpoint, model)
    heads = _alignment_heads(generation.pop("alignment_heads", None), architecture.decoder)
    encoder = hashlib.sha256(repr((architecture.encoder, architecture.activation)).encode())
    for name in sorted(name for name in weights if name.startswith("encoder.")):
        encoder.update(np.ascontiguousarray(weights[name]()).data)
    audio = Audio(config.num_mel_bins, config.max_source_positions, encoder.hexdigest(), heads)
    return replace(
        model,
        architecture=msgspec.structs.replace(architecture, audio=audio),
        text=msgspec.structs.replace(model.text, before=(), after=(), languages=languages),
        generation=generation,
    )


def _weights(checkpoint: Checkpoint, config: WhisperConfig) -> dict[str, Loader]:
    names, width = Renamer(checkpoint, root="model."), config.d_model
    table, head = "decoder.embed_tokens.weight", "proj_out.weight"
    tied = config.tie_word_embeddings is not False
    names.take("decoder.embedding", (config.vocab_size, width), table, *[head] * tied)
    names.take("head.weight", (config.vocab_size, width), head, *[table] * tied)
    for name, channels in (("encoder.conv1", config.num_mel_bins), ("encoder.conv2", width)):
        names.weights[f"{name}.weight"] = _by_frame(names.loader((width, channels, 3), f"{name}.weight"))
        names.take(f"{name}.bias", (width,), f"{name}.bias")
    for side, layers, ffn, positions in (
        ("encoder", config.encoder_layers, config.encoder_ffn_dim, config.max_source_positions),
        ("decoder", config.decoder_layers, config.decoder_ffn_dim, config.max_target_positions),
    ):
        names.take(f"{side}.positions", (positions, width), f"{side}.embed_positions.weight")
        names.module(f"{side}.final_norm", (width,), f"{side}.layer_norm", bias=True)
        bart.take_layers(names, side, layers, width, ffn, unbiased="k_proj")
    return names.finish()


def _by_frame(load: Loader) -> Loader:
    """A convolution [outputs, channels, 3] as a linear layer over three frames side by side (im2col)."""
    return lambda: np.hstack(list(np.moveaxis(load(), 2, 0)))


def _special_tokens(checkpoint: Checkpoint, model: ModelDescription) -> tuple[dict[str, Any], dict[str, int]]:
    """The generation settings, and each language's token by its code and its names.

    Many fine-tuned checkpoints are older than these settings, and then the tokenizer has the ids.
    """
    settings = dict(model.generation)
    if prompt := _forced_prompt(checkpoint, settings.pop("forced_decoder_ids", None)):
        settings["forced_prompt"] = prompt
    saved = model.tokenizers[TOKENIZER]
    find = Tokenizer.from_str(saved if isinstance(saved, str) else saved.decode()).token_to_id
    with quiet_transformers() as transformers:
        codes: dict[str, str] = transformers.models.whisper.tokenization_whisper.TO_LANGUAGE_CODE
    named = {"no_timestamps_token_id": "notimestamps", "prev_sot_token_id": "startofprev", "eos_token_id": "endoftext"}
    for setting, token in named.items():
        if settings.setdefault(setting, find(f"<|{token}|>")) is None:
            raise SeqdraftError(f"{checkpoint.name} has no <|{token}|>. Set {setting} in its generation_config.json.")
    tokens = settings.pop("lang_to_id", None)
    if not settings.get("is_multilingual", bool(tokens) or model.architecture.decoder.vocab_size >= MULTILINGUAL):
        return settings, {}
    settings.setdefault("task_to_id", {task: find(f"<|{task}|>") for task in ("transcribe", "translate")})
    tokens = tokens or {f"<|{code}|>": find(f"<|{code}|>") for code in codes.values()}
    languages = {name.strip("<|>"): token for name, token in tokens.items() if token is not None}
    return settings, languages | {name: languages[code] for name, code in codes.items() if code in languages}


def _forced_prompt(checkpoint: Checkpoint, forced: Any) -> list[int]:
    """The tokens of `forced_decoder_ids`, in which older checkpoints name a language and a task.

    For Whisper alone transformers still reads them, and looks in config.json too.
    """
    forced = checkpoint.config.get("forced_decoder_ids") if forced is None else forced
    try:
        pairs = msgspec.convert(forced or [], list[tuple[int, int | None]])
    except msgspec.ValidationError as error:
        raise SeqdraftError(f"The forced_decoder_ids of {checkpoint.name} are not valid: {error}.") from error
    return [token for _, token in pairs if token is not None] if pairs and pairs[0][0] == 1 else []


def _alignment_heads(listed: Any, decoder: Stack) -> tuple[tuple[int, int], ...]:
    """The alignment heads. A distilled checkpoint may still list its teacher's, which then mean nothing."""
    every = [[layer, head] for layer in range(decoder.layers) for head in range(decoder.heads)]
    valid = isinstance(listed, list) and all(pair in every for pair in listed)
    return tuple((layer, head) for layer, head in every if valid and [layer, head] in listed)
