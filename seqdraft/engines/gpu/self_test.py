"""Running a graph once on zeros. A GPU library that imports and loads can still lack kernels for the card."""

from typing import get_args

from seqdraft.bundle.graphs import Graph, updated
from seqdraft.engines.base import Axis, Engine, Run


def try_graph(engine: Engine, graph: Graph) -> None:
    engine.load(graph)
    sizes = {axis: engine.bucket(axis, 1) for axis in get_args(Axis)}
    tensors = {name: engine.allocate(kind.shape(sizes), kind.dtype) for name, kind in graph.signature.items()}
    engine.prepare([Run.of(graph, tensors | {updated(name): tensor for name, tensor in tensors.items()})])()
    engine.synchronize()
    for tensor in tensors.values():
        engine.free(tensor)
