"""The graphs of the drafters that `seqdraft train` makes: one for each source, and one for each draft.

Their caches lie in the verifier's pool, so those tensors' names start with the drafter's kind. Each draft
graph gives `ids` and `confidence` [batch, predictions, ALTERNATIVES] for the places that `logits_indices` lists.
"""

import numpy as np

from seqdraft.bundle.drafters import POSITIONS, DrafterConfig
from seqdraft.bundle.graphs import ALTERNATIVES, memory_width
from seqdraft.bundle.manifest import Architecture
from seqdraft.export.graphs.builder import FLOAT, INT, Builder, Value
from seqdraft.export.graphs.layers import Layers
from seqdraft.export.graphs.transformer import decode, encode, layers_for, project_memory


def source_graph(g: Builder, config: DrafterConfig, verifier: Architecture) -> None:
    """The source -> the cross-attention keys and values, and what the head needs to point at its tokens."""
    source, wide = g.input("source", INT, ["batch", "source"]), memory_width(verifier)
    if config.own_encoder:
        memory = encode(layers_for(g, verifier, "encoder", source), g.input("source_lengths", INT, ["batch"]))
    else:
        memory = g.op("Reshape", g.input("memory", FLOAT, ["batch", 1, "source", wide]), [-1, wide])
    layers, width = _layers(g, config, verifier, source), config.width
    x = g.op("Reshape", g.cast(layers.linear(memory, "memory"), FLOAT), g.shape(source, 2, width))
    places = g.op("Gather", g.weight("memory.positions"), g.op("Min", g.range(source, 1), POSITIONS - 1))
    x = layers.norm(g.op("Reshape", g.op("Add", x, places), [-1, width]), "memory.norm")
    if config.attention_layers:
        project_memory(layers, x, f"{config.kind}.")
    if config.copies:
        keys = g.op("Reshape", g.cast(layers.linear(x, "pointer"), FLOAT), g.shape(source, 2, width))
        g.output(f"{config.kind}.pointer", g.op("Unsqueeze", keys, [1]), FLOAT, ["batch", 1, "source", width])
    g.output(f"{config.kind}.source", g.op("Unsqueeze", source, [1, 3]), INT, ["batch", 1, "source", 1])


def decoder_graph(g: Builder, config: DrafterConfig, verifier: Architecture) -> None:
    """`ar` and `nar`: a block as the verifier takes it, whose masks may also see `config.block` places ahead."""
    tokens, positions = (g.input(name, INT, ["batch", "block"]) for name in ("tokens", "positions"))
    layers, lengths = _layers(g, config, verifier, tokens), g.input("source_lengths", INT, ["batch"])
    # `first_state_node` is the first node of the block that reads the verifier's hidden state.
    first_state_node = g.input("first_state_node", INT, ["batch"])
    reads = g.op("GreaterOrEqual", g.range(tokens, 1), g.op("Unsqueeze", first_state_node, [1]))
    state = g.op("Unsqueeze", g.cast(layers.linear(_state(g, verifier), "state"), FLOAT), [1])
    added = g.op("Reshape", g.op("Where", g.op("Unsqueeze", reads, [2]), state, 0.0), [-1, config.width])
    hidden = decode(layers, g.op("Add", layers.embed(positions), added), lengths, f"{config.kind}.", config.block)
    logits_indices = g.input("logits_indices", INT, ["batch", "predictions"])
    _choose(layers, config, gather_predictions(g, hidden, tokens, logits_indices), logits_indices, lengths)


def blockwise_graph(g: Builder, config: DrafterConfig, verifier: Architecture) -> None:
    """Each row's newest token and the state that chose it -> the tokens of the heads that `logits_indices` lists."""
    layers, width = _layers(g, config, verifier, g.input("tokens", INT, ["batch", 1])), config.width
    state = _state(g, verifier)
    reads_state = g.op("Less", g.op("Unsqueeze", g.input("first_state_node", INT, ["batch"]), [1]), 1)
    logits_indices = g.input("logits_indices", INT, ["batch", "predictions"])

    def from_state(name: str) -> Value:
        return g.op("Where", reads_state, g.cast(layers.linear(state, name), FLOAT), 0.0)

    token = layers.embed(layers.tokens)
    inner = g.op("Add", from_state("heads.state"), g.cast(layers.linear(token, "heads.token"), FLOAT))
    gate, inner = g.ops("Split", 2, inner, axis=1, num_outputs=2)
    x = g.cast(layers.linear(g.op("Mul", layers.activation(gate), inner), "heads.out"), FLOAT)
    x = g.op("Gather", g.op("Reshape", x, [-1, config.block, width]), g.op("Gather", logits_indices, 0), axis=1)
    x = g.op("Add", x, g.op("Unsqueeze", g.op("Add", token, from_state("state")), [1]))
    hidden = layers.norm(g.op("Reshape", x, [-1, width]), "decoder.final_norm")
    _choose(layers, config, hidden, logits_indices, g.input("source_lengths", INT, ["batch"]))


def gather_predictions(g: Builder, hidden: Value, tokens: Value, logits_indices: Value) -> Value:
    """Gather the predicting positions, so that only they pay for the head.

    [batch * block, width] -> [batch * predictions, width]
    """
    # The offsets come from Range, since CUDA cannot capture an operator that mixes a size with data on the device.
    batch, block = (g.op("Gather", g.op("Shape", tokens), axis) for axis in range(2))
    firsts = g.op("Unsqueeze", g.op("Range", 0, g.op("Mul", batch, block), block), [1])
    return g.op("Gather", hidden, g.op("Reshape", g.op("Add", firsts, logits_indices), [-1]))


def output_alternatives(g: Builder, probabilities: Value, tokens: Value | None = None) -> None:
    """Output the top of `probabilities` [batch, predictions, options]. `tokens` maps options to ids, if given."""
    confidence, index = g.ops("TopK", 2, probabilities, [ALTERNATIVES], axis=2)
    ids = index if tokens is None else g.op("GatherElements", tokens, index, axis=2)
    g.output("ids", ids, INT, ["batch", "predictions", ALTERNATIVES])
    g.output("confidence", confidence, FLOAT, ["batch", "predictions", ALTERNATIVES])


def _layers(g: Builder, config: DrafterConfig, verifier: Architecture, tokens: Value) -> Layers:
    return layers_for(g, config.architecture(verifier), "decoder", tokens)


def _state(g: Builder, verifier: Architecture) -> Value:
    """The verifier's hidden state that chose each row's newest token, gathered from its latest forward pass."""
    return g.op("Gather", g.input("states", FLOAT, ["nodes", verifier.width]), g.input("state_places", INT, ["batch"]))


def _choose(layers: Layers, config: DrafterConfig, hidden: Value, logits_indices: Value, lengths: Value) -> None:
    """Output the likeliest tokens and their probabilities for `hidden` [batch * predictions, width].

    One softmax covers the shortlist, every other token as one, and the source's positions. A token's
    probability is the sum over all the places where it stands.
    """
    g, listed = layers.graph, len(config.shortlist)
    logits = g.op("Reshape", g.cast(layers.linear(hidden, "head"), FLOAT), g.shape(logits_indices, 2, listed + 1))
    if config.copies:
        keys = g.op("Squeeze", g.input(f"{config.kind}.pointer", FLOAT, ["batch", 1, "source", config.width]), [1])
        queries = g.op("Reshape", hidden, g.shape(logits_indices, 2, config.width))
        scores = g.op("MatMul", queries, g.op("Transpose", keys, perm=[0, 2, 1]))
        inside = g.op("Less", g.range(keys, 1), g.op("Unsqueeze", lengths, [1, 2]))
        logits = g.op("Concat", logits, g.op("Where", inside, scores, -1e30), axis=2)
    probabilities = g.op("Softmax", logits, axis=2)
    own = g.op("Slice", probabilities, [0], [listed], [2])
    if listed < ALTERNATIVES:
        own = g.op("Pad", own, [0, 0, 0, 0, 0, ALTERNATIVES - listed])
    best, index = g.ops("TopK", 2, own, [ALTERNATIVES], axis=2)
    ids = g.op("Gather", config.shortlist + config.shortlist[:1] * ALTERNATIVES, index)
    if config.copies:
        best, ids = _with_copies(g, config, layers.stack.vocab_size, probabilities, best, ids, logits_indices)
    output_alternatives(g, best, ids)


def _with_copies(
    g: Builder,
    config: DrafterConfig,
    vocabulary: int,
    probabilities: Value,
    best: Value,
    ids: Value,
    logits_indices: Value,
) -> tuple[Value, Value]:
    """The source's tokens, then the shortlist's `best`, each token once. -> their probabilities and ids"""
    listed = len(config.shortlist)
    slots = np.full(vocabulary, listed)
    slots[list(config.shortlist)] = range(listed)
    source = g.input(f"{config.kind}.source", INT, ["batch", 1, "source", 1])
    across, down = g.op("Squeeze", source, [3]), g.op("Squeeze", source, [1])
    same = g.convert(g.op("Equal", down, across), FLOAT)  # [batch, source, source]
    pointed = g.op("MatMul", g.op("Slice", probabilities, [listed + 1], [1 << 30], [2]), same)
    tokens = g.op("Expand", across, g.shape(logits_indices, 2, 1))  # [batch, predictions, source]
    slot = g.op("Gather", slots, tokens)
    own = g.op("Where", g.op("Less", slot, listed), g.op("GatherElements", probabilities, slot, axis=2), 0.0)
    # `ArgMax` finds the first place of each of the source's tokens.
    first = g.op("Unsqueeze", g.op("Equal", g.op("ArgMax", same, axis=2, keepdims=0), g.range(down, 1)), [1])
    copied = g.op("Where", first, g.op("Add", pointed, own), 0.0)
    matches = g.convert(g.op("Equal", g.op("Unsqueeze", ids, [3]), g.op("Unsqueeze", across, [1])), FLOAT)
    best = g.op("Where", g.op("Less", g.op("ReduceSum", matches, [3], keepdims=0), 0.5), best, 0.0)
    return g.op("Concat", copied, best, axis=2), g.op("Concat", tokens, ids, axis=2)
