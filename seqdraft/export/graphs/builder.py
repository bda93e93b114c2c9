"""A thin layer over onnx_ir for writing graphs in the form that ONNX Runtime and TensorRT both take."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from seqdraft.bundle.graphs import TensorType
from seqdraft.bundle.manifest import GraphRecord, Target

OPSET = 24
IR_VERSION = 11

FLOAT = ir.DataType.FLOAT
INT = ir.DataType.INT64
INT32 = ir.DataType.INT32
BOOL = ir.DataType.BOOL

Value = ir.Value
Dims = Sequence[int | str]


class Builder:
    """A graph under construction. A plain operand becomes an int64 or float32 constant, and None is left out."""

    def __init__(self, weights: Mapping[str, ir.TensorProtocol] | None = None, target: Target = "portable") -> None:
        """Any target but the portable one allows forms that TensorRT may not take."""
        self.weights, self.target = weights or {}, target
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="seqdraft")
        self._constants: dict[object, Value] = {}
        self._types: dict[Value, ir.DataType | None] = {}
        self._declared: dict[str, TensorType] = {}

    def input(self, name: str, dtype: ir.DataType, dims: Dims) -> Value:
        value, self._declared[name] = ir.val(name, dtype, dims), TensorType(dtype.numpy(), tuple(dims))
        self._graph.inputs.append(value)
        return value

    def output(self, name: str, value: Value, dtype: ir.DataType, dims: Dims) -> None:
        value.name, value.dtype, value.shape = name, dtype, ir.Shape(dims)
        self._declared[name] = TensorType(dtype.numpy(), tuple(dims))
        self._graph.outputs.append(value)

    def weight(self, name: str) -> Value:
        return self._initializer(self.weights[name])

    def parameters(self, name: str) -> list[Value]:
        """A layer's weight, and its bias if it has one."""
        return [self.weight(part) for part in (f"{name}.weight", f"{name}.bias") if part in self.weights]

    def weight_part(self, name: str, index: int, count: int) -> Value:
        """One of `count` equal runs of a stored weight's rows, as a reference to the same bytes."""
        whole = self.weights[name]
        assert isinstance(whole, ir.ExternalTensor)
        (rows, *rest), size = whole.shape.numpy(), whole.nbytes // count
        place = whole.location, (whole.offset or 0) + index * size, size, whole.dtype
        shape, name = ir.Shape([rows // count, *rest]), f"{whole.name}.{index}"
        return self._initializer(ir.ExternalTensor(*place, shape=shape, name=name, base_dir=whole.base_dir))

    def constant(self, values: Any, dtype: ir.DataType | None = None) -> Value:
        array = np.asarray(values)
        array = array.astype((dtype or (FLOAT if array.dtype.kind == "f" else INT)).numpy())
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self._initializer(ir.tensor(array, name=f"constant.{len(self._constants)}"))
        return self._constants[key]

    def op(self, kind: str, *operands: Any, **attributes: Any) -> Value:
        return self.ops(kind, 1, *operands, **attributes)[0]

    def ops(self, kind: str, count: int, *operands: Any, **attributes: Any) -> Sequence[Value]:
        """An operator with `count` outputs. They are taken to have the first operand's type."""
        inputs = [given if isinstance(given, Value | None) else self.constant(given) for given in operands]
        domain, _, kind = kind.rpartition(".")  # an operator outside the standard is only for a lowering
        self._graph.opset_imports.setdefault(domain, 1)
        node = ir.node(kind, inputs, attributes, domain=domain, num_outputs=count)
        self._graph.append(node)
        assert inputs[0] is not None
        for output in node.outputs:
            self._types[output] = self.type_of(inputs[0])
        return node.outputs

    def type_of(self, value: Value) -> ir.DataType | None:
        """The type of a float tensor, followed from the inputs and weights that it came from."""
        return value.dtype or self._types.get(value)

    def cast(self, value: Value, dtype: ir.DataType) -> Value:
        """Convert between float types, adding a node only where they differ."""
        return value if self.type_of(value) == dtype else self.convert(value, dtype)

    def convert(self, value: Value, dtype: ir.DataType) -> Value:
        result = self.op("Cast", value, to=dtype)
        result.dtype = dtype
        return result

    def split(self, tensor: Value, sizes: Sequence[int], axis: int) -> Sequence[Value]:
        if len(sizes) == 1:
            return [tensor]
        if len(set(sizes)) == 1:
            return self.ops("Split", len(sizes), tensor, axis=axis, num_outputs=len(sizes))
        # CUDA's uneven Split reads its sizes from the host, which cannot be captured.
        ends = np.cumsum(sizes).tolist()
        return [self.op("Slice", tensor, [end - size], [end], [axis]) for size, end in zip(sizes, ends, strict=True)]

    def range(self, tensor: Value, axis: int) -> Value:
        """[0, 1, ...] along one of a tensor's axes."""
        counted = self.op("Range", 0, self.op("Gather", self.op("Shape", tensor), axis), 1)
        counted.dtype = INT
        return counted

    def shape(self, tensor: Value, leading: int, *rest: int) -> Value:
        """A shape made of a tensor's first dimensions and some fixed ones."""
        key = (tensor, leading, rest)
        if key not in self._constants:
            self._constants[key] = self.op("Concat", self.op("Shape", tensor, end=leading), rest, axis=0)
        return self._constants[key]

    def filled(self, tokens: Value, value: float, dtype: ir.DataType, width: int = 1) -> Value:
        """[rows, width] of one value, with a row for each of `tokens` [batch, length]."""
        key = (tokens, value, dtype, width)
        if key not in self._constants:
            grid = self.op("Expand", self.constant(value, dtype), self.shape(tokens, 2, width))
            self._constants[key] = self.op("Reshape", grid, [-1, width])
        return self._constants[key]

    def save(self, folder: Path, role: str) -> dict[str, GraphRecord]:
        """Write the graph, and return its entry for a manifest."""
        graph, name = self._graph, f"{role}.onnx" if self.target == "portable" else f"{role}.{self.target}.onnx"
        model = ir.Model(graph, ir_version=IR_VERSION, producer_name="seqdraft")
        RemoveUnusedNodesPass()(model)  # ONNX Runtime would run unused nodes
        for value in [value for value in graph.inputs if not value.uses()]:
            graph.inputs.remove(value)
        (folder / name).write_bytes(ir.to_proto(model).SerializeToString())
        inputs, outputs = (tuple(str(value.name) for value in values) for values in (graph.inputs, graph.outputs))
        types = tuple(str(self._declared[each]) for each in inputs + outputs)
        return {name: GraphRecord(role, self.target, inputs, outputs, types)}

    def _initializer(self, tensor: ir.TensorProtocol) -> Value:
        assert tensor.name is not None
        if tensor.name not in self._graph.initializers:
            value = ir.val(tensor.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
            self._graph.register_initializer(value)
        return self._graph.initializers[tensor.name]
