"""A thin layer over onnx_ir for writing graphs in the form that ONNX Runtime and TensorRT both take."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

OPSET = 24
IR_VERSION = 11

FLOAT = ir.DataType.FLOAT
INT = ir.DataType.INT64

Value = ir.Value
Dims = Sequence[int | str]


class Builder:
    """One graph in the making. A plain operand becomes an int64 or float32 constant, and None is left out."""

    def __init__(self, weights: Mapping[str, ir.TensorProtocol] | None = None, *, cpu: bool = False) -> None:
        """`cpu` allows the forms that are faster there, and that TensorRT may not take."""
        self.weights, self.cpu = weights or {}, cpu
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="seqdraft")
        self._constants: dict[object, Value] = {}
        self._types: dict[Value, ir.DataType | None] = {}

    def input(self, name: str, dtype: ir.DataType, dims: Dims) -> Value:
        value = ir.val(name, dtype, dims)
        self._graph.inputs.append(value)
        return value

    def output(self, name: str, value: Value, dtype: ir.DataType, dims: Dims) -> None:
        value.name, value.dtype, value.shape = name, dtype, ir.Shape(dims)
        self._graph.outputs.append(value)

    def weight(self, name: str) -> Value:
        return self._initializer(self.weights[name])

    def weight_part(self, name: str, index: int, count: int) -> Value:
        """One of `count` equal runs of a stored weight's rows. It refers to the same bytes."""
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
        domain, _, kind = kind.rpartition(".")  # an operator outside the standard makes a graph CPU-only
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

    def column(self, tensor: Value, value: int, dtype: ir.DataType) -> Value:
        """[size of `tensor`, 1], filled with one value."""
        key = (tensor, value, dtype)
        if key not in self._constants:
            shape = self.op("Concat", self.op("Reshape", self.op("Size", tensor), [1]), [1], axis=0)
            self._constants[key] = self.op("Expand", self.constant(value, dtype), shape)
        return self._constants[key]

    def save(self, path: Path) -> None:
        model = ir.Model(self._graph, ir_version=IR_VERSION, producer_name="seqdraft")
        RemoveUnusedNodesPass()(model)  # ONNX Runtime would run them
        path.write_bytes(ir.to_proto(model).SerializeToString())

    def _initializer(self, tensor: ir.TensorProtocol) -> Value:
        assert tensor.name is not None
        if tensor.name not in self._graph.initializers:
            value = ir.val(tensor.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
            self._graph.register_initializer(value)
        return self._graph.initializers[tensor.name]
