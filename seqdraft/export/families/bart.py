"""BART."""

import msgspec

from seqdraft.bundle import Architecture, Size, Stack
from seqdraft.export.checkpoint import Checkpoint, Loader
from seqdraft.export.model import ACTIVATIONS, Model, Renamer, read_config, read_generation, unsupported
from seqdraft.export.tokenizer import describe_text, read_tokenizer

POSITION_OFFSET = 2  # the table's first two rows are never used


class Config(msgspec.Struct):
    vocab_size: Size = 50265
    max_position_embeddings: Size = 1024
    d_model: Size = 1024
    encoder_layers: Size = 12
    encoder_ffn_dim: Size = 4096
    encoder_attention_heads: Size = 16
    decoder_layers: Size = 12
    decoder_ffn_dim: Size = 4096
    decoder_attention_heads: Size = 16
    activation_function: str = "gelu"
    scale_embedding: bool = False


def read(checkpoint: Checkpoint) -> Model:
    config = read_config(
        checkpoint,
        Config,
        normalize_before=False,
        add_final_layer_norm=False,
        static_position_embeddings=False,
    )
    if config.activation_function not in ACTIVATIONS:
        raise unsupported(checkpoint, "activation_function")

    def stack(layers: int, heads: int) -> Stack:
        return Stack(layers, heads, config.d_model // heads, config.vocab_size)

    architecture = Architecture(
        family="bart",
        width=config.d_model,
        encoder=stack(config.encoder_layers, config.encoder_attention_heads),
        decoder=stack(config.decoder_layers, config.decoder_attention_heads),
        norm="layer",
        norm_first=False,
        epsilon=1e-5,
        activation=ACTIVATIONS[config.activation_function],
        gated=False,
        max_positions=config.max_position_embeddings,
        scale_attention=True,
        embedding_scale=config.d_model**0.5 if config.scale_embedding else 1.0,
    )
    text = describe_text(checkpoint, read_tokenizer(checkpoint))
    generation = read_generation(checkpoint, decoder_start_token_id=2, eos_token_id=2, forced_eos_token_id=2)
    return Model(checkpoint.origin, architecture, _weights(checkpoint, config), *text, generation)


def _weights(checkpoint: Checkpoint, config: Config) -> dict[str, Loader]:
    names = Renamer(checkpoint, root="model.")
    width, table = config.d_model, (config.vocab_size, config.d_model)
    shared = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight")
    names.take("head.weight", table, "lm_head.weight", *shared)
    if names.find("final_logits_bias"):
        names.weights["head.bias"] = _rows(names.loader((1, config.vocab_size), "final_logits_bias"), 0)
    for side, layers, ffn in (
        ("encoder", config.encoder_layers, config.encoder_ffn_dim),
        ("decoder", config.decoder_layers, config.decoder_ffn_dim),
    ):
        names.take(f"{side}.embedding", table, f"{side}.embed_tokens.weight", *shared)
        rows = config.max_position_embeddings + POSITION_OFFSET
        positions = names.loader((rows, width), f"{side}.embed_positions.weight")
        names.weights[f"{side}.positions"] = _rows(positions, slice(POSITION_OFFSET, None))
        names.module(f"{side}.embedding_norm", (width,), f"{side}.layernorm_embedding", bias=True)
        names.find(f"{side}.version")  # left by fairseq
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
                    names.module(f"{side}.{layer}.{ours}", shape, *parts, bias=True)
    return names.finish()


def _rows(load: Loader, index: int | slice) -> Loader:
    return lambda: load()[index]
