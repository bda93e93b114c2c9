"""An ONNX graph as a piece of work on the simulated device."""

import math
from functools import lru_cache

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime import InferenceSession

from seqdraft.engines.tensorrt.adapt import adapted_model
from tests.engines.double.driver import require


class Kernel:
    def __init__(self, described, folder):
        """`described` is a model without its weights, which lie in `folder`."""
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
        self.session = InferenceSession(without_bf16(described, folder), options, ["CPUExecutionProvider"])
        described = described.graph
        self.inputs = [value.name for value in described.input]
        self.outputs = [value.name for value in described.output]
        types = {value.name: value.type.tensor_type for value in (*described.input, *described.output)}
        self.element_types = {name: kind.elem_type for name, kind in types.items()}
        self.dims = {name: [dim.dim_value or dim.dim_param for dim in kind.shape.dim] for name, kind in types.items()}
        self.aliases = {node.output[0]: node.input[0] for node in described.node if node.op_type == "TensorScatter"}

    def shapes(self, given):
        """Every tensor's shape, from the inputs'."""
        sizes = {}
        for name in self.inputs:
            require(name in given, f"{name} has no shape")
            for dim, size in zip(self.dims[name], given[name], strict=True):
                require(
                    size == (sizes.setdefault(dim, size) if isinstance(dim, str) else dim), f"{name} has a bad {dim}"
                )
        return {name: tuple(sizes.get(dim, dim) for dim in dims) for name, dims in self.dims.items()}

    def work(self, device, given, addresses):
        """Check a call, and return it as a function that reads and writes device memory when it runs."""
        arrays, checks = {}, []
        for name, shape in self.shapes(given).items():
            require(addresses.get(name), f"{name} has no address")
            dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(self.element_types[name]))
            require(addresses[name] % dtype.itemsize == 0, f"{name} is not aligned")
            flat, alive = device.view(addresses[name], math.prod(shape) * dtype.itemsize)
            arrays[name] = flat.view(dtype).reshape(shape)
            checks.append(alive)
        for name in self.outputs:
            if name in self.aliases:
                require(addresses[name] == addresses[self.aliases[name]], f"{name} is not aliased to its input")
            for other in arrays.keys() - {name, self.aliases.get(name)}:
                require(not np.may_share_memory(arrays[name], arrays[other]), f"{name} overlaps {other}")

        def run():
            device.calls["graph runs"] += 1
            for alive in checks:
                alive()
            results = self.session.run(self.outputs, {name: widened(arrays[name]) for name in self.inputs})
            for name, result in zip(self.outputs, results, strict=True):
                require(result.shape == arrays[name].shape, f"{name} is not the shape that it declares")
                arrays[name][...] = result

        return run


def widened(array):
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def without_bf16(described, folder):
    """The CPU has few kernels for it, so fp32 stands in. -> the serialised model"""
    model, bf16 = onnx.ModelProto.FromString(described.SerializeToString()), onnx.TensorProto.BFLOAT16
    for tensor in (tensor for tensor in model.graph.initializer if tensor.data_type == bf16):
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(widened(onnx.numpy_helper.to_array(tensor, str(folder))), tensor.name)
        )
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        if value.type.tensor_type.elem_type == bf16:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    for cast in (node.attribute[0] for node in model.graph.node if node.op_type == "Cast"):
        cast.i = onnx.TensorProto.FLOAT if cast.i == bf16 else cast.i
    return model.SerializeToString()


@lru_cache(maxsize=32)
def kernel(graph, capacity=None):
    """With a `capacity`, the graph as TensorRT is given it."""
    return Kernel(
        adapted_model(graph, capacity) if capacity else onnx.load(graph, load_external_data=False), graph.parent
    )
