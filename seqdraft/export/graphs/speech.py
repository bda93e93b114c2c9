"""The graphs of a speech model: its audio encoder, and the alignment pass that times its words."""

from collections.abc import Callable

import numpy as np

from seqdraft.bundle.manifest import Architecture
from seqdraft.export.graphs.builder import FLOAT, INT, Builder, Value
from seqdraft.export.graphs.cpu.layers import CpuLayers
from seqdraft.export.graphs.layers import Cache, Layers
from seqdraft.export.graphs.masks import encoder_masks
from seqdraft.export.graphs.transformer import encode_embedded, encoder_graph, layers_for, output_memory, project_memory

KERNEL = np.arange(3)


class UnmaskedLayers(CpuLayers):
    """The CPU pads no window. Without a mask, the fused operator works in tiles and never holds all the scores."""

    def attend_to_self(self, x: Value, name: str, mask: Value, cache: Cache | None) -> Value:
        g = self.graph
        parts = [g.op("Reshape", part, g.shape(self.tokens, 2, self.width)) for part in self.linears(x, name, 3)]
        x = g.op("com.microsoft.MultiHeadAttention", *parts, num_heads=self.stack.heads, scale=self.attention_scale)
        return g.op("Reshape", x, [-1, self.width])


def source_graphs(architecture: Architecture) -> dict[str, Callable[[Builder, Architecture], None]]:
    """By role, the graphs that depend on what the model reads."""
    if architecture.audio is None:
        return {"encoder": encoder_graph}
    timed = {"align": align_graph} if architecture.audio.alignment_heads else {}
    return {"encoder": audio_encoder_graph, "project": project_graph, **timed}


def audio_encoder_graph(g: Builder, architecture: Architecture) -> None:
    """A window's features -> the same outputs as the text encoder's graph. `source` gives only the padded length."""
    audio = architecture.audio
    assert audio is not None
    source, lengths = g.input("source", INT, ["batch", "source"]), g.input("source_lengths", INT, ["batch"])
    features = g.input("features", FLOAT, ["batch", audio.frames, audio.mels])
    unpadded = g.target == "cpu" and not audio.positions % 4
    layers = (UnmaskedLayers if unpadded else layers_for)(g, architecture, "encoder", source)
    places = g.op("Min", g.range(source, 1), audio.positions - 1)
    x = _stem_convolution(layers, features, "encoder.conv1", g.constant(np.arange(audio.frames)), audio.mels)
    x = g.op("Reshape", x, [-1, audio.frames, layers.width])
    x = g.cast(_stem_convolution(layers, x, "encoder.conv2", g.op("Mul", places, 2), layers.width), FLOAT)
    x = g.op(
        "Add",
        g.op("Reshape", x, g.shape(source, 2, layers.width)),
        g.op("Gather", g.weight("encoder.positions"), places),
    )
    memory = encode_embedded(layers, g.op("Reshape", x, [-1, layers.width]), encoder_masks(layers, lengths))
    output_memory(layers_for(g, architecture, "decoder", source), memory)


def project_graph(g: Builder, architecture: Architecture) -> None:
    """The output of another model's encoder, with the same weights as this one's -> the cross-attention caches."""
    encoded = g.input("encoded", FLOAT, ["batch", "source", architecture.width])
    layers = layers_for(g, architecture, "decoder", encoded)  # the layers read only this tensor's first two sizes
    project_memory(layers, g.op("Reshape", encoded, [-1, architecture.width]))


def align_graph(g: Builder, architecture: Architecture) -> None:
    """A whole text, and its source's caches -> `attention`: the alignment heads' scores before the softmax."""
    assert architecture.audio is not None
    heads, tokens = architecture.audio.alignment_heads, g.input("tokens", INT, ["batch", "keys"])
    layers, places = layers_for(g, architecture, "decoder", tokens), g.range(tokens, 1)
    sources = [layers.cache_input(f"cross.{layer}", "source") for layer in range(max(heads)[0] + 1)]
    unpadded = layers.padding_mask(g.range(sources[0][0], 2), g.input("source_lengths", INT, ["batch"]))
    causal = layers.additive(g.op("LessOrEqual", places, g.op("Unsqueeze", places, [0, 1, 3])))
    x, scores, dim = layers.embed(g.op("Unsqueeze", places, [0])), [], layers.stack.head_dim
    for layer, source in enumerate(sources):
        x = layers.self_attention(x, layer, g.cast(causal, layers.attention_type))
        name = f"decoder.{layer}.cross"
        (queries,) = layers.heads(layers.linear(layers.norm(x, f"{name}.norm"), f"{name}.q"), [layers.stack.heads])
        for head in (head for at, head in heads if at == layer):
            cut = ([head * dim], [(head + 1) * dim], [3]) if g.target == "cuda" else ([head], [head + 1], [1])
            query, keys = (g.cast(g.op("Slice", each, *cut), FLOAT) for each in (queries, source[0]))
            scores.append(g.op("MatMul", query, g.op("Transpose", keys, perm=[0, 1, 3, 2])))
        x = layers.feed_forward(layers.cross_attention(x, layer, unpadded, source), layer)
    attention = g.op("Mul", g.op("Concat", *scores, axis=1), layers.attention_scale)
    g.output("attention", attention, FLOAT, ["batch", len(heads), "keys", "source"])


def _stem_convolution(layers: Layers, x: Value, name: str, centres: Value, channels: int) -> Value:
    """[batch, frames, channels] -> [batch * centres, width], as one product, since Conv on a GPU needs cuDNN."""
    g = layers.graph
    around = g.op("Add", g.op("Unsqueeze", centres, [1]), KERNEL)
    x = g.op("Gather", g.op("Pad", x, [0, 1, 0, 0, 1, 0]), around, axis=1)
    return g.op("Gelu", layers.linear(g.op("Reshape", x, [-1, len(KERNEL) * channels]), name))
