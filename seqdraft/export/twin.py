"""The twin: a quantised copy of the decoder that drafts for the fp32 one, in the same caches."""

from collections import ChainMap
from pathlib import Path

import numpy as np

from seqdraft import bundle
from seqdraft.bundle import Architecture
from seqdraft.export.builder import FLOAT, INT, Builder
from seqdraft.export.heads import POSITIONS
from seqdraft.export.quantize import LINEAR, balanced_head, by_block
from seqdraft.export.transformer import decoder_states, head
from seqdraft.export.weights import Weights, write_weights

SHORTLIST = 6  # ids that the 4-bit head passes on to be scored with the real one


def write_twin(folder: Path, architecture: Architecture) -> None:
    full = Weights(folder / bundle.WEIGHTS)
    loaders = full.loaders()
    used = {
        name: load
        for name, load in loaders.items()
        if name.endswith(LINEAR) and not name.startswith("encoder.") and ".cross.kv." not in name
    }

    def store(name: str, weight: np.ndarray) -> dict[str, np.ndarray]:
        if name != "head.weight":
            return by_block(name.removesuffix(".weight"), weight, 8)
        rest, shift, smoothing = balanced_head(loaders, architecture, weight)
        return by_block("head", rest, 4) | {"head.shift.weight": shift, "head.smoothing": smoothing}

    write_weights(folder / bundle.TWIN_WEIGHTS, used, store)
    graph = Builder(ChainMap(dict(Weights(folder / bundle.TWIN_WEIGHTS)), dict(full)))
    _twin_graph(graph, architecture)
    graph.save(folder / f"{bundle.TWIN}.onnx")


def _twin_graph(g: Builder, architecture: Architecture) -> None:
    """The verify graph's inputs and outputs, and `margin`: how far the best score is ahead of the next."""
    layers, hidden = decoder_states(g, architecture)
    vocabulary, rough = architecture.decoder.vocab_size, head(layers, hidden)
    _, shortlist = g.ops("TopK", 2, rough, [min(SHORTLIST, vocabulary)], axis=2, sorted=0)
    rows = g.op("Gather", g.weight("head.weight"), shortlist)  # [batch, block, shortlist, width]
    states = g.op("Reshape", hidden, g.shape(layers.tokens, 2, architecture.width, 1))
    scores = g.op("Squeeze", g.op("MatMul", rows, states), [3])
    if "head.bias" in g.weights:
        scores = g.op("Add", scores, g.op("Gather", g.weight("head.bias"), shortlist))
    g.output("logits", g.op("ScatterElements", rough, shortlist, scores, axis=2), FLOAT, [*POSITIONS, vocabulary])
    best, places = g.ops("TopK", 2, scores, [2], axis=2)
    g.output("ids", g.op("Gather", g.op("GatherElements", shortlist, places, axis=2), 0, axis=2), INT, POSITIONS)
    g.output("margin", g.op("MatMul", best, [1.0, -1.0]), FLOAT, POSITIONS)
