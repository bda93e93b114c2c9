"""A trip to the device: one upload, some graphs and copies, and one download."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from seqdraft.bundle.graphs import Graph
from seqdraft.engines.base import BYTE, Engine, Operation, Tensor
from seqdraft.runtime.model.caches import Scratch

INPUT_ALIGNMENT = 256  # bytes, for every tensor that TensorRT binds
REMEMBERED = 2048  # launches. A CPU pads nothing, so their shapes have no end

Arrays = dict[str, np.ndarray]
Tensors = dict[str, Tensor]


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    repeats: int | None = None  # makes the tensors `name.0`, `name.1`, ..., and one array with them along a first axis


class Binding(NamedTuple):
    """What the host writes and reads, and the operations, given the device's side of those and of earlier parts'."""

    inputs: Mapping[str, Spec]
    outputs: Mapping[str, Spec]
    operations: Callable[[Tensors, Sequence[Tensors]], list[Operation]]


class Part(NamedTuple):
    """Some of a launch. A drafter's part can go before the verifier's."""

    key: Hashable  # stands for all that its binding depends on, but the buffers' addresses
    bind: Callable[[], Binding]


class Launch(NamedTuple):
    """Write the inputs' `arrays`, `run`, and read the outputs'. They last until the launcher's next launch."""

    arrays: list[Arrays]  # by part
    tensors: list[Tensors]
    run: Callable[[], None]
    fetched: list[str]  # the names of the last part's outputs


def specs_of(graph: Graph, sizes: Mapping[str, int], names: Sequence[str]) -> dict[str, Spec]:
    """Of those of these names that the graph has."""
    signature = graph.signature
    return {name: Spec(signature[name].shape(sizes), signature[name].dtype) for name in names if name in signature}


class Launcher:
    """Lays each shape of launch out once, so that a step that comes again costs the host next to nothing."""

    def __init__(self, engine: Engine, scratch: Scratch, name: str) -> None:
        self._engine, self._scratch, self._name = engine, scratch, name
        self._launches: dict[Hashable, Launch] = scratch.views.setdefault(name, {})
        self._frees = engine.frees

    def get(self, *parts: Part) -> Launch:
        key = parts[0].key if len(parts) == 1 else tuple([part.key for part in parts])
        if self._frees == self._engine.frees and (launch := self._launches.get(key)):
            return launch
        while True:
            if self._frees != self._engine.frees or len(self._launches) >= REMEMBERED:
                self._frees = self._engine.frees
                self._launches.clear()
            bindings = [part.bind() for part in parts]
            tensors: list[Tensors] = [{} for _ in parts]
            arrays: list[Arrays] = [{} for _ in parts]
            send = self._lay_out("in", [binding.inputs for binding in bindings], tensors, arrays)
            receive = self._lay_out("out", [binding.outputs for binding in bindings], tensors, arrays)
            operations = [op for at, each in enumerate(bindings) for op in each.operations(tensors[at], tensors[:at])]
            if self._frees == self._engine.frees:  # or else a buffer grew after its address had been taken
                run = self._engine.prepare(operations, send, receive)
                launch = self._launches[key] = Launch(arrays, tensors, run, list(bindings[-1].outputs))
                return launch

    def _lay_out(
        self, side: str, specs: Sequence[Mapping[str, Spec]], tensors: list[Tensors], arrays: list[Arrays]
    ) -> Tensor | None:
        places, end = [], 0
        for part, name, spec in ((part, *item) for part, each in enumerate(specs) for item in each.items()):
            size = math.prod(spec.shape) * spec.dtype.itemsize
            places.append((part, name, spec, start := _aligned(end), stride := _aligned(size)))
            end = start + ((spec.repeats or 1) - 1) * stride + size
        if not end:
            return None
        box = self._scratch.whole(f"{self._name}.{side}", max(end, 1 << 16), BYTE)
        memory = self._engine.mirror(box).data
        for part, name, (shape, dtype, count), start, stride in places:
            arrays[part][name] = array = np.ndarray(shape, dtype, memory, start)
            if count is None:
                tensors[part][name] = Tensor(box.address + start, shape, dtype)
                continue
            arrays[part][name] = np.ndarray((count, *shape), dtype, memory, start, (stride, *array.strides))
            for at in range(count):
                tensors[part][f"{name}.{at}"] = Tensor(box.address + start + at * stride, shape, dtype)
        return box.view(end)


def _aligned(size: int) -> int:
    return -(-size // INPUT_ALIGNMENT) * INPUT_ALIGNMENT
