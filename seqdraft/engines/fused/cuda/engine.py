"""A GPU engine with our kernels in place of every graph that has a plan. ONNX Runtime runs the others.

A plan is the list of kernel calls that does one graph's work. `engines/fused/plan.py` makes it.
"""

import math
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import Graph
from seqdraft.bundle.signatures import on_kernels
from seqdraft.engines.base import BYTE, Axis, Tensor
from seqdraft.engines.fused.calls import Buffer, Weight
from seqdraft.engines.fused.cuda import compiler, coverage
from seqdraft.engines.fused.cuda.launches import ARRIVALS, KernelLaunch, kernel_names, launches
from seqdraft.engines.fused.cuda.layout import Fragments, in_fragment_order, padded_shape
from seqdraft.engines.fused.cuda.tiling import MOST_SHARED, Tile, Tiling
from seqdraft.engines.fused.network import NetworkSpec
from seqdraft.engines.fused.plan import has_plan, plan
from seqdraft.engines.gpu.driver import CAPTURE_LOCK
from seqdraft.engines.gpu.engine import GpuEngine, GpuProgram, power_of_two
from seqdraft.engines.ort.cuda import CudaProvider
from seqdraft.errors import SeqdraftError

DEPENDENT_LAUNCH = (9, 0)  # the first compute capability with programmatic dependent launch
# The shapes of one graph whose kernel launches are cached. A CUDA graph needs its entry only while it is captured.
MAX_CACHED_SHAPES = 128


class FusedEngine(GpuEngine):
    targets = ("cuda", "portable")
    most_steps = 16

    def __init__(self, bundle: Bundle, index: int) -> None:
        super().__init__(bundle, "cuda", index)
        self._onnx = CudaProvider(bundle, self)
        self.kernels = coverage.describe(bundle)
        self.tiling = Tiling(self.driver.multiprocessors)
        self.functions: dict[str, Any] = {}  # by kernel name. The handles belong to this GPU's context
        self._modules: list[Any] = []
        self._fused: list[FusedProgram] = []
        self._networks: dict[Path, NetworkSpec | None] = {}
        self._weights: dict[tuple[NetworkSpec, str, np.dtype, bool], Tensor] = {}

    def bucket(self, axis: Axis, size: int) -> int:
        if axis == "block":  # a tile of tokens spans the batch's rows, so a short block needs little padding
            return min(power_of_two(size, 1), max(size, self._most("block")))
        return super().bucket(axis, size)

    def interface(self, graph: Graph) -> Graph:
        own = graph.path.parent == self._bundle.path and self.network(graph)
        return on_kernels(self._bundle.manifest, graph) if own else graph

    def network(self, graph: Graph) -> NetworkSpec | None:
        """The network whose plan stands in for this graph, if there is one."""
        if (folder := graph.path.parent) not in self._networks:
            self._networks[folder] = coverage.covered_network(self._bundle, folder)
        network = self._networks[folder]
        return network if network and has_plan(network, graph.role) else None

    def weight(self, network: NetworkSpec, wanted: Weight | Fragments) -> Tensor:
        """The weight on the device, uploaded at first use. Tied weights share one copy."""
        name, dtype = wanted.weight if isinstance(wanted, Fragments) else wanted
        key = network, network.weights.stored_name(name), dtype, isinstance(wanted, Fragments)
        if key not in self._weights:
            array = network.weights[name]
            shape, pieces = array.shape, iter([array])
            if isinstance(wanted, Fragments):
                shape, pieces = padded_shape(*shape), in_fragment_order(array, dtype, wanted.gated)
            tensor, done = self.allocate((math.prod(shape),), dtype, zeroed=False), 0
            for piece in pieces:
                self.upload(tensor.rows(done, piece.size), piece)
                done += piece.size
            self._weights[key] = tensor
        return self._weights[key]

    @contextmanager
    def only_tile(self, tile: Tile) -> Iterator[None]:
        """For the probe: force this tile for every GEMM that supports it. Existing CUDA graphs keep their tiles."""
        usual = self.tiling
        try:
            self._set_tiling(usual._replace(forced=tile))
            yield
        finally:
            self._set_tiling(usual)

    def poison_workspace(self) -> None:
        """For the probe: fill the activations' buffers with NaN."""
        for program in self._fused:
            for name, buffer in program.buffers.items():
                if name != ARRIVALS:
                    self.poison(buffer)

    def _set_tiling(self, tiling: Tiling) -> None:
        self.tiling = tiling
        for program in self._fused:
            program.forget_launches()

    def _open(self, graph: Graph) -> GpuProgram:
        if (network := self.network(graph)) is None:
            return self._onnx.open(graph)
        missing = [name for name in kernel_names(coverage.head_dims(network)) if name not in self.functions]
        made = compiler.compiled(missing, self._bundle.manifest.precision, self.driver.capability)
        with CAPTURE_LOCK:
            for name, (symbol, code) in zip(missing, made, strict=True):
                self._modules.append(self.driver.load_module(code))
                self.functions[name] = self.driver.function(self._modules[-1], symbol, MOST_SHARED)
        self._fused.append(FusedProgram(self, graph, network))
        return self._fused[-1]

    def _release(self) -> None:
        super()._release()
        while self._modules:
            with suppress(SeqdraftError):
                self.driver.unload_module(self._modules.pop())


class FusedProgram(GpuProgram):
    def __init__(self, engine: FusedEngine, graph: Graph, network: NetworkSpec) -> None:
        self._engine, self._graph, self._network = engine, graph, network
        self.buffers: dict[str, Tensor] = {}
        self._prepared = lru_cache(MAX_CACHED_SHAPES)(self._prepare)

    def run(self, tensors: tuple[Tensor, ...]) -> None:
        for launch in self._prepared(tensors):
            launch()

    def bind_for_capture(self, tensors: tuple[Tensor, ...]) -> Callable[[], None]:
        """The same shapes have been run, so the buffers are large enough and stay where they are."""
        return partial(self.run, tensors)

    def forget_launches(self) -> None:
        self._prepared.cache_clear()

    def close(self) -> None:
        self.forget_launches()

    def _prepare(self, tensors: tuple[Tensor, ...]) -> list[Callable[[], None]]:
        graph, gpu = self._graph, self._engine.driver
        named = dict(zip(graph.inputs + graph.outputs, tensors, strict=True))
        listed = launches(plan(self._network, graph.role, named), self._network.dtype, self._engine.tiling)
        self._allocate_buffers(listed)
        # The first kernel never overlaps earlier work, so a kernel can overlap only with kernels of the same plan.
        return [
            gpu.launcher(
                self._engine.functions[kernel],
                (grid, threads, shared),
                self._packed(fields),
                overlap=index > 0 and not listed[index - 1].runs_alone and gpu.capability >= DEPENDENT_LAUNCH,
            )
            for index, (kernel, grid, threads, shared, fields, _) in enumerate(listed)
        ]

    def _allocate_buffers(self, listed: Iterable[KernelLaunch]) -> None:
        """Replace any buffer that these launches outgrow, and drop the launches and captures that use the old one."""
        engine = self._engine
        fields = [each for launch in listed for field in launch.fields for each in _flat(field)]
        for name, size, dtype in {field for field in fields if isinstance(field, Buffer)}:
            if (old := self.buffers.get(name)) and old.nbytes >= size * dtype.itemsize:
                continue
            if old:
                self.forget_launches()
                engine.captures.forget_graph(self._graph)
                engine.free(self.buffers.pop(name))
            size = power_of_two(size * dtype.itemsize, 256)
            self.buffers[name] = engine.allocate((size,), BYTE, zeroed=name == ARRIVALS)

    def _packed(self, fields: tuple[Any, ...]) -> bytes:
        """Pack a kernel's argument struct as the compiler lays it out. Each struct has its spans before its scalars."""
        parts = []
        for field in fields:
            if isinstance(field, Weight | Fragments):
                field = self._engine.weight(self._network, field)
            if isinstance(field, Tensor):
                parts.append(struct.pack("Qq", field.address, math.prod(field.shape)))
            elif isinstance(field, Buffer):
                parts.append(struct.pack("Qq", self.buffers[field.name].address, field.size))
            elif isinstance(field, tuple):
                parts.append(self._packed(field))
            else:
                parts.append(bytes(16) if field is None else struct.pack("f" if type(field) is float else "i", field))
        packed = b"".join(parts)
        return packed + bytes(-len(packed) % 8)


def _flat(field: Any) -> tuple[Any, ...]:
    return field if type(field) is tuple else (field,)
