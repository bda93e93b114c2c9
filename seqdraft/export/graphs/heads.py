"""Small graphs without weights, which run on the device just before or after the verify graph.

Plain greedy decoding runs none. The host lists each node's edits beforehand: an id, a bias (minus infinity
for a ban) and a repetition penalty. Lists are padded by repeating an entry, which writes the same value twice.
"""

from collections.abc import Callable, Sequence

import numpy as np

from seqdraft.bundle.graphs import CANDIDATES, CLOSED, IN_TEXT, NEVER, NO_TIMESTAMPS, OPENED, OPENING
from seqdraft.bundle.manifest import Architecture
from seqdraft.export.graphs.builder import BOOL, FLOAT, INT, INT32, Builder, Dims, Value

NODES = ["batch", "block"]
TIMESTAMPS: Dims = [*NODES, len(NO_TIMESTAMPS)]


def head_graphs(architecture: Architecture) -> dict[str, Callable[[Builder, Architecture], None]]:
    """The builders of these graphs, by role."""
    shared = {
        "processed_argmax": processed_argmax_graph,
        "choice": choice_graph,
        "scores": scores_graph,
        "splice": splice_graph,
    }
    return shared | ({"silence": silence_graph} if architecture.task == "speech" else {})


def processed_argmax_graph(g: Builder, architecture: Architecture) -> None:
    """The argmax after the logit edits."""
    g.output("processed_ids", g.op("ArgMax", _edited_logits(g, architecture), axis=2, keepdims=0), INT, NODES)


def choice_graph(g: Builder, architecture: Architecture) -> None:
    """The argmax, its log-probability among the allowed ids, and its margin over the second best.

    For speech the graph applies the timestamp rules too, and gives their state after that id, for the next step to
    take.
    """
    scores, state = _edited_logits(g, architecture), _timestamps(g, architecture)
    scores = _apply_timestamp_rules(g, architecture, scores, state)
    token = g.op("ArgMax", scores, axis=2)  # TensorRT-RTX fails to build a TopK of two over a real vocabulary
    best, ids = g.op("GatherElements", scores, token, axis=2), g.constant(np.arange(architecture.decoder.vocab_size))
    second = _largest(g, g.op("Where", g.op("Equal", ids, token), -np.inf, scores))
    g.output("processed_ids", g.op("Squeeze", token, [2]), INT, NODES)
    g.output("processed_logprobs", g.op("Squeeze", g.op("Sub", best, _logsumexp(g, scores)), [2]), FLOAT, NODES)
    g.output("margins", g.op("Squeeze", g.op("Sub", best, second), [2]), FLOAT, NODES)
    if state:
        phase, latest, _, first, _, end = state
        is_time = _between(g, token, first, end)
        phase = g.op("Where", is_time, g.op("Where", g.op("Equal", phase, IN_TEXT), CLOSED, OPENED), IN_TEXT)
        following = g.op("Concat", phase, g.op("Where", is_time, token, latest), *state[2:], axis=2)
        g.output("next_timestamps", following, INT, TIMESTAMPS)


def scores_graph(g: Builder, architecture: Architecture) -> None:
    """The best few log-probabilities, for sampling, relaxed acceptance, beam search and reporting."""
    logits, ids = _inputs(g, architecture)
    targets, beams = g.input("targets", INT, NODES), g.input("beams", BOOL, NODES)
    logprobs = g.op("LogSoftmax", logits, axis=2)
    normalised = g.op("GatherElements", logprobs, ids, axis=2)
    # transformers penalises log-probabilities in beam search and logits otherwise, and the sign matters.
    basis = g.op("Where", g.op("Unsqueeze", beams, [2]), normalised, g.op("GatherElements", logits, ids, axis=2))
    values = g.op("Add", _penalised(g, basis), g.op("Sub", normalised, basis))
    edited = g.op("ScatterElements", logprobs, ids, values, axis=2)
    edited = _apply_timestamp_rules(g, architecture, edited, _timestamps(g, architecture))
    count = min(CANDIDATES, architecture.decoder.vocab_size)
    top_scores, top_ids = g.ops("TopK", 2, edited, [count], axis=2)
    g.output("top_ids", g.convert(top_ids, INT32), INT32, [*NODES, count])
    g.output("top_scores", top_scores, FLOAT, [*NODES, count])
    g.output("top_logprobs", g.op("GatherElements", logprobs, top_ids, axis=2), FLOAT, [*NODES, count])
    g.output("target_logprobs", _at(g, logprobs, targets), FLOAT, NODES)
    g.output("mass", g.op("ReduceSum", g.op("Exp", edited), [2], keepdims=0), FLOAT, NODES)
    # Top-k sampling keeps every id that ties with the kth, and such ids may run on past this list.
    last = _at(g, top_scores, g.input("top_k_index", INT, NODES))
    g.output("tied", g.op("Equal", last, g.op("Gather", top_scores, count - 1, axis=2)), BOOL, NODES)


def silence_graph(g: Builder, architecture: Architecture) -> None:
    """The probability of the no-speech token."""
    probabilities = g.op("Softmax", g.input("logits", FLOAT, [*NODES, architecture.decoder.vocab_size]), axis=2)
    g.output("no_speech", _at(g, probabilities, g.input("no_speech_ids", INT, NODES)), FLOAT, NODES)


def splice_graph(g: Builder, architecture: Architecture) -> None:
    """A block from the host's tokens and from the tokens that a drafter has just left on the device.

    Where `deferred` is set, `given` holds an index into the row's `drafted`, and not a token.
    """
    given, deferred = g.input("given", INT, NODES), g.input("deferred", BOOL, NODES)
    drafted = g.input("drafted", INT, ["batch", "guesses"])
    picked = g.op("GatherElements", drafted, g.op("Where", deferred, given, 0), axis=1)
    g.output("tokens", g.op("Where", deferred, picked, given), INT, NODES)


def _inputs(g: Builder, architecture: Architecture) -> tuple[Value, Value]:
    logits = g.input("logits", FLOAT, [*NODES, architecture.decoder.vocab_size])
    return logits, g.input("edit_ids", INT, [*NODES, "edits"])


def _edited_logits(g: Builder, architecture: Architecture) -> Value:
    logits, ids = _inputs(g, architecture)
    return g.op("ScatterElements", logits, ids, _penalised(g, g.op("GatherElements", logits, ids, axis=2)), axis=2)


def _penalised(g: Builder, scores: Value) -> Value:
    penalties = g.input("edit_penalties", FLOAT, [*NODES, "edits"])
    scores = g.op("Add", scores, g.input("edit_biases", FLOAT, [*NODES, "edits"]))
    return g.op("Where", g.op("Less", scores, 0.0), g.op("Mul", scores, penalties), g.op("Div", scores, penalties))


def _timestamps(g: Builder, architecture: Architecture) -> Sequence[Value]:
    """The fields of each node's state, [batch, block, 1] each. A model of text has none."""
    if not architecture.source.timestamps:
        return ()
    state = g.input("timestamps", INT, TIMESTAMPS)
    return [g.op("Gather", state, [field], axis=2) for field in range(len(NO_TIMESTAMPS))]


def _apply_timestamp_rules(g: Builder, architecture: Architecture, scores: Value, state: Sequence[Value]) -> Value:
    """Apply the timestamp rules, as runtime/processors/timestamps.py does on the host."""
    if not state:
        return scores
    phase, latest, text_end, first, opening_end, end = state
    opening, in_text, closed = (g.op("Equal", phase, each) for each in (OPENING, IN_TEXT, CLOSED))
    ids = g.constant(np.arange(architecture.decoder.vocab_size))
    words = _between(g, ids, g.op("Where", closed, text_end, 0), g.op("Where", opening, 0, g.op("Sub", first, 1)))
    added = g.op("GreaterOrEqual", ids, g.op("Where", g.op("Or", opening, closed), NEVER, end))
    earliest = g.op("Where", in_text, g.op("Add", latest, 1), g.op("Where", closed, latest, end))
    times = _between(g, ids, g.op("Where", opening, first, earliest), g.op("Where", opening, opening_end, end))
    text_scores, time_scores = (g.op("Where", each, scores, -np.inf) for each in (g.op("Or", words, added), times))
    only_times = g.op("Greater", _logsumexp(g, time_scores), _largest(g, text_scores))
    return g.op("Where", only_times, time_scores, g.op("Max", text_scores, time_scores))


def _between(g: Builder, ids: Value, start: Value, end: Value) -> Value:
    return g.op("And", g.op("GreaterOrEqual", ids, start), g.op("Less", ids, end))


def _largest(g: Builder, scores: Value) -> Value:
    """The maximum over the vocabulary. On CUDA, ReduceMax and ReduceLogSumExp would need cuDNN."""
    return g.op("GatherElements", scores, g.op("ArgMax", scores, axis=2), axis=2)


def _logsumexp(g: Builder, scores: Value) -> Value:
    """[batch, block, vocabulary] -> [batch, block, 1]"""
    best = g.op("Max", _largest(g, scores), -3e38)
    return g.op("Add", best, g.op("Log", g.op("ReduceSum", g.op("Exp", g.op("Sub", scores, best)), [2])))


def _at(g: Builder, values: Value, places: Value) -> Value:
    return g.op("Squeeze", g.op("GatherElements", values, g.op("Unsqueeze", places, [2]), axis=2), [2])
