"""An int8 model holds its cross-attention caches in fp16 on our kernels, while its ONNX graphs take them in fp32."""

import numpy as np

from seqdraft.bundle.graphs import Graph
from seqdraft.engines.base import Tensor
from seqdraft.engines.host import HostEngine, HostProgram

FLOAT, HALF = np.dtype(np.float32), np.dtype(np.float16)


def with_cross_caches(graph: Graph, dtype: np.dtype) -> Graph:
    """The same graph, with the model's cross-attention caches in that type. A drafter's caches have other names."""
    named = zip(graph.inputs + graph.outputs, graph.types, strict=True)
    types = [str(graph.signature[name]._replace(dtype=dtype)) if _is_cross(name) else kind for name, kind in named]
    return graph._replace(types=tuple(types))


class WideningProgram:
    """Runs a graph on fp32 copies of the caches. Only Whisper's `align` and `project` need this, once a window."""

    def __init__(self, engine: HostEngine, graph: Graph, program: HostProgram) -> None:
        self._engine, self._graph, self._program = engine, graph, program

    def run(self, tensors: tuple[Tensor, ...]) -> None:
        graph, view = self._graph, self._engine.view
        named = dict(zip(graph.inputs + graph.outputs, tensors, strict=True))
        copies = {name: view(tensor).astype(FLOAT) for name, tensor in named.items() if _is_cross(name)}
        widened = {name: Tensor(array.ctypes.data, array.shape, FLOAT) for name, array in copies.items()}
        self._program.run(tuple((named | widened).values()))
        for name in copies.keys() & graph.outputs:
            view(named[name])[...] = copies[name]

    def cancel(self, cancelled: bool) -> None:
        self._program.cancel(cancelled)


def _is_cross(name: str) -> bool:
    return name.startswith("cross.")
