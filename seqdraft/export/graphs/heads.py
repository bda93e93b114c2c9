"""Small graphs without weights, which run on the device just before or after the verify graph.

Plain greedy decoding runs none. The host lists each node's edits beforehand: an id, a bias (minus infinity
for a ban) and a repetition penalty. Lists are padded by repeating an entry, which writes the same value twice.
"""

from seqdraft.bundle.graphs import CANDIDATES
from seqdraft.bundle.manifest import Architecture
from seqdraft.export.graphs.builder import BOOL, FLOAT, INT, INT32, Builder, Value

NODES = ["batch", "block"]


def choose(g: Builder, logits: Value) -> Value:
    """The best id, or -1 where any score is infinite or NaN. [batch, block, vocabulary] -> [batch, block]"""
    finite = g.op("Less", g.op("Abs", g.op("ReduceSum", logits, [2], keepdims=0)), 3e38)
    return g.op("Where", finite, g.op("ArgMax", logits, axis=2, keepdims=0), -1)


def rules_graph(g: Builder, architecture: Architecture) -> None:
    """The best id once the generation settings have had their say."""
    logits, ids = _inputs(g, architecture)
    edited = g.op("ScatterElements", logits, ids, _edit(g, g.op("GatherElements", logits, ids, axis=2)), axis=2)
    g.output("ruled_ids", g.op("ArgMax", edited, axis=2, keepdims=0), INT, NODES)


def scores_graph(g: Builder, architecture: Architecture) -> None:
    """The best few log-probabilities, for sampling, relaxed acceptance, beam search and reporting."""
    logits, ids = _inputs(g, architecture)
    targets, beams = g.input("targets", INT, NODES), g.input("beams", BOOL, NODES)
    logprobs = g.op("LogSoftmax", logits, axis=2)
    normalised = g.op("GatherElements", logprobs, ids, axis=2)
    # transformers penalises log-probabilities in beam search and logits otherwise, and the sign matters.
    basis = g.op("Where", g.op("Unsqueeze", beams, [2]), normalised, g.op("GatherElements", logits, ids, axis=2))
    values = g.op("Add", _edit(g, basis), g.op("Sub", normalised, basis))
    edited = g.op("ScatterElements", logprobs, ids, values, axis=2)
    count = min(CANDIDATES, architecture.decoder.vocab_size)
    top_scores, top_ids = g.ops("TopK", 2, edited, [count], axis=2)
    g.output("top_ids", g.convert(top_ids, INT32), INT32, [*NODES, count])
    g.output("top_scores", top_scores, FLOAT, [*NODES, count])
    g.output("top_logprobs", g.op("GatherElements", logprobs, top_ids, axis=2), FLOAT, [*NODES, count])
    g.output("target_logprobs", _at(g, logprobs, targets), FLOAT, NODES)
    g.output("mass", g.op("ReduceSum", g.op("Exp", edited), [2], keepdims=0), FLOAT, NODES)
    # Sampling keeps all that tie with the last of its top k, and they may run on past this list.
    last = _at(g, top_scores, g.input("last_kept", INT, NODES))
    g.output("tied", g.op("Equal", last, g.op("Gather", top_scores, count - 1, axis=2)), BOOL, NODES)


def splice_graph(g: Builder, architecture: Architecture) -> None:
    """A block from the host's tokens and from those that a drafter has just left on the device.

    An entry of `given` is a token, or else -1 less a place in its row of `drafted`.
    """
    given, drafted = g.input("given", INT, NODES), g.input("drafted", INT, ["batch", "guesses"])
    picked = g.op("GatherElements", drafted, g.op("Max", g.op("Sub", -1, given), 0), axis=1)
    g.output("tokens", g.op("Where", g.op("Less", given, 0), picked, given), INT, NODES)


def _inputs(g: Builder, architecture: Architecture) -> tuple[Value, Value]:
    logits = g.input("logits", FLOAT, [*NODES, architecture.decoder.vocab_size])
    return logits, g.input("edit_ids", INT, [*NODES, "edits"])


def _edit(g: Builder, scores: Value) -> Value:
    penalties = g.input("edit_penalties", FLOAT, [*NODES, "edits"])
    scores = g.op("Add", scores, g.input("edit_biases", FLOAT, [*NODES, "edits"]))
    return g.op("Where", g.op("Less", scores, 0.0), g.op("Mul", scores, penalties), g.op("Div", scores, penalties))


def _at(g: Builder, values: Value, places: Value) -> Value:
    return g.op("Squeeze", g.op("GatherElements", values, g.op("Unsqueeze", places, [2]), axis=2), [2])
