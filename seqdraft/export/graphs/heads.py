"""Small graphs without weights that read the verify graph's logits where they lie on the device.

Plain greedy decoding runs neither. The host knows a draft before it is verified, so it lists each
position's edits beforehand: an id, a repetition penalty and a bias (minus infinity for a ban). Lists
are padded by repeating an entry, which writes the same value twice.
"""

import onnx_ir as ir

from seqdraft.bundle.graphs import TOP
from seqdraft.bundle.manifest import Architecture
from seqdraft.export.graphs.builder import FLOAT, INT, Builder, Value

POSITIONS = ["batch", "block"]


def choose(g: Builder, logits: Value) -> Value:
    """The best id, or -1 where any score is infinite or NaN. [batch, block, vocabulary] -> [batch, block]"""
    finite = g.op("Less", g.op("Abs", g.op("ReduceSum", logits, [2], keepdims=0)), 3e38)
    return g.op("Where", finite, g.op("ArgMax", logits, axis=2, keepdims=0), -1)


def rules_graph(g: Builder, architecture: Architecture) -> None:
    """The best id once the generation settings have had their say."""
    logits, ids = _inputs(g, architecture)
    edited = g.op("ScatterElements", logits, ids, _edit(g, g.op("GatherElements", logits, ids, axis=2)), axis=2)
    g.output("ruled_ids", g.op("ArgMax", edited, axis=2, keepdims=0), INT, POSITIONS)


def scores_graph(g: Builder, architecture: Architecture) -> None:
    """Log-probabilities, for relaxed acceptance, beam search and reporting."""
    logits, ids = _inputs(g, architecture)
    targets = g.input("targets", INT, POSITIONS)
    beams = g.input("beams", ir.DataType.BOOL, ["batch"])
    logprobs = g.op("LogSoftmax", logits, axis=2)
    normalised = g.op("GatherElements", logprobs, ids, axis=2)
    # transformers penalises log-probabilities in beam search and logits otherwise, and the sign matters.
    basis = g.op("Where", g.op("Unsqueeze", beams, [1, 2]), normalised, g.op("GatherElements", logits, ids, axis=2))
    values = g.op("Add", _edit(g, basis), g.op("Sub", normalised, basis))
    edited = g.op("ScatterElements", logprobs, ids, values, axis=2)
    count = min(TOP, architecture.decoder.vocab_size)
    top_scores, top_ids = g.ops("TopK", 2, edited, [count], axis=2)
    g.output("top_ids", top_ids, INT, [*POSITIONS, count])
    g.output("top_scores", top_scores, FLOAT, [*POSITIONS, count])
    g.output("top_logprobs", g.op("GatherElements", logprobs, top_ids, axis=2), FLOAT, [*POSITIONS, count])
    picked = g.op("GatherElements", logprobs, g.op("Unsqueeze", targets, [2]), axis=2)
    g.output("target_logprobs", g.op("Squeeze", picked, [2]), FLOAT, POSITIONS)
    g.output("mass", g.op("ReduceSum", g.op("Exp", edited), [2], keepdims=0), FLOAT, POSITIONS)


def _inputs(g: Builder, architecture: Architecture) -> tuple[Value, Value]:
    logits = g.input("logits", FLOAT, [*POSITIONS, architecture.decoder.vocab_size])
    return logits, g.input("edit_ids", INT, [*POSITIONS, "edits"])


def _edit(g: Builder, scores: Value) -> Value:
    penalties = g.input("edit_penalties", FLOAT, [*POSITIONS, "edits"])
    biases = g.input("edit_biases", FLOAT, [*POSITIONS, "edits"])
    lower, higher = g.op("Mul", scores, penalties), g.op("Div", scores, penalties)
    return g.op("Add", g.op("Where", g.op("Less", scores, 0.0), lower, higher), biases)
