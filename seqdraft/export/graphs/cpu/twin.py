"""The twin: a quantised copy of the decoder that drafts for the fp32 one, in the same caches."""

from seqdraft.bundle.graphs import RANKED
from seqdraft.bundle.manifest import Architecture
from seqdraft.export.graphs.builder import FLOAT, INT, Builder, Value
from seqdraft.export.graphs.cpu.layers import PackedLayers
from seqdraft.export.graphs.cpu.products import per_tensor_product
from seqdraft.export.graphs.cpu.shortlist import exact_scores
from seqdraft.export.graphs.transformer import capped, decoder_states, head


class TwinLayers(PackedLayers):
    """Per-tensor int8 products. The twin only drafts, so a token's logits may depend on the tokens beside it."""

    quantised = False

    def linear(self, x: Value, name: str, *, relu: bool = False) -> Value:
        """Outliers differ vastly between an output's first tokens and the rest, so such a layer scales per token."""
        g = self.graph
        if f"{name}.input_smoothing" in g.weights:
            x = g.op("Mul", x, g.weight(f"{name}.input_smoothing"))
        elif f"{name}.scale" in g.weights and not name.endswith("ffn.out"):
            return per_tensor_product(g, x, name)
        return super().linear(x, name, relu=relu)


def twin_graph(g: Builder, architecture: Architecture) -> None:
    """The verify graph's inputs -> `logits`, and the best few ids in order with their scores.

    Those few are scored again with the fp32 head.
    """
    layers, hidden, dims = decoder_states(g, architecture, TwinLayers)
    vocabulary = architecture.decoder.vocab_size
    count, int8_logits = min(RANKED, vocabulary), head(layers, hidden)
    _, shortlist = g.ops("TopK", 2, int8_logits, [count], axis=2, sorted=0)
    scores = g.op("Unsqueeze", capped(layers, exact_scores(g, hidden, g.op("Squeeze", shortlist, [0]))), [0])
    logits = g.op("ScatterElements", int8_logits, shortlist, scores, axis=2)
    g.output("logits", logits, FLOAT, [*dims, vocabulary])
    best, places = g.ops("TopK", 2, scores, [count], axis=2)
    ranked = g.op("GatherElements", shortlist, places, axis=2)
    g.output("ranked", ranked, INT, [*dims, count])
    g.output("ranked_scores", best, FLOAT, [*dims, count])
    logprobs = g.op("GatherElements", g.op("LogSoftmax", logits, axis=2), ranked, axis=2)
    g.output("ranked_logprobs", logprobs, FLOAT, [*dims, count])
