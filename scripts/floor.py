"""The least time that a workload could take on this machine, from its memory bandwidth and GEMM rate."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

from seqdraft import Generator
from seqdraft.bundle.folder import WEIGHTS
from seqdraft.bundle.layout import LINEAR
from seqdraft.export.entry import open_bundle
from seqdraft.export.weights import Weights


@dataclass(frozen=True)
class Rates:
    bytes_per_second: float
    operations_per_second: dict[str, float]  # by precision

    def __str__(self) -> str:
        gemm = ", ".join(f"{rate / 1e9:.0f} G{name} operations/s" for name, rate in self.operations_per_second.items())
        return f"{self.bytes_per_second / 1e9:.0f} GB/s, {gemm}"


def measure(threads: int) -> Rates:
    """Bandwidth from one row through weights far larger than any cache; GEMM rate from many rows."""
    bandwidth = 4 * 8192 * 8192 / _product_seconds(1, 8192, "fp32", threads)
    return Rates(
        bandwidth, {kind: 2 * 1024**3 / _product_seconds(1024, 1024, kind, threads) for kind in ("fp32", "int8")}
    )


def seconds(model: str, texts: Sequence[str], tokens: float, precision: str, batch: int, rates: Rates) -> float:
    """Seconds for an input with `tokens` of output, if a perfect draft cost nothing.

    Only the linear layers are counted. A call takes the longer of reading its weights and its arithmetic.
    """
    sizes = {"encoder": 0, "decoder": 0}
    for name, weight in Weights(open_bundle(model).path / WEIGHTS).items():
        if name.endswith(LINEAR):
            sizes["encoder" if name.startswith("encoder.") or ".cross.kv." in name else "decoder"] += weight.size
    with Generator(model, "cpu") as generator:
        source = float(np.mean([len(generator.encode(text, truncate=512)) for text in texts]))

    def call(side: str, rows: float) -> float:
        reading = sizes[side] * (4 if precision == "fp32" else 1) / rates.bytes_per_second / batch
        return max(reading, 2 * sizes[side] * rows / rates.operations_per_second[precision])

    return call("encoder", source) + call("decoder", tokens)


def _product_seconds(rows: int, width: int, precision: str, threads: int) -> float:
    operator, left, right, result = {
        "fp32": ("MatMul", np.dtype(np.float32), np.float32, TensorProto.FLOAT),
        "int8": ("MatMulInteger", np.dtype(np.uint8), np.int8, TensorProto.INT32),
    }[precision]
    graph = helper.make_graph(
        [helper.make_node(operator, ["x", "w"], ["y"])],
        "product",
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(left), [rows, width])],
        [helper.make_tensor_value_info("y", result, [rows, width])],
        [numpy_helper.from_array(np.ones((width, width), right), "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    inputs, best = {"x": np.ones((rows, width), left)}, math.inf
    for _ in range(40):
        started = time.perf_counter()
        session.run(None, inputs)
        best = min(best, time.perf_counter() - started)
    return best
