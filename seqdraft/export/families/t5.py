"""T5, T5 v1.1, Flan-T5, mT5 and ByT5."""

import math
from typing import Annotated

import msgspec
import numpy as np

from seqdraft.bundle.manifest import Architecture, Size, Stack
from seqdraft.export.families.description import ACTIVATIONS, Model, Renamer, read_config, read_generation, unsupported
from seqdraft.export.readers.folder import Checkpoint, Loader
from seqdraft.export.tokenizers import read_text


class Config(msgspec.Struct):
    vocab_size: Size = 32128
    d_model: Size = 512
    d_kv: Size = 64
    d_ff: Size = 2048
    num_layers: Size = 6
    num_decoder_layers: Size | None = None
    num_heads: Size = 8
    relative_attention_num_buckets: Annotated[int, msgspec.Meta(ge=4, le=1 << 16)] = 32
    relative_attention_max_distance: Size = 128
    layer_norm_epsilon: float = 1e-6
    feed_forward_proj: str = "relu"
    dense_act_fn: str | None = None
    is_gated_act: bool | None = None
    tie_word_embeddings: bool | None = None
    scale_decoder_outputs: bool | None = None


class MultilingualConfig(Config):
    vocab_size: Size = 250112
    d_ff: Size = 1024
    num_layers: Size = 8
    num_heads: Size = 6
    feed_forward_proj: str = "gated-gelu"


def read(checkpoint: Checkpoint) -> Model:
    family = checkpoint.config["model_type"]
    config = read_config(checkpoint, MultilingualConfig if family == "mt5" else Config)
    projection = config.feed_forward_proj
    activation = config.dense_act_fn or (
        "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
    )
    if projection.removeprefix("gated-") not in ACTIVATIONS:
        raise unsupported(checkpoint, "feed_forward_proj")
    if activation not in ACTIVATIONS:
        raise unsupported(checkpoint, "dense_act_fn")
    if config.relative_attention_max_distance <= config.relative_attention_num_buckets // 2:
        raise unsupported(checkpoint, "relative_attention_max_distance")
    # transformers 5 saves every T5 as tied, and records the scaling that tying used to imply.
    scaled = config.scale_decoder_outputs
    if scaled is None:
        scaled = config.tie_word_embeddings is not False
    architecture = Architecture(
        family=family,
        width=config.d_model,
        encoder=Stack(config.num_layers, config.num_heads, config.d_kv, config.vocab_size),
        decoder=Stack(config.num_decoder_layers or config.num_layers, config.num_heads, config.d_kv, config.vocab_size),
        norm="rms",
        norm_first=True,
        epsilon=config.layer_norm_epsilon,
        activation=ACTIVATIONS[activation],
        gated=projection.startswith("gated-") if config.is_gated_act is None else config.is_gated_act,
        max_positions=None,
        scale_attention=False,
        output_scale=config.d_model**-0.5 if scaled and family != "mt5" else 1.0,
        wide_activations=True,
    )
    text, generation = read_text(checkpoint, "T5"), read_generation(checkpoint)
    return Model(checkpoint.origin, architecture, _weights(checkpoint, config, architecture), *text, generation)


def _weights(checkpoint: Checkpoint, config: Config, architecture: Architecture) -> dict[str, Loader]:
    names = Renamer(checkpoint)
    width, inner = config.d_model, config.num_heads * config.d_kv
    names.embeddings(architecture, shared=True, tied=config.tie_word_embeddings is not False)
    for side, stack in (("encoder", architecture.encoder), ("decoder", architecture.decoder)):
        buckets = names.loader(
            (config.relative_attention_num_buckets, config.num_heads),
            f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
        )
        names.weights[f"{side}.position_bias"] = _by_distance(buckets, config, bidirectional=side == "encoder")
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


def _by_distance(buckets: Loader, config: Config, *, bidirectional: bool) -> Loader:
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
