"""The fp32 verifier as the CPU runs it: a body, and two heads of which a call needs one.

The head is up to 40% of the weights that a step reads. `shortlist` reads an int8 copy, scores only the
best few ids exactly, and proves that no other id can win. Where it cannot, the
runtime asks `head`, which scores every id exactly.
"""

import numpy as np

from seqdraft.bundle.graphs import RANKED
from seqdraft.bundle.int8 import per_channel
from seqdraft.bundle.manifest import Architecture
from seqdraft.export.graphs.builder import BOOL, FLOAT, INT, Builder, Value
from seqdraft.export.graphs.cpu.layers import CpuLayers
from seqdraft.export.graphs.cpu.products import int8_product
from seqdraft.export.graphs.heads import NODES
from seqdraft.export.graphs.transformer import DecoderStates, decoder_states, output_choices, scaled

SHORTLIST = 16


def shortlist_weights(rest: np.ndarray, shift: np.ndarray, bias: np.ndarray) -> dict[str, np.ndarray]:
    """The int8 copy of a smoothed head (see quantize.py), and the constants of its error bound.

    With x the head's input, q its rounding to steps of max|x| / 127, w an id's weights and v theirs,

        |x.w - q.v| <= |x.(w - v)| + |(x - q).v| <= norm2(x) * norm2(w - v) + max|x| / 254 * norm1(v)

    `bound` [3, vocabulary] holds each id's two factors and its bias, widened to cover float32's own rounding.
    """
    stored = per_channel("shortlist", rest)
    integers, scale = stored.values()
    # A float32 dot product of n terms is within n * 2**-24 * norm2(x) * norm2(w), and a few are compared.
    rounding = 4 * (rest.shape[1] + 16) * 2.0**-24
    bound = np.empty((3, len(rest)), np.float32)
    for start in range(0, len(rest), 1024):
        part = slice(start, start + 1024)
        rounded = integers.T[part] * scale[part, None].astype(np.float64)
        error, size = np.linalg.norm(rest[part] - rounded, axis=1), np.linalg.norm(rounded, axis=1)
        bound[0, part] = 1.001 * (error + rounding * (size + error + np.linalg.norm(shift)))
        bound[1, part] = 1.001 * np.abs(rounded).sum(axis=1) / 254
    bound[2] = bias + 2.0**-20 * np.abs(bias)
    return stored | {"shortlist.bound": bound}


def body_graph(g: Builder, architecture: Architecture) -> None:
    """The verify graph, as far as `hidden`."""
    decoder_states(g, architecture)


def head_graph(g: Builder, architecture: Architecture) -> None:
    """`hidden` -> the verify graph's `logits` and `ids`."""
    output_choices(_states(g, architecture))


def shortlist_graph(g: Builder, architecture: Architecture) -> None:
    """`hidden` -> `ranked`: the exact head's best few ids in order, as far as `proved` says.

    `ranked_scores` has their logits, and from there on an upper bound. A score that is not finite proves nothing.
    """
    layers, hidden, _ = _states(g, architecture)
    x, count = g.op("Mul", hidden, g.weight("head.smoothing")), min(RANKED, architecture.decoder.vocab_size)
    int8_logits = int8_product(g, x, "shortlist", layers.tokens, head=True)
    norm, peak = g.op("ReduceL2", x, [1]), g.op("ReduceMax", g.op("Abs", x), [1])
    sizes = g.op("Pad", g.op("Concat", norm, peak, axis=1), [0, 0, 0, 1], 1.0)
    # No fp32 logit, less the shift, is above this bound.
    upper = g.op("Gemm", sizes, g.weight("shortlist.bound"), int8_logits)
    # Sorted, so that of ids with the very same weights the lowest wins, as it does in the full head.
    leading, shortlist = g.ops("TopK", 2, upper, [min(SHORTLIST, architecture.decoder.vocab_size)], axis=1)
    best, place = g.ops("TopK", 2, exact_scores(g, hidden, shortlist), [count], axis=1)
    # An upper bound on every id outside the shortlist.
    ceiling = g.op("Add", g.op("ReduceMin", leading, [1]), layers.linear(x, "head.shift"))
    ids, proved = g.op("GatherElements", shortlist, place, axis=1), g.op("Greater", best, ceiling)
    bounded = g.op("Max", best, ceiling)
    for name, value, dtype in (("ranked", ids, INT), ("proved", proved, BOOL), ("ranked_scores", bounded, FLOAT)):
        g.output(name, g.op("Reshape", value, g.shape(layers.tokens, 2, count)), dtype, [*NODES, count])


def exact_scores(g: Builder, hidden: Value, ids: Value) -> Value:
    """The fp32 head's scores for a few ids. [rows, width] and [rows, count] -> [rows, count]"""
    rows = g.op("Gather", g.weight("exact.weight" if "exact.weight" in g.weights else "head.weight"), ids)
    scores = g.op("Squeeze", g.op("MatMul", rows, g.op("Unsqueeze", hidden, [2])), [2])
    return g.op("Add", scores, g.op("Gather", g.weight("head.bias"), ids)) if "head.bias" in g.weights else scores


def _states(g: Builder, architecture: Architecture) -> DecoderStates:
    hidden = g.input("hidden", FLOAT, [*NODES, architecture.width])
    layers = CpuLayers(g, architecture, "decoder", hidden)  # the layers read only this tensor's first two sizes
    return DecoderStates(layers, scaled(layers, g.op("Reshape", hidden, [-1, architecture.width])), NODES)
