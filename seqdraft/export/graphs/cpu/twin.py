"""The twin: a quantised copy of the decoder that drafts for the fp32 one, in the same caches."""

import onnx_ir as ir

from seqdraft.bundle.manifest import Architecture
from seqdraft.export.graphs.builder import FLOAT, INT, Builder, Value
from seqdraft.export.graphs.cpu.shortlist import exact_scores
from seqdraft.export.graphs.heads import POSITIONS
from seqdraft.export.graphs.layers import Cache, Layers
from seqdraft.export.graphs.transformer import decoder_states

RESCORED = 6  # ids that the 4-bit head passes on to be scored with the real one
UNLISTED = -1e4  # the score of every other id


class FusedLayers(Layers):
    """Self-attention as one operator, which writes the cache itself and reads only as far as each row has got.

    It takes a block of several tokens only for a batch of one.
    """

    def mask(self, visible: Value, offsets: Value | None = None) -> Value:
        """The operator is causal already, so self-attention needs only the position bias."""
        bias = None if offsets is None else self.position_bias(offsets)
        return super().mask(visible) if bias is None else bias

    def attend_to_self(self, x: Value, name: str, mask: Value, cache: Cache | None) -> Value:
        assert cache is not None
        g, heads = self.graph, self.stack.heads
        # ONNX Runtime merges equal nodes, so all layers share these.
        last = g.op("Add", cache.starts, g.op("Sub", g.op("Shape", self.tokens, start=1), 1))
        extents = [g.convert(extent, ir.DataType.INT32) for extent in (last, cache.capacity)]
        x = g.op("Reshape", self.linear(x, name), g.shape(self.tokens, 2, -1))
        bias = [None, None, None, mask] if "decoder.position_bias" in g.weights else []
        sizes = {"num_heads": heads, "kv_num_heads": heads, "scale": self.attention_scale}
        operands = x, None, None, *cache.keys_values, *extents, *bias
        x, *written = g.ops("com.microsoft.GroupQueryAttention", 3, *operands, **sizes)
        self.cache_output(cache, written)
        return x


def twin_graph(g: Builder, architecture: Architecture) -> None:
    """The verify graph's inputs and outputs, and `margin`: how far the best score is ahead of the next."""
    fusable = architecture.decoder.head_dim % 8 == 0  # the operator's own rule
    layers, hidden = decoder_states(g, architecture, FusedLayers if fusable else Layers)
    vocabulary = architecture.decoder.vocab_size
    count = min(RESCORED, vocabulary)
    rough = layers.linear(g.op("Mul", hidden, g.weight("head.smoothing")), "head")  # the shift changes no order
    _, shortlist = g.ops("TopK", 2, rough, [count], axis=1, sorted=0)
    scores = exact_scores(g, hidden, shortlist)
    scores, shortlist = (g.op("Reshape", part, g.shape(layers.tokens, 2, count)) for part in (scores, shortlist))
    unlisted = g.op("Expand", UNLISTED, g.shape(layers.tokens, 2, vocabulary))
    g.output("logits", g.op("ScatterElements", unlisted, shortlist, scores, axis=2), FLOAT, [*POSITIONS, vocabulary])
    best, places = g.ops("TopK", 2, scores, [2], axis=2)
    g.output("ids", g.op("Gather", g.op("GatherElements", shortlist, places, axis=2), 0, axis=2), INT, POSITIONS)
    g.output("margin", g.op("MatMul", best, [1.0, -1.0]), FLOAT, POSITIONS)
