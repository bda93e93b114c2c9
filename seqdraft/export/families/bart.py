"""BART, and the reader for every family that names its weights as BART does."""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import numpy as np

from seqdraft.bundle.manifest import Architecture, Size, Stack
from seqdraft.errors import SeqdraftError
from seqdraft.export.families.description import ACTIVATIONS, ModelDescription, describe_model, read_config, unsupported
from seqdraft.export.families.renamer import Renamer
from seqdraft.export.readers.folder import Checkpoint, Loader

POSITION_OFFSET = 2  # a learned table's first two rows are never used


class Sizes(msgspec.Struct, kw_only=True):
    """The fields that Whisper has too."""

    vocab_size: Size
    d_model: Size
    encoder_layers: Size
    encoder_ffn_dim: Size
    encoder_attention_heads: Size
    decoder_layers: Size
    decoder_ffn_dim: Size
    decoder_attention_heads: Size
    activation_function: str
    tie_word_embeddings: bool | None = None


class BartConfig(Sizes, kw_only=True):
    max_position_embeddings: Size
    scale_embedding: bool

    @property
    def target_vocabulary(self) -> int | None:
        """The decoder's size, where it does not share the encoder's embedding."""
        return None


Positions = Callable[[Renamer, str, BartConfig], Loader]  # for the module of that name -> [positions, width]


@dataclass(frozen=True)
class BartVariant:
    """The ways in which one of the BART-like families differs from the others."""

    positions: Positions
    norm_first: bool  # pre-norm, in which case each stack also ends with a norm
    embedding_norm: bool


def learned(names: Renamer, module: str, config: BartConfig) -> Loader:
    table = names.loader((config.max_position_embeddings + POSITION_OFFSET, config.d_model), f"{module}.weight")
    return lambda: table()[POSITION_OFFSET:]


def sinusoidal(names: Renamer, module: str, config: BartConfig) -> Loader:
    """All the sines and then all the cosines. Where a checkpoint stores the table, transformers uses that."""
    rows, width = config.max_position_embeddings, config.d_model
    if names.find(f"{module}.weight"):
        return names.loader((rows, width), f"{module}.weight")

    def table() -> np.ndarray:
        angles = np.arange(rows)[:, None] / 10000 ** (np.arange(0, width, 2) / width)
        return np.hstack([np.sin(angles), np.cos(angles[:, : width // 2])]).astype(np.float32)

    return table


def read(checkpoint: Checkpoint) -> ModelDescription:
    # Old configurations used these fields to turn BART into the other families.
    config = read_config(
        checkpoint, BartConfig, normalize_before=False, add_final_layer_norm=False, static_position_embeddings=False
    )
    return describe(checkpoint, config, BartVariant(learned, norm_first=False, embedding_norm=True))


def describe(checkpoint: Checkpoint, config: BartConfig, variant: BartVariant) -> ModelDescription:
    if config.activation_function not in ACTIVATIONS:
        raise unsupported(checkpoint, "activation_function")

    width, target = config.d_model, config.target_vocabulary or config.vocab_size
    architecture = Architecture(
        family=checkpoint.config["model_type"],
        width=config.d_model,
        encoder=stack(checkpoint, width, config.encoder_layers, config.encoder_attention_heads, config.vocab_size),
        decoder=stack(checkpoint, width, config.decoder_layers, config.decoder_attention_heads, target),
        norm="layer",
        norm_first=variant.norm_first,
        epsilon=1e-5,
        activation=ACTIVATIONS[config.activation_function],
        gated=False,
        max_positions=config.max_position_embeddings,
        scale_attention=True,
        embedding_scale=config.d_model**0.5 if config.scale_embedding else 1.0,
    )
    return describe_model(checkpoint, architecture, _weights(checkpoint, config, variant, architecture))


def _weights(
    checkpoint: Checkpoint, config: BartConfig, variant: BartVariant, architecture: Architecture
) -> dict[str, Loader]:
    names, width = Renamer(checkpoint, root="model."), config.d_model
    names.embeddings(
        architecture, shared=config.target_vocabulary is None, tied=config.tie_word_embeddings is not False
    )
    if names.find("final_logits_bias"):
        bias = names.loader((1, architecture.decoder.vocab_size), "final_logits_bias")
        names.weights["head.bias"] = lambda: bias()[0]
    for side, layers, ffn in (
        ("encoder", config.encoder_layers, config.encoder_ffn_dim),
        ("decoder", config.decoder_layers, config.decoder_ffn_dim),
    ):
        names.weights[f"{side}.positions"] = variant.positions(names, f"{side}.embed_positions", config)
        if variant.embedding_norm:
            names.module(f"{side}.embedding_norm", (width,), f"{side}.layernorm_embedding", bias=True)
        if variant.norm_first:
            names.module(f"{side}.final_norm", (width,), f"{side}.layer_norm", bias=True)
        names.find(f"{side}.version", f"{side}.embed_positions._float_tensor")  # left by fairseq
        take_layers(names, side, layers, width, ffn)
    return names.finish()


def take_layers(names: Renamer, side: str, layers: int, width: int, ffn: int, unbiased: str | None = None) -> None:
    for layer in range(layers):
        modules = {
            "self.norm": ((width,), "self_attn_layer_norm"),
            "self.qkv": ((width, width), "self_attn.q_proj self_attn.k_proj self_attn.v_proj"),
            "self.out": ((width, width), "self_attn.out_proj"),
            "cross.norm": ((width,), "encoder_attn_layer_norm"),
            "cross.q": ((width, width), "encoder_attn.q_proj"),
            "cross.kv": ((width, width), "encoder_attn.k_proj encoder_attn.v_proj"),
            "cross.out": ((width, width), "encoder_attn.out_proj"),
            "ffn.norm": ((width,), "final_layer_norm"),
            "ffn.in": ((ffn, width), "fc1"),
            "ffn.out": ((width, ffn), "fc2"),
        }
        for ours, (shape, theirs) in modules.items():
            if side == "decoder" or not ours.startswith("cross"):
                parts = [f"{side}.layers.{layer}.{part}" for part in theirs.split()]
                names.module(f"{side}.{layer}.{ours}", shape, *parts, bias=True, unbiased=unbiased)


def stack(checkpoint: Checkpoint, width: int, layers: int, heads: int, vocabulary: int) -> Stack:
    if width % heads:
        raise SeqdraftError(f"The config.json of {checkpoint.name} is not valid: {heads} heads do not divide d_model.")
    return Stack(layers, heads, width // heads, vocabulary)
