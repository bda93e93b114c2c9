"""The CPU engine with our kernels in place of the graphs of the model, its twin and its trained drafters.

ONNX Runtime runs the other graphs.
"""

from collections.abc import Sequence
from functools import partial

from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import Graph
from seqdraft.bundle.signatures import chain_graph, on_kernels
from seqdraft.engines.base import Axis, Tensor
from seqdraft.engines.fused.cpu import coverage
from seqdraft.engines.fused.cpu.half_caches import FLOAT, HALF, WideningProgram, with_cross_caches
from seqdraft.engines.fused.cpu.library import instruction_sets, kernels
from seqdraft.engines.fused.cpu.program import CompiledPlan
from seqdraft.engines.fused.network import NetworkSpec, network_for
from seqdraft.engines.host import HostEngine, HostProgram
from seqdraft.engines.ort.cpu import CpuEngine
from seqdraft.errors import Option, SeqdraftError

# The kernels have little fixed overhead, so one more token costs a larger share of a pass where arithmetic is slower.
TOKEN_COSTS, TOKEN_COST = {"AVX2 for Zen 1 and 2": 0.45, "AVX2": 0.3}, 0.2
DONE, NO_MEMORY, READ_FAILED, CANCELLED = range(4)  # a run's status codes, which must match kernels/program.h


class NativeEngine(HostEngine):
    def __init__(self, bundle: Bundle, threads: int | None = None, sets: Sequence[str] | None = None) -> None:
        """The engine uses the first of the instruction `sets`, which default to all that the processor supports."""
        super().__init__(bundle, threads)
        self._onnx = CpuEngine(bundle, self.threads)  # its sessions run on this engine's buffers
        self.token_cost = self._onnx.token_cost
        self._sets = instruction_sets() if sets is None else sets
        self.kernels = coverage.describe(bundle, self._sets)
        self._roles = coverage.covered_roles(bundle, self._sets)
        self.keys_by_position = self.skips_padding = bool(self._roles)
        if self._roles:
            self.twin_token_cost = TOKEN_COSTS.get(self._sets[0], TOKEN_COST)
            self.token_cost = self.twin_token_cost if bundle.manifest.precision == "int8" else self.token_cost
        # An int8 model uses 16 bits for its encoder's attention, and for its cross-attention caches.
        self.integer_attention = bundle.manifest.precision == "int8" and "encoder" in self._roles
        self._half_caches = self.integer_attention
        self._context: int | None = None

    def bucket(self, axis: Axis, size: int) -> int:
        return size if axis == "source" and "encoder" in self._roles else self._onnx.bucket(axis, size)

    def trim(self) -> None:
        if self._context:
            kernels().seqdraft_trim(self._context)
        self._programs = {graph: each for graph, each in self._programs.items() if isinstance(each, NativeProgram)}
        self._onnx.trim()
        super().trim()

    def close(self) -> None:
        context, self._context = self._context, None
        if context:
            kernels().seqdraft_close(context)
        self._onnx.close()
        super().close()

    def interface(self, graph: Graph) -> Graph:
        graph = on_kernels(self._bundle.manifest, graph) if self._covers(graph) else graph
        return with_cross_caches(graph, HALF) if self._half_caches else graph

    def chain_graph(self, graph: Graph) -> Graph | None:
        return chain_graph(graph) if self._drafter(graph) else None

    def _covers(self, graph: Graph) -> bool:
        return graph.path.parent == self._bundle.path and graph.role in self._roles

    def _open(self, graph: Graph) -> HostProgram:
        if not self._covers(graph) and (drafter := self._drafter(graph)):
            return NativeProgram(CompiledPlan(graph, drafter), self._open_context())
        if not self._covers(graph):
            self.skips_padding &= graph.role not in ("draft", "quantised")  # ONNX Runtime attends over the padding too
            if self._half_caches and (wide := with_cross_caches(graph, FLOAT)) != graph:
                return WideningProgram(self, graph, self._onnx.program(wide))
            return self._onnx.program(graph)
        plan = CompiledPlan(graph, network_for(self._bundle, graph.role), integer_attention=self.integer_attention)
        return NativeProgram(plan, self._open_context())

    def _drafter(self, graph: Graph) -> NetworkSpec | None:
        """The trained drafter that the graph belongs to, if the kernels run that graph."""
        if not self._roles or graph.role not in ("draft", "quantised", "chain", "source"):
            return None
        if graph.role == "source" and "memory" not in graph.inputs:  # a drafter's own encoder stays on ONNX Runtime
            return None
        return coverage.covered_drafter(self._bundle, graph.path.parent)

    def _open_context(self) -> int:
        """The kernels' context, which holds their threads and working memory."""
        self._context = self._context or kernels().seqdraft_open(instruction_sets().index(self._sets[0]), self.threads)
        if not self._context:
            raise SeqdraftError(f"Could not start {self.threads} threads. Lower ", Option("threads"), ".")
        return self._context


class NativeProgram:
    def __init__(self, program: CompiledPlan, context: int) -> None:
        self.program, self._context, self._table = program, context, program.table.ctypes.data
        self._run = kernels().seqdraft_run
        self._bound: tuple[tuple[Tensor, ...], bytes] = (), b""

    def run(self, tensors: tuple[Tensor, ...]) -> None:
        if tensors is not self._bound[0]:
            self._bound = tensors, self.program.binding(tensors)
        run = partial(self._run, self._context, self.program.code, self._table, self._bound[1])
        file = self.program.file
        status = file.unchanged(run) if file else run()  # running again with the same inputs gives the same caches
        if status == NO_MEMORY:
            raise SeqdraftError("Out of memory for the kernels' buffers. Lower ", Option("batch_size"), ".")
        if status == READ_FAILED and file:
            raise file.unreadable("the system refused to read an embedding")

    def cancel(self, cancelled: bool) -> None:
        kernels().seqdraft_cancel(self._context, cancelled)
