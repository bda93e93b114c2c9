"""An int8 copy of the cross-attention caches, for the twin.

A window of speech has so many keys and values that reading them in fp32 would take half of the twin's step.
"""

from collections.abc import Sequence
from functools import cached_property

import onnx_ir as ir

from seqdraft.bundle.graphs import updated
from seqdraft.bundle.manifest import Architecture
from seqdraft.export.graphs.builder import FLOAT, INT32, Builder, Dims, Value
from seqdraft.export.graphs.cpu.twin import NarrowLayers
from seqdraft.export.graphs.layers import KeysValues

INT8 = ir.DataType.INT8
ROUGH, ROUGH_SCALES = "rough", "rough.scales"  # the copies' names, in place of "cross"


def suits(architecture: Architecture) -> bool:
    return architecture.audio is not None and not architecture.decoder.head_dim % 8


class RoughSourceLayers(NarrowLayers):
    """The operator takes one row, or one token from each of several."""

    def source_input(self, name: str) -> KeysValues:
        dims, name = self.cache_dims("source"), name.replace("cross", ROUGH)
        return [self.graph.input(f"{name}.{part}", INT8, dims) for part in ("key", "value")]

    def padding_mask(self, keys: Value, lengths: Value) -> Value:
        """In place of a mask, each row's last key."""
        return self.graph.convert(self.graph.op("Sub", lengths, 1), INT32)

    def attend_to_source(self, x: Value, name: str, mask: Value, source: KeysValues) -> Value:
        """The keys' scales go into the queries, and the values' into the result."""
        g, stack, first = self.graph, self.stack, 2 * int(name.split(".")[1])
        queries = g.op("Mul", self.padded(self.linear(x, f"{name}.q")), self._scales[first])
        if "nothing" not in self._made:  # no keys are added
            self._made["nothing"] = g.op("Slice", queries, [0], [0], [1])
            self._made["source"] = g.convert(g.op("Shape", source[0], start=2, end=3), INT32)
        nothing, total = self._made["nothing"], self._made["source"]
        operands = [queries, nothing, nothing, *source, mask, total, *[None] * 5, [1.0], [1.0]]
        sizes = {"num_heads": stack.heads, "kv_num_heads": stack.heads, "scale": self.attention_scale}
        stored = {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": 8}
        x, *same = g.ops("com.microsoft.GroupQueryAttention", 3, *operands, causal=0, **sizes, **stored)
        for old, new in zip(source, same, strict=True):  # bound over the input, or it would be copied
            g.output(updated(str(old.name)), new, INT8, self.cache_dims("source"))
        return self.packed(g.op("Mul", x, self._scales[first + 1]))

    @cached_property
    def _scales(self) -> Sequence[Value]:
        """Each cache's, [batch, 1, width]."""
        g, count, width = self.graph, 2 * self.stack.layers, self.stack.heads * self.stack.head_dim
        scales = g.op("Squeeze", g.input(ROUGH_SCALES, FLOAT, ["batch", count, 1, width]), [2])
        return g.split(scales, [1] * count, axis=1)


def twin_source_graph(g: Builder, architecture: Architecture) -> None:
    """The cross-attention caches -> their int8 copies, with a scale for each row and channel."""
    stack, scales = architecture.decoder, []
    dims: Dims = ["batch", stack.heads, "source", stack.head_dim]
    for name in (f"{layer}.{part}" for layer in range(stack.layers) for part in ("key", "value")):
        x, rough = g.input(f"cross.{name}", FLOAT, dims), f"{ROUGH}.{name}"
        peak = g.op("Max", g.op("ReduceMax", x, [2]), g.op("Neg", g.op("ReduceMin", x, [2])), 1e-20)
        scale = g.op("Mul", peak, 1 / 127)
        g.output(rough, g.op("QuantizeLinear", g.op("Div", x, scale), 1.0, g.constant(0, INT8)), INT8, dims)
        scales.append(g.op("Reshape", scale, [0, 1, 1, -1]))
    width = stack.heads * stack.head_dim
    g.output(ROUGH_SCALES, g.op("Concat", *scales, axis=1), FLOAT, ["batch", len(scales), 1, width])
