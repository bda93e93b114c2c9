"""The twin: a quantised copy of the decoder that drafts for the fp32 one, in the same caches."""

from seqdraft.bundle import Architecture
from seqdraft.export.builder import FLOAT, INT, Builder
from seqdraft.export.heads import POSITIONS
from seqdraft.export.shortlist import exact_scores
from seqdraft.export.transformer import decoder_states, head

RESCORED = 6  # ids that the 4-bit head passes on to be scored with the real one


def twin_graph(g: Builder, architecture: Architecture) -> None:
    """The verify graph's inputs and outputs, and `margin`: how far the best score is ahead of the next."""
    layers, hidden = decoder_states(g, architecture)
    vocabulary, rough = architecture.decoder.vocab_size, head(layers, hidden)
    count = min(RESCORED, vocabulary)
    _, shortlist = g.ops("TopK", 2, rough, [count], axis=2, sorted=0)
    scores = exact_scores(g, hidden, g.op("Reshape", shortlist, [-1, count]))
    scores = g.op("Reshape", scores, g.shape(layers.tokens, 2, count))
    g.output("logits", g.op("ScatterElements", rough, shortlist, scores, axis=2), FLOAT, [*POSITIONS, vocabulary])
    best, places = g.ops("TopK", 2, scores, [2], axis=2)
    g.output("ids", g.op("Gather", g.op("GatherElements", shortlist, places, axis=2), 0, axis=2), INT, POSITIONS)
    g.output("margin", g.op("MatMul", best, [1.0, -1.0]), FLOAT, POSITIONS)
