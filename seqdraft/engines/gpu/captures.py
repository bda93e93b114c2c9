"""Recording a sequence of graphs and copies as one CUDA graph, the second time that the sequence runs."""

import itertools
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from seqdraft.bundle.graphs import Graph
from seqdraft.engines.base import Copy, Operation, Tensor
from seqdraft.engines.gpu.driver import Gpu
from seqdraft.errors import SeqdraftError

log = logging.getLogger("seqdraft")

# Beyond these, the least recently used captures are evicted. Copies between slots come in far more
# forms than steps do, so copies have a separate limit and cannot evict a step.
MOST_RUNS = 2048
MOST_COPIES = 256
# The share of the initially free memory that captures may take. Each TensorRT capture holds device memory of its own.
MOST_MEMORY = 0.1
ATTEMPTS = 3  # the tries at one capture, since a device-wide synchronisation by another library invalidates a capture


class GpuProgram(ABC):
    """One graph, loaded on the GPU."""

    capturable = True

    @abstractmethod
    def run(self, tensors: tuple[Tensor, ...]) -> None: ...

    @abstractmethod
    def bind_for_capture(self, tensors: tuple[Tensor, ...]) -> Callable[[], None]:
        """A function that enqueues this run, and that can be captured after one uncaptured call.

        The caller must keep the function alive for as long as the CUDA graph.
        """

    @abstractmethod
    def close(self) -> None: ...


class Routine:
    """A callable that enqueues a sequence of operations, as one CUDA graph launch from the third call on."""

    def __init__(self, owner: "Captures", operations: tuple[Operation, ...]) -> None:
        self._owner, self.operations = owner, operations
        self.graphs = {operation.graph for operation in operations if not isinstance(operation, Copy)}
        self.captured: Any = None
        self.bound_operations: list[Callable[[], None]] = []
        self.used = self.failures = self.bytes = 0  # `bytes` is the device memory that the capture took

    def __call__(self) -> None:
        owner = self._owner
        if self.captured is not None:
            owner.gpu.replay(self.captured)
        else:
            owner.run(self)
        self.used = next(owner.clock)


class Captures:
    def __init__(self, gpu: Gpu, programs: Mapping[Graph, GpuProgram], free_memory: int) -> None:
        self.gpu, self._programs, self._budget = gpu, programs, MOST_MEMORY * free_memory
        self.clock = itertools.count(1)
        self._known: dict[tuple[Operation, ...], Routine] = {}
        self._runs: set[Routine] = set()
        self._copies: set[Routine] = set()

    def routine(self, operations: tuple[Operation, ...]) -> Routine:
        if (routine := self._known.get(operations)) is None:
            if len(self._known) >= 4 * MOST_RUNS:
                self._known = {each.operations: each for each in self._runs | self._copies}
            routine = self._known[operations] = Routine(self, operations)
        return routine

    def run(self, routine: Routine) -> None:
        """Enqueue the routine's operations eagerly, and also capture them if the routine has run before."""
        capturable = all(self._programs[graph].capturable for graph in routine.graphs)
        if not routine.used or not capturable or routine.failures >= ATTEMPTS:
            return self._run_loose(routine)
        captured, most = (self._runs, MOST_RUNS) if routine.graphs else (self._copies, MOST_COPIES)
        if len(captured) >= most or sum(other.bytes for other in captured) > self._budget:
            self._forget(sorted(captured, key=lambda other: other.used)[: 1 + len(captured) // 8])
        free, enqueued = self.gpu.free_memory(), False
        try:
            routine.bound_operations = [
                partial(self.gpu.copy, each)
                if isinstance(each, Copy)
                else self._programs[each.graph].bind_for_capture(each.tensors)
                for each in routine.operations
            ]
            for (
                enqueue
            ) in routine.bound_operations:  # the eager run for this call, with any set-up that cannot be captured
                enqueue()
            enqueued = True
            routine.captured = self.gpu.capture(routine.bound_operations)
        except SeqdraftError as error:
            self.gpu.synchronize()  # before the bound operations are dropped
            routine.failures, routine.bound_operations = routine.failures + 1, []
            if not enqueued:  # a graph writes its caches in place, so running it again does no harm
                self._run_loose(routine)
            log.warning("A CUDA graph could not be captured, so that step runs more slowly. %s", error)
        else:
            routine.bytes = max(0, free - self.gpu.free_memory())
            captured.add(routine)

    def _run_loose(self, routine: Routine) -> None:
        for each in routine.operations:
            self.gpu.copy(each) if isinstance(each, Copy) else self._programs[each.graph].run(each.tensors)

    def forget_memory(self, span: range) -> None:
        def uses(operation: Operation) -> bool:
            if isinstance(operation, Copy):
                return operation.source in span or operation.target in span
            return any(tensor.address in span for tensor in operation.tensors)

        self._forget(each for each in self._runs | self._copies if any(map(uses, each.operations)))

    def forget_graph(self, graph: Graph) -> None:
        """Drop the captures that use this graph, whose workspace is about to be reallocated."""
        self._forget(each for each in self._runs if graph in each.graphs)

    def forget_all(self) -> None:
        self._forget(self._runs | self._copies)
        for routine in self._known.values():
            routine.bound_operations = []

    def _forget(self, routines: Iterable[Routine]) -> None:
        self.gpu.synchronize()
        for routine in list(routines):
            (self._runs if routine.graphs else self._copies).remove(routine)
            captured, routine.captured, routine.bound_operations = routine.captured, None, []
            self.gpu.discard(captured)
