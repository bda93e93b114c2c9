"""A trip to the device: one upload, some graphs and copies, and one download."""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np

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


class Work(NamedTuple):
    """What the host writes and reads, and the operations, given the device's side of those."""

    inputs: Mapping[str, Spec]
    outputs: Mapping[str, Spec]
    operations: Callable[[Tensors], list[Operation]]

    def then(self, other: "Work") -> "Work":
        return Work(
            {**self.inputs, **other.inputs},
            {**self.outputs, **other.outputs},
            lambda tensors: self.operations(tensors) + other.operations(tensors),
        )


class Launch(NamedTuple):
    """Write the inputs' `arrays`, `run`, and read the outputs'. They last until the launcher's next launch."""

    arrays: Arrays
    run: Callable[[], None]
    tensors: Tensors


class Launcher:
    """Lays each shape of work out once, so that a step that comes again costs the host next to nothing."""

    def __init__(self, engine: Engine, scratch: Scratch, name: str) -> None:
        self._engine, self._scratch, self._name = engine, scratch, name
        self._launches: dict[Hashable, Launch] = scratch.views.setdefault(name, {})
        self._frees = engine.frees

    def get(self, key: Hashable, describe: Callable[[], Work]) -> Launch:
        """`key` stands for everything that the work depends on but the buffers' addresses."""
        if self._frees == self._engine.frees and (launch := self._launches.get(key)):
            return launch
        while True:
            if self._frees != self._engine.frees or len(self._launches) >= REMEMBERED:
                self._frees = self._engine.frees
                self._launches.clear()
            work = describe()
            tensors: Tensors = {}
            arrays: Arrays = {}
            send = self._lay_out("in", work.inputs, tensors, arrays)
            receive = self._lay_out("out", work.outputs, tensors, arrays)
            operations = work.operations(tensors)
            if self._frees == self._engine.frees:  # or else a buffer grew after its address had been taken
                launch = self._launches[key] = Launch(arrays, self._engine.prepare(operations, send, receive), tensors)
                return launch

    def _lay_out(self, side: str, specs: Mapping[str, Spec], tensors: Tensors, arrays: Arrays) -> Tensor | None:
        places, end = {}, 0
        for name, (shape, dtype, count) in specs.items():
            size = math.prod(shape) * dtype.itemsize
            places[name] = start, stride = _aligned(end), _aligned(size)
            end = start + ((count or 1) - 1) * stride + size
        if not end:
            return None
        box = self._scratch.whole(f"{self._name}.{side}", max(end, 1 << 16), BYTE)
        memory = self._engine.mirror(box).data
        for name, (shape, dtype, count) in specs.items():
            start, stride = places[name]
            arrays[name] = array = np.ndarray(shape, dtype, memory, start)
            if count is None:
                tensors[name] = Tensor(box.address + start, shape, dtype)
                continue
            arrays[name] = np.ndarray((count, *shape), dtype, memory, start, (stride, *array.strides))
            tensors |= {f"{name}.{at}": Tensor(box.address + start + at * stride, shape, dtype) for at in range(count)}
        return box.view(end)


def _aligned(size: int) -> int:
    return -(-size // INPUT_ALIGNMENT) * INPUT_ALIGNMENT
