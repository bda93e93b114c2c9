"""The graphs of SpecDec's `block` drafter: one for each source, and one for each draft.

Its decoder is bidirectional, so nothing of the output can be cached and each draft reads all of it.
"""

from seqdraft.bundle.drafters import SpecDecConfig
from seqdraft.export.graphs.builder import FLOAT, INT, Builder, Value
from seqdraft.export.graphs.drafters import gather_predictions, output_alternatives
from seqdraft.export.graphs.layers import Layers
from seqdraft.export.graphs.transformer import encode, layers_for, project_memory
from seqdraft.export.readers.fairseq.vocabulary import UNK


def source_graph(g: Builder, config: SpecDecConfig) -> None:
    """The source -> the cross-attention keys and values, and the raw embeddings for the masks to copy."""
    architecture = config.architecture
    source = g.input("source", INT, ["batch", "source"])
    encoder = layers_for(g, architecture, "encoder", source)
    memory = encode(encoder, g.input("source_lengths", INT, ["batch"]))
    project_memory(layers_for(g, architecture, "decoder", source), memory, "nar.")
    if config.copies:
        g.output("nar.embedded", g.op("Unsqueeze", _embeddings(encoder), [1]), FLOAT, _embedded_dims(config))


def draft_graph(g: Builder, config: SpecDecConfig) -> None:
    """Each row's output so far and then its masks -> the likeliest tokens at each of `logits_indices`."""
    architecture, stack, width = config.architecture, config.architecture.decoder, config.architecture.width
    tokens = g.input("tokens", INT, ["batch", "keys"])
    logits_indices = g.input("logits_indices", INT, ["batch", "predictions"])
    lengths, source_lengths = (g.input(name, INT, ["batch"]) for name in ("lengths", "source_lengths"))
    layers = layers_for(g, architecture, "decoder", tokens)
    sources = [layers.cache_input(f"nar.cross.{layer}", "source") for layer in range(stack.layers)]
    in_source = layers.unpadded(g.range(sources[0][0], 2), source_lengths)
    own_mask = layers.padding_mask(g.range(tokens, 1), lengths)
    source_mask = layers.padding_mask(g.range(sources[0][0], 2), source_lengths)

    positions, x = _positions(g, config, "decoder", tokens), _embeddings(layers)
    if config.copies:
        masked = g.op("Unsqueeze", g.op("Equal", tokens, UNK), [2])
        x = g.op("Where", masked, _copy(layers, config, positions, in_source), x)
        x.dtype = FLOAT
    for layer in range(stack.layers):
        placed = g.op("Add", g.op("Reshape", x, g.shape(tokens, 2, width)), positions)
        x = layers.self_attention(g.op("Reshape", placed, [-1, width]), layer, own_mask)
        x = layers.feed_forward(layers.cross_attention(x, layer, source_mask, sources[layer]), layer)

    hidden = layers.norm(gather_predictions(g, x, tokens, logits_indices), "decoder.final_norm")
    logits = g.op("Reshape", g.cast(layers.linear(hidden, "head"), FLOAT), g.shape(logits_indices, 2, stack.vocab_size))
    output_alternatives(g, g.op("Softmax", logits, axis=2))


def _copy(layers: Layers, config: SpecDecConfig, positions: Value, in_source: Value) -> Value:
    """Each position's unscaled attention over the source's embeddings. -> [batch, keys, width]

    It has one head as wide as the model, which TensorRT's `Attention` does not take.
    """
    g = layers.graph
    values = g.op("Squeeze", g.input("nar.embedded", FLOAT, _embedded_dims(config)), [1])
    keys = g.op("Add", values, _positions(g, config, "encoder", values))
    queries = g.op("Transpose", g.cast(layers.linear(positions, "copy"), FLOAT))
    # The batched operand goes first: CUDA broadcasts the other way through host pointers, which cannot be captured.
    scores = g.op("Transpose", g.op("MatMul", keys, queries), perm=[0, 2, 1])
    return g.op("MatMul", g.op("Softmax", g.op("Where", in_source, scores, -1e30), axis=2), values)


def _embeddings(layers: Layers) -> Value:
    """-> [batch, length, width]"""
    g = layers.graph
    return g.cast(g.op("Gather", g.weight(f"{layers.side}.embedding"), layers.tokens), FLOAT)


def _positions(g: Builder, config: SpecDecConfig, side: str, like: Value) -> Value:
    """For `like` [batch, length, ...] -> [length, width]. Those past the table share its last row."""
    last = (config.architecture.max_positions or 1) - 1
    return g.op("Gather", g.weight(f"{side}.positions"), g.op("Min", g.range(like, 1), last))


def _embedded_dims(config: SpecDecConfig) -> list[int | str]:
    return ["batch", 1, "source", config.architecture.width]
