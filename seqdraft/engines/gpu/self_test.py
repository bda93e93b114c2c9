"""Running a graph once on zeros. A GPU library that imports and loads can still lack kernels for the card."""

import numpy as np
import onnx

from seqdraft.bundle.graphs import Graph, updated
from seqdraft.engines.base import Engine, Run, Tensor


def try_graph(engine: Engine, graph: Graph) -> None:
    engine.load(graph)
    described = onnx.load(graph.path, load_external_data=False).graph
    owned: list[Tensor] = []
    tensors: dict[str, Tensor] = {}
    for value in (*described.input, *described.output):
        if value.name not in tensors:
            kind = value.type.tensor_type
            shape = tuple(dim.dim_value or engine.bucket(dim.dim_param, 1) for dim in kind.shape.dim)
            owned.append(engine.allocate(shape, np.dtype(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))))
            tensors[value.name] = tensors[updated(value.name)] = owned[-1]
    engine.prepare([Run.of(graph, tensors)])()
    engine.synchronize()
    for tensor in owned:
        engine.free(tensor)
