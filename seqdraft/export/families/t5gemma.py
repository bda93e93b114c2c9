"""T5Gemma: two Gemma 2 stacks, with rotary positions, grouped queries, sliding windows and soft caps."""

from typing import Annotated, Any, Literal

import msgspec

from seqdraft.bundle.manifest import Architecture, Size, Stack
from seqdraft.errors import SeqdraftError
from seqdraft.export.families.description import ACTIVATIONS, ModelDescription, describe_model, read_config
from seqdraft.export.families.renamer import HEAD, SHARED, Renamer
from seqdraft.export.readers.folder import Checkpoint, Loader

Positive = Annotated[float, msgspec.Meta(gt=0)]

# An `Architecture` has one value of each for both stacks.
COMMON = ("hidden_activation", "rms_norm_eps", "rope_parameters", "query_pre_attn_scalar", "attn_logit_softcapping")


class Rope(msgspec.Struct):
    rope_type: Literal["default"]
    rope_theta: Positive


class StackConfig(msgspec.Struct):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=1024)]
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Annotated[int, msgspec.Meta(ge=2, multiple_of=2)]
    hidden_activation: str
    rms_norm_eps: float
    rope_parameters: Rope
    attention_bias: bool
    query_pre_attn_scalar: Positive
    sliding_window: Size | None
    layer_types: list[Literal["sliding_attention", "full_attention"]]
    final_logit_softcapping: Positive | None
    attn_logit_softcapping: Positive | None

    def stack(self, *, bidirectional: bool) -> Stack:
        # transformers' encoder also sees the keys that are exactly `sliding_window` away. Its decoder does not.
        window = self.sliding_window + bidirectional if self.sliding_window else 0
        windows = tuple(window if kind == "sliding_attention" else 0 for kind in self.layer_types)
        sizes = self.num_hidden_layers, self.num_attention_heads, self.head_dim, self.vocab_size
        return Stack(*sizes, kv_heads=self.num_key_value_heads, windows=windows)


class T5GemmaConfig(msgspec.Struct):
    encoder: StackConfig
    decoder: StackConfig
    tie_word_embeddings: bool | None = None


def read(checkpoint: Checkpoint) -> ModelDescription:
    config = read_config(checkpoint, T5GemmaConfig)
    encoder, decoder = config.encoder, config.decoder
    _check(checkpoint, encoder, decoder)
    same_width = encoder.hidden_size == decoder.hidden_size
    architecture = Architecture(
        family="t5gemma",
        width=decoder.hidden_size,
        encoder=encoder.stack(bidirectional=True),
        decoder=decoder.stack(bidirectional=False),
        norm="rms",
        norm_first=True,
        epsilon=decoder.rms_norm_eps,
        activation=ACTIVATIONS[decoder.hidden_activation],
        gated=True,
        max_positions=None,
        scale_attention=True,
        embedding_scale=decoder.hidden_size**0.5,
        wide_activations=True,
        encoder_width=None if same_width else encoder.hidden_size,
        encoder_embedding_scale=None if same_width else encoder.hidden_size**0.5,
        rope_theta=decoder.rope_parameters.rope_theta,
        attention_scale=decoder.query_pre_attn_scalar**-0.5,
        attention_cap=decoder.attn_logit_softcapping,
        logit_cap=decoder.final_logit_softcapping,
    )
    return describe_model(checkpoint, architecture, _weights(checkpoint, config))


def _check(checkpoint: Checkpoint, encoder: StackConfig, decoder: StackConfig) -> None:
    problems: dict[str, Any] = {
        f"another {name} in its encoder than in its decoder": getattr(encoder, name) != getattr(decoder, name)
        for name in COMMON
    }
    problems[f"hidden_activation={decoder.hidden_activation!r}"] = decoder.hidden_activation not in ACTIVATIONS
    problems["a num_key_value_heads that does not divide num_attention_heads"] = any(
        stack.num_attention_heads % stack.num_key_value_heads for stack in (encoder, decoder)
    )
    for problem in filter(problems.get, problems):
        raise SeqdraftError(
            f"{checkpoint.name} has {problem}, which seqdraft does not implement. docs/models.md lists what it does."
        )


def _weights(checkpoint: Checkpoint, config: T5GemmaConfig) -> dict[str, Loader]:
    names = Renamer(checkpoint, root="model.")
    source, target = ((stack.vocab_size, stack.hidden_size) for stack in (config.encoder, config.decoder))
    table, heads = "decoder.embed_tokens.weight", ("lm_head.out_proj.weight", HEAD)
    tied = config.tie_word_embeddings is not False
    names.take("encoder.embedding", source, "encoder.embed_tokens.weight")
    names.take("decoder.embedding", target, table, *(heads if tied else ()))
    # Merging any adapter marks it as untied, since its head is not the encoder's table. Only a tied head goes unsaved.
    whole = "T5GemmaForConditionalGeneration" in (checkpoint.config.get("architectures") or ())
    names.take("head.weight", target, *heads, *([table] if tied or whole else []))
    names.find(SHARED)  # merging an adapter gives a tied table every family's names

    def norm(ours: str, theirs: str, width: int) -> None:
        offset = names.loader((width,), f"{theirs}.weight")
        names.weights[f"{ours}.weight"] = lambda: 1 + offset()

    for side, stack in (("encoder", config.encoder), ("decoder", config.decoder)):
        width, bias = stack.hidden_size, stack.attention_bias
        queries, keys = stack.num_attention_heads * stack.head_dim, stack.num_key_value_heads * stack.head_dim
        norm(f"{side}.final_norm", f"{side}.norm", width)
        for layer in range(stack.num_hidden_layers):
            ours, theirs = f"{side}.{layer}", f"{side}.layers.{layer}"
            own, cross, mlp = (f"{theirs}.{module}" for module in ("self_attn", "cross_attn", "mlp"))
            branches = {"self": "self_attn", "ffn": "feedforward"}
            rows = {f"{own}.q_proj": queries, f"{own}.k_proj": keys, f"{own}.v_proj": keys}
            names.fused(f"{ours}.self.qkv", {module: (size, width) for module, size in rows.items()}, bias=bias)
            names.module(f"{ours}.self.out", (width, queries), f"{own}.o_proj", bias=bias)
            names.module(f"{ours}.ffn.in", (stack.intermediate_size, width), f"{mlp}.gate_proj", f"{mlp}.up_proj")
            names.module(f"{ours}.ffn.out", (width, stack.intermediate_size), f"{mlp}.down_proj")
            if side == "decoder":
                branches["cross"], memory = "cross_attn", config.encoder.hidden_size
                names.module(f"{ours}.cross.q", (queries, width), f"{cross}.q_proj", bias=bias)
                names.module(f"{ours}.cross.kv", (keys, memory), f"{cross}.k_proj", f"{cross}.v_proj", bias=bias)
                names.module(f"{ours}.cross.out", (width, queries), f"{cross}.o_proj", bias=bias)
            for branch, name in branches.items():
                norm(f"{ours}.{branch}.norm", f"{theirs}.pre_{name}_layernorm", width)
                norm(f"{ours}.{branch}.post_norm", f"{theirs}.post_{name}_layernorm", width)
    return names.finish()
