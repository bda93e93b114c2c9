"""The twin: a quantised copy of the decoder that drafts for the fp32 one, in the same caches."""

from seqdraft.bundle.manifest import Architecture
from seqdraft.export.graphs.builder import FLOAT, INT, Builder
from seqdraft.export.graphs.cpu.shortlist import exact_scores
from seqdraft.export.graphs.transformer import capped, decoder_states, head

RESCORED = 6  # ids that the 4-bit head passes on to be scored with the real one


def twin_graph(g: Builder, architecture: Architecture) -> None:
    """The verify graph's inputs and outputs, and `margin`: how far the best score is ahead of the next."""
    layers, hidden, dims = decoder_states(g, architecture)
    vocabulary = architecture.decoder.vocab_size
    count, rough = min(RESCORED, vocabulary), head(layers, hidden)
    _, shortlist = g.ops("TopK", 2, rough, [count], axis=2, sorted=0)
    scores = g.op("Unsqueeze", capped(layers, exact_scores(g, hidden, g.op("Squeeze", shortlist, [0]))), [0])
    g.output("logits", g.op("ScatterElements", rough, shortlist, scores, axis=2), FLOAT, [*dims, vocabulary])
    best, places = g.ops("TopK", 2, scores, [2], axis=2)
    g.output("ids", g.op("Gather", g.op("GatherElements", shortlist, places, axis=2), 0, axis=2), INT, dims)
    g.output("margin", g.op("MatMul", best, [1.0, -1.0]), FLOAT, dims)
