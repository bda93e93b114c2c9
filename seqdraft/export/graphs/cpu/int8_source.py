"""An int8 copy of the cross-attention caches, for the twin on our kernels.

A window of speech has so many keys and values that reading them in fp32 would take half of the twin's step.
"""

import onnx_ir as ir

from seqdraft.bundle.manifest import Architecture
from seqdraft.export.graphs.builder import FLOAT, Builder, Dims

INT8 = ir.DataType.INT8


def twin_source_graph(g: Builder, architecture: Architecture) -> None:
    """The cross-attention caches -> their int8 copies, with a scale for each row and channel."""
    stack = architecture.decoder
    dims: Dims = ["batch", stack.heads, "source", stack.head_dim]
    for name in (f"{layer}.{part}" for layer in range(stack.layers) for part in ("key", "value")):
        x, quantised = g.input(f"cross.{name}", FLOAT, dims), f"int8_cross.{name}"
        peak = g.op("Max", g.op("ReduceMax", x, [2]), g.op("Neg", g.op("ReduceMin", x, [2])), 1e-20)
        scale = g.op("Mul", peak, 1 / 127)
        g.output(quantised, g.op("QuantizeLinear", g.op("Div", x, scale), 1.0, g.constant(0, INT8)), INT8, dims)
        g.output(f"{quantised}.scale", scale, FLOAT, ["batch", stack.heads, 1, stack.head_dim])
