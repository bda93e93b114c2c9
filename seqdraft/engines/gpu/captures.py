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

# The most CUDA graphs that run ONNX graphs, and that only copy. Beyond these limits, the least recently used are
# evicted. Copies between slots come in far more forms than steps do, so they must not share a limit with steps.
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


class OperationSequence:
    """A callable that enqueues a sequence of operations, as one CUDA graph launch from the third call on."""

    def __init__(self, owner: "Captures", operations: tuple[Operation, ...]) -> None:
        self._owner, self.operations = owner, operations
        self.graphs = {operation.graph for operation in operations if not isinstance(operation, Copy)}
        self.captured: Any = None
        self.bound_operations: list[Callable[[], None]] = []
        self.last_used = self.failures = self.bytes = 0  # `bytes` is the capture's device memory

    def __call__(self) -> None:
        owner = self._owner
        if self.captured is not None:
            owner.gpu.replay(self.captured)
        else:
            owner.run(self)
        self.last_used = next(owner.clock)


class Captures:
    """An LRU cache of CUDA graphs, keyed by the operations and the addresses that each one replays."""

    def __init__(self, gpu: Gpu, programs: Mapping[Graph, GpuProgram], free_memory: int) -> None:
        self.gpu, self._programs, self._budget = gpu, programs, MOST_MEMORY * free_memory
        self.clock = itertools.count(1)
        self._known: dict[tuple[Operation, ...], OperationSequence] = {}
        self._runs: set[OperationSequence] = set()
        self._copies: set[OperationSequence] = set()

    def sequence(self, operations: tuple[Operation, ...]) -> OperationSequence:
        if (sequence := self._known.get(operations)) is None:
            if len(self._known) >= 4 * MOST_RUNS:
                self._known = {each.operations: each for each in self._runs | self._copies}
            sequence = self._known[operations] = OperationSequence(self, operations)
        return sequence

    def run(self, sequence: OperationSequence) -> None:
        """Enqueue the sequence's operations eagerly, and also capture them if the sequence has run before."""
        capturable = all(self._programs[graph].capturable for graph in sequence.graphs)
        if not sequence.last_used or not capturable or sequence.failures >= ATTEMPTS:
            return self._run_eagerly(sequence)
        captured, most = (self._runs, MOST_RUNS) if sequence.graphs else (self._copies, MOST_COPIES)
        if len(captured) >= most or sum(other.bytes for other in captured) > self._budget:
            self._forget(sorted(captured, key=lambda other: other.last_used)[: 1 + len(captured) // 8])
        free, enqueued = self.gpu.free_memory(), False
        try:
            sequence.bound_operations = [
                partial(self.gpu.copy, each)
                if isinstance(each, Copy)
                else self._programs[each.graph].bind_for_capture(each.tensors)
                for each in sequence.operations
            ]
            # This is the eager run for this call. It also does any set-up that cannot be captured.
            for enqueue in sequence.bound_operations:
                enqueue()
            enqueued = True
            sequence.captured = self.gpu.capture(sequence.bound_operations)
        except SeqdraftError as error:
            self.gpu.synchronize()  # before the bound operations are dropped
            sequence.failures, sequence.bound_operations = sequence.failures + 1, []
            if not enqueued:  # a graph writes its caches in place, so running it again does no harm
                self._run_eagerly(sequence)
            log.warning("A CUDA graph could not be captured, so that step runs more slowly. %s", error)
        else:
            sequence.bytes = max(0, free - self.gpu.free_memory())
            captured.add(sequence)

    def _run_eagerly(self, sequence: OperationSequence) -> None:
        for each in sequence.operations:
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
        for sequence in self._known.values():
            sequence.bound_operations = []

    def _forget(self, sequences: Iterable[OperationSequence]) -> None:
        self.gpu.synchronize()
        for sequence in list(sequences):
            (self._runs if sequence.graphs else self._copies).remove(sequence)
            captured, sequence.captured, sequence.bound_operations = sequence.captured, None, []
            self.gpu.discard(captured)
