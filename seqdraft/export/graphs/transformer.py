"""The encoder and verify graphs. bundle/signatures.py declares their inputs and outputs."""

from typing import NamedTuple

from seqdraft.bundle.graphs import memory_width
from seqdraft.bundle.manifest import Architecture, Target
from seqdraft.export.graphs.builder import BOOL, FLOAT, INT, Builder, Dims, Value
from seqdraft.export.graphs.cpu.layers import CpuLayers, PackedLayers
from seqdraft.export.graphs.cuda import CudaLayers
from seqdraft.export.graphs.layers import Cache, Layers
from seqdraft.export.graphs.masks import Masks, block_masks, encoder_masks

LOWERINGS: dict[Target, type[Layers]] = {"portable": Layers, "cpu": CpuLayers, "cuda": CudaLayers}


class DecoderStates(NamedTuple):
    layers: Layers
    hidden: Value  # [tokens, width], as the head reads it
    dims: Dims  # the dimensions of the tokens


def layers_for(g: Builder, architecture: Architecture, side: str, tokens: Value) -> Layers:
    return LOWERINGS[g.target](g, architecture, side, tokens)


def encoder_graph(g: Builder, architecture: Architecture) -> None:
    """Source ids -> the encoder's output, and every decoder layer's cross-attention keys and values."""
    source = g.input("source", INT, ["batch", "source"])
    memory = encode(layers_for(g, architecture, "encoder", source), g.input("source_lengths", INT, ["batch"]))
    output_memory(layers_for(g, architecture, "decoder", source), memory)


def output_memory(layers: Layers, memory: Value) -> None:
    """An encoder graph's outputs. `layers` are the decoder's, over the source."""
    g, width = layers.graph, memory_width(layers.architecture)
    project_memory(layers, memory)
    by_row = g.op("Unsqueeze", g.op("Reshape", memory, g.shape(layers.tokens, 2, width)), [1])
    g.output("memory", by_row, FLOAT, ["batch", 1, "source", width])


def verify_graph(g: Builder, architecture: Architecture) -> None:
    """A block of tokens for each row -> the id that the model would choose after each."""
    output_choices(decoder_states(g, architecture))


def output_choices(states: DecoderStates) -> None:
    g, logits = states.layers.graph, head(states.layers, states.hidden)
    g.output("logits", logits, FLOAT, [*states.dims, states.layers.stack.vocab_size])
    g.output("ids", g.op("ArgMax", logits, axis=2, keepdims=0), INT, states.dims)
    finite = g.op("Less", g.op("Abs", g.op("ReduceSum", logits, [2], keepdims=0)), 3e38)
    g.output("not_finite", g.op("Not", finite), BOOL, states.dims)


def head(layers: Layers, hidden: Value) -> Value:
    """[batch * block, width] -> [batch, block, vocabulary]"""
    g = layers.graph
    if "head.smoothing" not in g.weights:
        return capped(layers, g.cast(layers.linear_by_token(hidden, "head"), FLOAT))
    smoothed = g.op("Mul", hidden, g.weight("head.smoothing"))  # see quantize.smoothed_head
    return capped(layers, g.op("Add", *(layers.linear_by_token(smoothed, name) for name in ("head", "head.shift"))))


def capped(layers: Layers, logits: Value) -> Value:
    g, cap = layers.graph, layers.architecture.logit_cap
    return g.op("Mul", g.op("Tanh", g.op("Div", logits, cap)), cap) if cap else logits


def decoder_states(g: Builder, architecture: Architecture, on_cpu: type[PackedLayers] = PackedLayers) -> DecoderStates:
    """The verify graph as far as `hidden`. The CPU's takes its tokens packed."""
    packed = g.target == "cpu"
    dims: Dims = [1, "nodes"] if packed else ["batch", "block"]
    tokens, positions = (g.input(name, INT, dims) for name in ("tokens", "positions"))
    layers = (on_cpu if packed else LOWERINGS[g.target])(g, architecture, "decoder", tokens)
    hidden = decode(layers, layers.embed(positions), g.input("source_lengths", INT, ["batch"]))
    g.output("hidden", g.op("Reshape", hidden, g.shape(tokens, 2, layers.width)), FLOAT, [*dims, layers.width])
    return DecoderStates(layers, scaled(layers, hidden), dims)


def scaled(layers: Layers, hidden: Value) -> Value:
    scale = layers.architecture.output_scale
    return hidden if scale == 1 else layers.graph.op("Mul", hidden, scale)


def encode(layers: Layers, lengths: Value) -> Value:
    """-> [batch * source, width]"""
    g, masks = layers.graph, encoder_masks(layers, lengths)
    return encode_embedded(layers, layers.embed(g.op("Unsqueeze", g.range(layers.tokens, 1), [0])), masks)


def encode_embedded(layers: Layers, x: Value, masks: Masks) -> Value:
    for layer in range(layers.stack.layers):
        x = layers.feed_forward(layers.self_attention(x, layer, masks(layer)), layer)
    return layers.norm(x, f"{layers.side}.final_norm")


def project_memory(layers: Layers, memory: Value, prefix: str = "") -> None:
    """Output each layer's `cross.N.key` and `cross.N.value` for `memory` [batch * source, width]."""
    memory = layers.graph.cast(memory, layers.attention_type)
    for layer in range(layers.stack.layers):
        for part, value in zip(("key", "value"), layers.source_heads(memory, layer), strict=True):
            name = f"{prefix}cross.{layer}.{part}"
            layers.graph.output(name, value, layers.attention_type, layers.cache_dims("source"))


def decode(layers: Layers, x: Value, lengths: Value, prefix: str = "", ahead: int = 0) -> Value:
    """A decoder over in-place caches, which become graph inputs. [tokens, width] -> [tokens, width]"""
    g, count = layers.graph, layers.stack.layers
    starts, masks = g.input("starts", INT, ["batch"]), block_masks(layers, ahead)
    caches = [layers.cache_input(f"{prefix}self.{layer}", "capacity") for layer in range(count)]
    sources = [layers.cache_input(f"{prefix}cross.{layer}", "source") for layer in range(count)]
    unpadded = layers.padding_mask(g.range(sources[0][0], 2), lengths)
    for layer in range(count):
        x = layers.self_attention(x, layer, masks(layer), Cache(caches[layer], starts))
        x = layers.feed_forward(layers.cross_attention(x, layer, unpadded, sources[layer]), layer)
    return layers.norm(x, f"{layers.side}.final_norm")
