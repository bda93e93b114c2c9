"""Running one case on an engine."""

from collections.abc import Mapping
from contextlib import closing

import numpy as np

from seqdraft.bundle.graphs import updated
from seqdraft.engines.base import Run, Tensor
from seqdraft.engines.fused.cuda.probe.trials import Arrays, Case
from seqdraft.engines.gpu.engine import GpuEngine


class DeviceCase:
    """A case's tensors on the device."""

    def __init__(self, engine: GpuEngine, case: Case, borrowed: Mapping[str, Tensor] | None = None) -> None:
        """`borrowed` tensors belong to another case."""
        self._engine, self._case, graph = engine, case, case.graph
        self._own = {
            name: engine.allocate(kind.shape(case.sizes), kind.dtype)
            for name, kind in graph.signature.items()
            if name not in (borrowed or {})
        }
        self.tensors = {**self._own, **(borrowed or {})}
        self.caches = [name for name in graph.inputs if updated(name) in graph.outputs]  # updated in place by a run
        self.run = Run.of(graph, self.tensors | {updated(name): self.tensors[name] for name in self.caches})
        for name in self._own.keys() & case.inputs.keys():
            engine.upload(self._own[name], case.inputs[name])

    def poison(self) -> None:
        """Reset the caches and poison the outputs, so that a run that skips work or reads too early is detected."""
        for name, tensor in self._own.items():
            if name in self.caches:
                self._engine.upload(tensor, self._case.inputs[name])
            elif name in self._case.graph.outputs:
                self._engine.poison(tensor)

    def results(self) -> Arrays:
        """The outputs, and the caches under their inputs' names."""
        names = [*self.caches, *(name for name in self._case.graph.outputs if name in self.tensors)]
        return {name: self._engine.download(self.tensors[name]) for name in names}

    def close(self) -> None:
        for tensor in self._own.values():
            self._engine.free(tensor)


def run_once(engine: GpuEngine, case: Case) -> Arrays:
    with closing(DeviceCase(engine, case)) as placed:
        placed.poison()
        engine.prepare([placed.run])()
        return placed.results()


def first_changed(expected: Arrays, got: Arrays) -> str | None:
    """The name of an array in `expected` whose bits differ in `got`."""
    return next((name for name, array in expected.items() if not same_bits(array, got[name])), None)


def same_bits(first: np.ndarray, second: np.ndarray) -> bool:
    return first.tobytes() == second.tobytes()
