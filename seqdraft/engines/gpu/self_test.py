"""Running a graph once on zeros. A GPU library that imports and loads can still lack kernels for the card."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from seqdraft.bundle.graphs import Graph, updated
from seqdraft.engines.base import Engine, Run


def signature(graph: Graph, size_of: Callable[[Any], int]) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
    """The shape and type of each buffer that a graph needs, given the sizes of its named dimensions."""
    described, caches = onnx.load(graph.path, load_external_data=False).graph, set(map(updated, graph.inputs))
    kinds = {value.name: value.type.tensor_type for value in (*described.input, *described.output)}
    return {
        name: (
            tuple(dim.dim_value or size_of(dim.dim_param) for dim in kind.shape.dim),
            np.dtype(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)),
        )
        for name, kind in kinds.items()
        if name not in caches
    }


def try_graph(engine: Engine, graph: Graph) -> None:
    engine.load(graph)
    shapes = signature(graph, lambda axis: engine.bucket(axis, 1))
    tensors = {name: engine.allocate(*shape) for name, shape in shapes.items()}
    engine.prepare([Run.of(graph, tensors | {updated(name): tensor for name, tensor in tensors.items()})])()
    engine.synchronize()
    for tensor in tensors.values():
        engine.free(tensor)
