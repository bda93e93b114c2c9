"""The graphs of the drafters that `seqdraft train` makes: one for each source, and one for each draft.

Their caches lie in the verifier's pool, so those tensors' names start with the drafter's kind.
"""

from dataclasses import dataclass

import numpy as np

from seqdraft.bundle.drafters import POSITIONS, Config
from seqdraft.bundle.manifest import Architecture
from seqdraft.export.graphs.builder import FLOAT, INT, Builder, Value
from seqdraft.export.graphs.layers import Layers
from seqdraft.export.graphs.transformer import decode, encode, project_memory


@dataclass(frozen=True)
class DrafterLayers(Layers):
    """A decoder that also reads the verifier's latest state, and whose masks may look ahead."""

    stated: Value  # [batch], the first place in the block that reads the state
    state: Value  # [batch, verifier width]
    reach: Value | None = None  # [batch, block], how many later places each one sees

    def embed(self, positions: Value) -> Value:
        g, width = self.graph, self.architecture.width
        reads = g.op("GreaterOrEqual", g.range(self.tokens, 1), g.op("Unsqueeze", self.stated, [1]))
        state = g.op("Unsqueeze", g.cast(self.linear(self.state, "state"), FLOAT), [1])
        added = g.op("Where", g.op("Unsqueeze", reads, [2]), state, 0.0)
        return g.op("Add", super().embed(positions), g.op("Reshape", added, [-1, width]))

    def mask(self, visible: Value, offsets: Value | None = None) -> Value:
        if offsets is not None and self.reach is not None:
            visible = self.graph.op("LessOrEqual", offsets, self.graph.op("Unsqueeze", self.reach, [2]))
        return super().mask(visible, offsets)


def source_graph(g: Builder, config: Config, verifier: Architecture) -> None:
    """The source -> the cross-attention keys and values, and what the head needs to point at its tokens."""
    source = g.input("source", INT, ["batch", "source"])
    if config.own_encoder:
        lengths = g.input("source_lengths", INT, ["batch"])
        memory = encode(Layers(g, verifier, verifier.encoder, "encoder", source), lengths)
    else:
        memory = g.op("Reshape", g.input("memory", FLOAT, ["batch", 1, "source", verifier.width]), [-1, verifier.width])
    layers, width = _layers(g, config, verifier, source), config.width
    x = g.op("Reshape", g.cast(layers.linear(memory, "memory"), FLOAT), g.shape(source, 2, width))
    places = g.op("Gather", g.weight("memory.positions"), g.op("Min", g.range(source, 1), POSITIONS - 1))
    x = layers.norm(g.op("Reshape", g.op("Add", x, places), [-1, width]), "memory.norm")
    if config.kind != "blockwise":
        project_memory(layers, x, f"{config.kind}.")
    if config.copies:
        keys = g.op("Reshape", g.cast(layers.linear(x, "pointer"), FLOAT), g.shape(source, 2, width))
        g.output(f"{config.kind}.pointer", g.op("Unsqueeze", keys, [1]), FLOAT, ["batch", 1, "source", width])
    g.output(f"{config.kind}.source", g.op("Unsqueeze", source, [1, 3]), INT, ["batch", 1, "source", 1])


def ar_graph(g: Builder, config: Config, verifier: Architecture) -> None:
    """Each row's unread tokens -> its next token. `ids` and `next_positions` are the next call's inputs."""
    layers, hidden, starts, lengths = _decode(g, config, verifier)
    newest = g.input("newest", INT, ["batch"])  # the place in the block of the row's last token
    rows = g.op("Mul", g.range(layers.tokens, 0), g.op("Shape", layers.tokens, start=1))
    hidden = g.op("Gather", hidden, g.op("Add", rows, newest))
    _choose(layers, config, hidden, g.op("Unsqueeze", newest, [1]), lengths, 1)
    g.output("next_positions", g.op("Add", g.op("Add", starts, newest), 1), INT, ["batch"])


def nar_graph(g: Builder, config: Config, verifier: Architecture) -> None:
    """Each row's unread tokens and then its masks -> the token after each."""
    layers, hidden, _, lengths = _decode(g, config, verifier, g.input("reach", INT, ["batch", "block"]))
    _choose(layers, config, hidden, layers.tokens, lengths, "block")


def blockwise_graph(g: Builder, config: Config, verifier: Architecture) -> None:
    """Each row's newest token and the state that chose it -> the tokens of the heads listed in `heads`."""
    layers, width = _layers(g, config, verifier, g.input("tokens", INT, ["batch", 1])), config.width
    state, stated = _state(g, verifier), g.op("Less", g.op("Unsqueeze", g.input("stated", INT, ["batch"]), [1]), 1)
    heads = g.input("heads", INT, ["batch", "block"])

    def from_state(name: str) -> Value:
        return g.op("Where", stated, g.cast(layers.linear(state, name), FLOAT), 0.0)

    token = layers.embed(layers.tokens)
    inner = g.op("Add", from_state("heads.state"), g.cast(layers.linear(token, "heads.token"), FLOAT))
    gate, inner = g.ops("Split", 2, inner, axis=1, num_outputs=2)
    x = g.cast(layers.linear(g.op("Mul", layers.activation(gate), inner), "heads.out"), FLOAT)
    x = g.op("Gather", g.op("Reshape", x, [-1, config.block, width]), g.op("Gather", heads, 0), axis=1)
    x = g.op("Add", x, g.op("Unsqueeze", g.op("Add", token, from_state("state")), [1]))
    hidden = layers.norm(g.op("Reshape", x, [-1, width]), "decoder.final_norm")
    _choose(
        layers, config, hidden, heads, g.input("source_lengths", INT, ["batch"]) if config.copies else None, "block"
    )


def _layers(g: Builder, config: Config, verifier: Architecture, tokens: Value) -> Layers:
    architecture = config.architecture(verifier)
    return Layers(g, architecture, architecture.decoder, "decoder", tokens)


def _state(g: Builder, verifier: Architecture) -> Value:
    return g.op("Reshape", g.input("state", FLOAT, ["batch", 1, 1, verifier.width]), [-1, verifier.width])


def _decode(
    g: Builder, config: Config, verifier: Architecture, reach: Value | None = None
) -> tuple[Layers, Value, Value, Value]:
    """-> the layers, their output [batch * block, width], and the inputs `positions` and `source_lengths`"""
    tokens, architecture = g.input("tokens", INT, ["batch", "block"]), config.architecture(verifier)
    starts, lengths, stated = (g.input(name, INT, ["batch"]) for name in ("positions", "source_lengths", "stated"))
    layers = DrafterLayers(g, architecture, architecture.decoder, "decoder", tokens, stated, _state(g, verifier), reach)
    return layers, decode(layers, starts, lengths, f"{config.kind}."), starts, lengths


def _choose(
    layers: Layers, config: Config, hidden: Value, like: Value, lengths: Value | None, block: int | str
) -> None:
    """Output the likeliest token and its probability for `hidden` [batch * block, width].

    `like` is any tensor [batch, block]. One softmax covers the shortlist and the source's positions, and a
    token's probability is the sum over all the places where it stands.
    """
    g, listed = layers.graph, len(config.shortlist)
    logits = g.op("Reshape", g.cast(layers.linear(hidden, "head"), FLOAT), g.shape(like, 2, listed + 1))
    if config.copies:
        keys = g.op("Squeeze", g.input(f"{config.kind}.pointer", FLOAT, ["batch", 1, "source", config.width]), [1])
        queries = g.op("Reshape", hidden, g.shape(like, 2, config.width))
        scores = g.op("MatMul", queries, g.op("Transpose", keys, perm=[0, 2, 1]))
        inside = g.op("Less", g.range(keys, 1), g.op("Unsqueeze", lengths, [1, 2]))
        logits = g.op("Concat", logits, g.op("Where", inside, scores, -1e30), axis=2)
    shares = g.op("Softmax", logits, axis=2)
    own = g.op("Slice", shares, [0], [listed], [2])
    confidence, index = g.ops("TopK", 2, own, [1], axis=2)
    ids = g.op("Gather", config.shortlist, index)
    if config.copies:
        copy_confidence, copy_ids = _best_copy(g, config, layers.stack.vocab_size, shares, like)
        ids = g.op("Where", g.op("Greater", copy_confidence, confidence), copy_ids, ids)
        confidence = g.op("Max", copy_confidence, confidence)
    g.output("ids", g.op("Squeeze", ids, [2]), INT, ["batch", block])
    g.output("confidence", g.op("Squeeze", confidence, [2]), FLOAT, ["batch", block])


def _best_copy(g: Builder, config: Config, vocabulary: int, shares: Value, like: Value) -> tuple[Value, Value]:
    """The likeliest of the source's tokens: its probability and its id, each [batch, block, 1]."""
    listed = len(config.shortlist)
    slots = np.full(vocabulary, listed)
    slots[list(config.shortlist)] = range(listed)
    source = g.input(f"{config.kind}.source", INT, ["batch", 1, "source", 1])
    across, down = g.op("Squeeze", source, [3]), g.op("Squeeze", source, [1])
    same = g.convert(g.op("Equal", down, across), FLOAT)  # [batch, source, source]
    pointed = g.op("MatMul", g.op("Slice", shares, [listed + 1], [1 << 30], [2]), same)
    tokens = g.op("Expand", across, g.shape(like, 2, 1))  # [batch, block, source]
    slot = g.op("Gather", slots, tokens)
    own = g.op("Where", g.op("Less", slot, listed), g.op("GatherElements", shares, slot, axis=2), 0.0)
    confidence, index = g.ops("TopK", 2, g.op("Add", pointed, own), [1], axis=2)
    return confidence, g.op("GatherElements", tokens, index, axis=2)
