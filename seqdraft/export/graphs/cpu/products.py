"""A linear layer's product with quantised weights (see quantize.py). These operators run only on the CPU."""

import onnx_ir as ir

from seqdraft.export.graphs.builder import FLOAT, Builder, Value

BYTE = ir.DataType.UINT8


def int8_product(g: Builder, x: Value, name: str, tokens: Value, *, relu: bool = False, head: bool = False) -> Value:
    """[rows, inputs] -> [rows, outputs], with a row for each of `tokens`. `relu` applies ReLU to `x`.

    Each row has its own scale and the integer sums are exact, so a row's result does not depend on the other rows.
    """
    inputs = g.weights[f"{name}.weight"].shape.numpy()[0]
    zero, steps = (0, 255) if relu else (128, 127)
    # With a zero point of 0, rounding takes every negative value to 0.
    peak = g.op("Relu", g.op("ReduceMax", x, [1])) if relu else g.op("ReduceMax", g.op("Abs", x), [1])
    scale = g.op("Mul", peak, 1 / steps)
    integers = g.op("QuantizeLinear", x, scale, g.filled(tokens, zero, BYTE), axis=1, block_size=inputs)
    # The operator copies its columns' scales one by one at every call, which for a head takes a tenth of its time.
    columns = g.weight(f"{name}.scale")
    weights = g.weight(f"{name}.weight"), scale, 1.0 if head else columns
    product = g.op("com.microsoft.MatMulIntegerToFloat", integers, *weights, g.constant(zero, BYTE))
    product.dtype = FLOAT
    return g.op("Mul", product, columns) if head else product


def per_tensor_product(g: Builder, x: Value, name: str) -> Value:
    """A linear layer with per-tensor activation quantisation, which takes fewer operators than `int8_product`."""
    weight, *bias = g.parameters(name)
    columns = g.weight(f"{name}.scale")
    unscaled = [None, g.op("Div", *bias, columns)] if bias else []
    return g.op("Mul", g.op("com.microsoft.DynamicQuantizeMatMul", x, weight, 1.0, *unscaled), columns)


def block_product(g: Builder, x: Value, name: str) -> Value:
    """[rows, inputs] -> [rows, outputs]"""
    outputs, inputs = g.weights[f"{name}.weight"].shape.numpy()
    size = g.weights[f"{name}.blocks8"].shape.numpy()[2]
    weights = g.weight(f"{name}.blocks8"), g.weight(f"{name}.scales")
    return g.op(
        "com.microsoft.MatMulNBits", x, *weights, K=inputs, N=outputs, bits=8, block_size=size, accuracy_level=4
    )
