"""A launch is one round trip to the device: one upload, some graphs and copies, and one download."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from seqdraft.bundle.graphs import Graph
from seqdraft.engines.base import BYTE, Engine, Operation, Tensor
from seqdraft.runtime.model.caches import Scratch

INPUT_ALIGNMENT = 256  # the alignment in bytes that TensorRT needs for every tensor
MAX_LAUNCHES = 2048  # the most launches in the cache. A CPU does not pad to buckets, so its shapes have no bound.

Arrays = dict[str, np.ndarray]
Tensors = dict[str, Tensor]


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


class Binding(NamedTuple):
    """The tensors that the host writes and reads, and a function that lists each step's operations.

    `operations` is given the step's tensors, the tensors of all earlier steps, and the step's index. Several `steps`
    run with no return to the host, and each takes its tokens from the outputs of earlier steps. Every step has its own
    outputs and `per_step` inputs, which the host sees as arrays with one more axis in front.
    """

    inputs: Mapping[str, Spec]
    outputs: Mapping[str, Spec]
    operations: Callable[[Tensors, Sequence[Tensors], int], list[Operation]]
    steps: int = 1
    per_step: Collection[str] = ()


class LaunchPart(NamedTuple):
    """One model's share of a launch. A drafter's part can go before the verifier's."""

    key: Hashable  # everything that the binding depends on, except the addresses of buffers
    bind: Callable[[], Binding]


class GraphLaunch(NamedTuple):
    """Write the inputs in `arrays`, call `run`, and read the outputs, which last until the launcher's next launch."""

    arrays: list[Arrays]  # by part
    tensors: Tensors  # the tensors of the last step
    run: Callable[[], None]
    by_node: Arrays  # a decoder's fetched outputs, each viewed as [nodes of all rows, ...]


def specs_of(graph: Graph, sizes: Mapping[str, int], names: Sequence[str]) -> dict[str, Spec]:
    """The shape and type of each tensor in `names` that the graph has."""
    signature = graph.signature
    return {name: Spec(signature[name].shape(sizes), signature[name].dtype) for name in names if name in signature}


class Launcher:
    """Caches each shape's buffers and operations, so that a repeated step only writes its inputs and replays."""

    def __init__(self, engine: Engine, scratch: Scratch, name: str) -> None:
        self._engine, self._scratch, self._name = engine, scratch, name
        self._launches: dict[Hashable, GraphLaunch] = scratch.views.setdefault(name, {})
        self._frees = engine.frees

    def cached(self, key: Hashable) -> GraphLaunch | None:
        """The launch of a single part with this key, if it has been prepared and none of its buffers has moved."""
        return self._launches.get(key) if self._frees == self._engine.frees else None

    def get(self, *parts: LaunchPart) -> GraphLaunch:
        key = parts[0].key if len(parts) == 1 else tuple([part.key for part in parts])
        if launch := self.cached(key):
            return launch
        while True:
            if self._frees != self._engine.frees or len(self._launches) >= MAX_LAUNCHES:
                self._frees = self._engine.frees
                self._launches.clear()
            bindings = [part.bind() for part in parts]
            tensors: list[list[Tensors]] = [[{} for _ in range(binding.steps)] for binding in bindings]
            arrays: list[Arrays] = [{} for _ in parts]
            send, receive = (self._lay_out(side, bindings, tensors, arrays) for side in ("in", "out"))
            operations, earlier = list[Operation](), list[Tensors]()
            for binding, steps in zip(bindings, tensors, strict=True):
                for step, own in enumerate(steps):
                    operations += binding.operations(own, earlier, step)
                    earlier.append(own)
            if self._frees == self._engine.frees:  # otherwise a buffer grew after its address was taken, so bind again
                run = self._engine.prepare(operations, send, receive)
                by_node = {name: _merge_first_axes(arrays[-1][name]) for name in bindings[-1].outputs}
                launch = self._launches[key] = GraphLaunch(arrays, earlier[-1], run, by_node)
                return launch

    def _lay_out(
        self, side: str, bindings: Sequence[Binding], tensors: list[list[Tensors]], arrays: list[Arrays]
    ) -> Tensor | None:
        """Put every part's inputs, or its outputs, in one buffer."""
        places, end = [], 0
        for part, (inputs, outputs, _, steps, per_step) in enumerate(bindings):
            for name, spec in (inputs if side == "in" else outputs).items():
                size = math.prod(spec.shape) * spec.dtype.itemsize
                count = steps if side == "out" or name in per_step else 1
                places.append((part, name, spec, start := _aligned(end), stride := _aligned(size) * (count > 1)))
                end = start + (count - 1) * stride + size
        if not end:
            return None
        box = self._scratch.whole(f"{self._name}.{side}", max(end, 1 << 16), BYTE)
        memory = self._engine.mirror(box).data
        for part, name, (shape, dtype), start, stride in places:
            array, count = np.ndarray(shape, dtype, memory, start), len(tensors[part])
            if stride:
                array = np.ndarray((count, *shape), dtype, memory, start, (stride, *array.strides))
            arrays[part][name] = array
            for step, own in enumerate(tensors[part]):
                own[name] = Tensor(box.address + start + step * stride, shape, dtype)
        return box.view(end)


def _merge_first_axes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, *array.shape[2:])


def _aligned(size: int) -> int:
    return -(-size // INPUT_ALIGNMENT) * INPUT_ALIGNMENT
