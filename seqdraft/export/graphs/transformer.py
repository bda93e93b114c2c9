"""The encoder and verify graphs. docs/bundle.md lists their inputs and outputs."""

from seqdraft.bundle.manifest import Architecture
from seqdraft.export.graphs.builder import FLOAT, INT, Builder, Value
from seqdraft.export.graphs.heads import choose
from seqdraft.export.graphs.layers import Cache, Layers


def encoder_graph(g: Builder, architecture: Architecture) -> None:
    """Source ids -> the encoder's output, and every decoder layer's cross-attention keys and values."""
    source = g.input("source", INT, ["batch", "source"])
    lengths = g.input("source_lengths", INT, ["batch"])
    memory = encode(Layers(g, architecture, architecture.encoder, "encoder", source), lengths)
    project_memory(Layers(g, architecture, architecture.decoder, "decoder", source), memory)
    by_row = g.op("Unsqueeze", g.op("Reshape", memory, g.shape(source, 2, architecture.width)), [1])
    g.output("memory", by_row, FLOAT, ["batch", 1, "source", architecture.width])


def verify_graph(g: Builder, architecture: Architecture) -> None:
    """A block of tokens at each row's position -> the id that the model would choose after each."""
    layers, hidden = decoder_states(g, architecture)
    logits = head(layers, hidden)
    g.output("logits", logits, FLOAT, ["batch", "block", architecture.decoder.vocab_size])
    g.output("ids", choose(g, logits), INT, ["batch", "block"])


def head(layers: Layers, hidden: Value) -> Value:
    """[batch * block, width] -> [batch, block, vocabulary]"""
    g = layers.graph

    def project(x: Value, name: str, outputs: int = layers.stack.vocab_size) -> Value:
        return g.op("Reshape", g.cast(layers.linear(x, name), FLOAT), g.shape(layers.tokens, 2, outputs))

    if "head.smoothing" not in g.weights:
        return project(hidden, "head")
    smoothed = g.op("Mul", hidden, g.weight("head.smoothing"))  # see quantize.balanced_head
    return g.op("Add", project(smoothed, "head"), project(smoothed, "head.shift", 1))


def decoder_states(g: Builder, architecture: Architecture, kind: type[Layers] = Layers) -> tuple[Layers, Value]:
    """The verify graph short of its head. Returns what the head reads: [batch * block, width]."""
    tokens = g.input("tokens", INT, ["batch", "block"])
    starts = g.input("positions", INT, ["batch"])
    lengths = g.input("source_lengths", INT, ["batch"])
    layers, width = kind(g, architecture, architecture.decoder, "decoder", tokens), architecture.width
    hidden = decode(layers, starts, lengths)
    g.output("hidden", g.op("Reshape", hidden, g.shape(tokens, 2, width)), FLOAT, ["batch", "block", width])
    return layers, scaled(layers, hidden)


def scaled(layers: Layers, hidden: Value) -> Value:
    scale = layers.architecture.output_scale
    return hidden if scale == 1 else layers.graph.op("Mul", hidden, scale)


def encode(layers: Layers, lengths: Value) -> Value:
    """-> [batch * source, width]"""
    g = layers.graph
    keys = g.range(layers.tokens, 1)
    positions = g.op("Unsqueeze", keys, [0])
    mask = layers.mask(layers.unpadded(keys, lengths), g.op("Sub", keys, g.op("Unsqueeze", positions, [2])))
    x = layers.embed(positions)
    for layer in range(layers.stack.layers):
        x = layers.feed_forward(layers.self_attention(x, layer, mask), layer)
    return layers.norm(x, f"{layers.side}.final_norm")


def project_memory(layers: Layers, memory: Value, prefix: str = "") -> None:
    """Output each layer's `cross.N.key` and `cross.N.value` for `memory` [batch * source, width]."""
    for layer in range(layers.stack.layers):
        projected = layers.source_heads(memory, layer)
        for part, value in zip(("key", "value"), projected, strict=True):
            name = f"{prefix}cross.{layer}.{part}"
            layers.graph.output(name, value, layers.attention_type, layers.cache_dims("source"))


def decode(layers: Layers, starts: Value, lengths: Value, prefix: str = "") -> Value:
    """A causal decoder over in-place caches, which become graph inputs. -> [batch * block, width]"""
    g, count = layers.graph, layers.stack.layers
    caches = [layers.cache_input(f"{prefix}self.{layer}", "capacity") for layer in range(count)]
    sources = [layers.cache_input(f"{prefix}cross.{layer}", "source") for layer in range(count)]
    positions = g.op("Add", g.op("Unsqueeze", starts, [1]), g.range(layers.tokens, 1))
    offsets = g.op("Sub", g.range(caches[0][0], 2), g.op("Unsqueeze", positions, [2]))
    causal = layers.mask(g.op("Less", offsets, 1), offsets)
    unpadded = layers.mask(layers.unpadded(g.range(sources[0][0], 2), lengths))
    x, capacity = layers.embed(positions), g.op("Gather", g.op("Shape", caches[0][0]), 2)
    for layer in range(count):
        x = layers.self_attention(x, layer, causal, Cache(caches[layer], starts, capacity))
        x = layers.feed_forward(layers.cross_attention(x, layer, unpadded, sources[layer]), layer)
    return layers.norm(x, f"{layers.side}.final_norm")
