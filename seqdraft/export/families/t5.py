"""T5, T5 v1.1, Flan-T5, mT5, UMT5 and ByT5."""

import math
from typing import Annotated

import msgspec
import numpy as np

from seqdraft.bundle.manifest import Architecture, Size, Stack
from seqdraft.export.families.description import ACTIVATIONS, ModelDescription, describe_model, read_config, unsupported
from seqdraft.export.families.renamer import Renamer
from seqdraft.export.readers.folder import Checkpoint, Loader


class T5Config(msgspec.Struct):
    vocab_size: Size
    d_model: Size
    d_kv: Size
    d_ff: Size
    num_layers: Size
    num_decoder_layers: Size
    num_heads: Size
    relative_attention_num_buckets: Annotated[int, msgspec.Meta(ge=4, le=1 << 16)]
    relative_attention_max_distance: Size
    layer_norm_epsilon: float
    feed_forward_proj: str
    dense_act_fn: str
    is_gated_act: bool
    tie_word_embeddings: bool | None
    scale_decoder_outputs: bool | None = None


def read(checkpoint: Checkpoint) -> ModelDescription:
    family, config = checkpoint.config["model_type"], read_config(checkpoint, T5Config)
    if config.feed_forward_proj.removeprefix("gated-") not in ACTIVATIONS:
        raise unsupported(checkpoint, "feed_forward_proj")
    if config.dense_act_fn not in ACTIVATIONS:
        raise unsupported(checkpoint, "dense_act_fn")
    if config.relative_attention_max_distance <= config.relative_attention_num_buckets // 2:
        raise unsupported(checkpoint, "relative_attention_max_distance")
    architecture = Architecture(
        family=family,
        width=config.d_model,
        encoder=Stack(config.num_layers, config.num_heads, config.d_kv, config.vocab_size),
        decoder=Stack(config.num_decoder_layers, config.num_heads, config.d_kv, config.vocab_size),
        norm="rms",
        norm_first=True,
        epsilon=config.layer_norm_epsilon,
        activation=ACTIVATIONS[config.dense_act_fn],
        gated=config.is_gated_act,
        max_positions=None,
        scale_attention=False,
        output_scale=config.d_model**-0.5 if config.scale_decoder_outputs and family != "mt5" else 1.0,
        wide_activations=True,
    )
    return describe_model(checkpoint, architecture, _weights(checkpoint, config, architecture))


def _weights(checkpoint: Checkpoint, config: T5Config, architecture: Architecture) -> dict[str, Loader]:
    names = Renamer(checkpoint)
    width, inner = config.d_model, config.num_heads * config.d_kv
    names.embeddings(architecture, shared=True, tied=config.tie_word_embeddings is not False)
    for side, stack in (("encoder", architecture.encoder), ("decoder", architecture.decoder)):
        # UMT5 has a bias in each layer. The others use their first layer's in all.
        biased = [f"{side}.{layer}" for layer in range(stack.layers)] if architecture.family == "umt5" else [side]
        for layer, owner in enumerate(biased):
            buckets = names.loader(
                (config.relative_attention_num_buckets, config.num_heads),
                f"{side}.block.{layer}.layer.0.SelfAttention.relative_attention_bias.weight",
            )
            names.weights[f"{owner}.position_bias"] = _by_distance(buckets, config, bidirectional=side == "encoder")
        names.module(f"{side}.final_norm", (width,), f"{side}.final_layer_norm")
        for layer in range(stack.layers):
            ours, theirs = f"{side}.{layer}", f"{side}.block.{layer}.layer"
            own = f"{theirs}.0.SelfAttention"
            names.module(f"{ours}.self.norm", (width,), f"{theirs}.0.layer_norm")
            names.module(f"{ours}.self.qkv", (inner, width), f"{own}.q", f"{own}.k", f"{own}.v")
            names.module(f"{ours}.self.out", (width, inner), f"{own}.o")
            if side == "decoder":
                cross = f"{theirs}.1.EncDecAttention"
                names.module(f"{ours}.cross.norm", (width,), f"{theirs}.1.layer_norm")
                names.module(f"{ours}.cross.q", (inner, width), f"{cross}.q")
                names.module(f"{ours}.cross.kv", (inner, width), f"{cross}.k", f"{cross}.v")
                names.module(f"{ours}.cross.out", (width, inner), f"{cross}.o")
            last = f"{theirs}.{2 if side == 'decoder' else 1}"
            inputs = [f"{last}.DenseReluDense.{name}" for name in (("wi_0", "wi_1") if architecture.gated else ("wi",))]
            names.module(f"{ours}.ffn.norm", (width,), f"{last}.layer_norm")
            names.module(f"{ours}.ffn.in", (config.d_ff, width), *inputs)
            names.module(f"{ours}.ffn.out", (width, config.d_ff), f"{last}.DenseReluDense.wo")
    names.find("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight")  # saved, never used
    return names.finish()


def _by_distance(buckets: Loader, config: T5Config, *, bidirectional: bool) -> Loader:
    """Spread the bias from buckets to [heads, 2 * reach + 1] by key position minus query position.

    The graph then needs no logarithm, whose rounding at a bucket's edge differs between devices.
    """
    reach = config.relative_attention_max_distance
    offset = np.arange(-reach, reach + 1)
    count = config.relative_attention_num_buckets // (2 if bidirectional else 1)
    distance = np.abs(offset) if bidirectional else np.maximum(-offset, 0)
    exact = count // 2
    # Each operation rounds to float32, as torch's does, so that the edges fall in the same place.
    ratio = np.maximum(distance, 1).astype(np.float32) / np.float32(exact)
    logarithm = np.log(ratio.astype(np.float64)).astype(np.float32)
    far = exact + (logarithm / np.float32(math.log(reach / exact)) * np.float32(count - exact)).astype(int)
    index = np.where(distance < exact, distance, np.minimum(far, count - 1))
    if bidirectional:
        index += (offset > 0) * count
    return lambda: buckets()[index].T
