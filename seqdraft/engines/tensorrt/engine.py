"""TensorRT and TensorRT-RTX, driven directly."""

import logging
import shutil
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from seqdraft.bundle.cache import cache_folder, digest, lock
from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import Graph, aligned
from seqdraft.bundle.staging import staged_file
from seqdraft.engines.base import Axis, Tensor
from seqdraft.engines.gpu.driver import CAPTURE_LOCK, out_of_memory
from seqdraft.engines.gpu.engine import GpuEngine, GpuProgram
from seqdraft.engines.tensorrt import plans
from seqdraft.engines.tensorrt.child_process import compile_plans
from seqdraft.errors import SeqdraftError
from seqdraft.extras import install_command

log = logging.getLogger("seqdraft")

_errors: deque[str] = deque(maxlen=4)  # TensorRT's calls return False or None, and tell only the logger why


class TensorRTEngine(GpuEngine):
    targets = ("portable",)
    kernels = "TensorRT engines"

    def __init__(self, bundle: Bundle, index: int) -> None:
        self.library = plans.load_library()
        super().__init__(bundle, "tensorrt", index)
        self.hardware += f", {self.library.__name__} {self.library.__version__}"
        unfused = self.library.__name__ != plans.RTX and plans.release(self.library) < plans.FUSES_FP16
        if unfused and bundle.manifest.precision == "fp16":
            log.warning(
                "TensorRT %s does not fuse fp16 attention that sums in fp32, so it is slow and takes memory for every "
                "score. Upgrade to %d.%d, or use bf16 or the device cuda.",
                self.library.__version__,
                *plans.FUSES_FP16,
            )
        profile = self._profile = plans.built_profile(bundle)
        self._limits = {"batch": profile.max_batch, "source": profile.max_source, "block": profile.max_block + 1}
        self._limits |= {"edits": profile.max_edits, "capacity": aligned(bundle.manifest.capacity.cache)}

    def limit(self, axis: Axis) -> int | None:
        return self._limits.get(axis)

    def bucket(self, axis: Axis, size: int) -> int:
        return self._limits[axis] if axis == "capacity" else super().bucket(axis, size)

    def _open(self, graph: Graph) -> GpuProgram:
        plan = plans.plan_for(self._bundle, graph.path, self._profile, self.library, self.driver.name)
        if problem := plan.problem():
            bundled, plan = plan.path, plan.in_cache()
            with lock(plan.path, "build"):  # a second process waits for the first one's work
                if plan.problem():
                    log.warning(
                        "Building a TensorRT engine into the cache, which can take minutes. %s cannot be used: %s. "
                        "`seqdraft build` does this ahead of time.",
                        bundled,
                        problem,
                    )
                    self._bundle.check_weights()  # the plan is cached under the weights' checksum
                    self._build(plan)
        return TensorRTProgram(self, graph, plan)

    def _build(self, plan: plans.TensorRTPlan) -> None:
        with ExitStack() as undo:
            undo.callback(shutil.rmtree, plan.path.parent, ignore_errors=True)  # the files may change under the builder
            with self._bundle.folder_at(plan.graph.parent).on_disk() as folder:
                compile_plans([replace(plan, graph=folder / plan.graph.name)], self.driver.index)
            undo.pop_all()


class TensorRTProgram(GpuProgram):
    """A plan with one execution context for eager runs, and a context for each CUDA graph that is never rebound.

    The contexts take turns on one stream, so they share one workspace, as large as the shapes so far need.
    """

    def __init__(self, owner: TensorRTEngine, graph: Graph, plan: plans.TensorRTPlan) -> None:
        trt = owner.library
        self._owner, self._graph, self._plan, self._gpu = owner, graph, plan, owner.driver
        self._rtx = trt.__name__ == plans.RTX
        self._runtime = trt.Runtime(_logger(trt))
        with CAPTURE_LOCK:
            self._engine = engine = self._check(self._runtime.deserialize_cuda_engine(plan.path.read_bytes()), "load")
        self._config = engine.create_runtime_config()
        self._config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if self._rtx:
            # TensorRT-RTX's contexts compile kernels, and share them through this cache. By default it would swap in
            # specialised kernels later, which a CUDA graph would miss and which could change rounding between runs.
            self._kernels: Any = self._config.create_runtime_cache()
            self._kernels_file = cache_folder() / "kernels" / digest(plan.recipe, self._gpu.name)
            self._load_kernels()
            self._config.set_runtime_cache(self._kernels)
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            self._config.dynamic_shapes_kernel_specialization_strategy = eager
        self._context = self._new_context()
        self._workspace: Tensor | None = None

    def run(self, tensors: tuple[Tensor, ...]) -> None:
        self._bind(self._context, tensors)
        self._enqueue(self._context)
        self.capturable = not self._rtx or self._context.is_stream_capturable(self._gpu.stream)

    def bind_for_capture(self, tensors: tuple[Tensor, ...]) -> Callable[[], None]:
        """The same shapes have been run, so the workspace is large enough and stays where it is."""
        self._bind(context := self._new_context(), tensors)
        return partial(self._enqueue, context)

    def close(self) -> None:
        if self._rtx:
            self._save_kernels()
        # Each TensorRT object must be destroyed before the object that created it.
        self._context = self._config = self._kernels = None
        self._engine = self._runtime = None

    def _load_kernels(self) -> None:
        """TensorRT-RTX checks that the cached kernels are for this GPU and driver, and otherwise starts afresh."""
        with suppress(OSError):
            self._kernels.deserialize(self._kernels_file.read_bytes())

    def _save_kernels(self) -> None:
        if (kernels := self._kernels.serialize()) is None:
            return
        try:
            self._kernels_file.parent.mkdir(parents=True, exist_ok=True)
            with staged_file(self._kernels_file) as staged:
                staged.write_bytes(memoryview(kernels))
        except OSError as error:
            log.warning("Could not save %s, so its kernels will be compiled again: %s", self._kernels_file, error)

    def _new_context(self) -> Any:
        context = self._check(self._engine.create_execution_context(self._config), "prepare")
        self._check(context.set_optimization_profile_async(0, self._gpu.stream), "select the profile of")
        self._gpu.synchronize()
        return context

    def _bind(self, context: Any, tensors: Sequence[Tensor]) -> None:
        for name, tensor in zip(self._graph.inputs + self._graph.outputs, tensors, strict=True):
            if name in self._graph.inputs:
                self._check(context.set_input_shape(name, tensor.shape), f"give {name} the shape {tensor.shape} in")
            self._check(context.set_tensor_address(name, tensor.address), f"bind {name} of")
        size = context.update_device_memory_size_for_shapes()
        if self._workspace is None or self._workspace.nbytes < size:
            if (old := self._workspace) is not None:
                self._workspace = None
                self._owner.captures.forget_graph(self._graph)
                self._owner.free(old)
            self._workspace = self._owner.allocate((size + size // 4 + 256,), np.dtype(np.uint8))
        context.set_device_memory(self._workspace.address, self._workspace.nbytes)

    def _enqueue(self, context: Any) -> None:
        self._check(context.execute_async_v3(self._gpu.stream), "run")

    def _check(self, result: Any, action: str) -> Any:
        if result is not None and result is not False:
            return result
        reason = " ".join(_errors) or "it gave no reason"
        _errors.clear()
        if "outofmemory" in reason.lower().replace(" ", ""):
            raise out_of_memory(self._plan.path.name)
        advice = f"TensorRT-RTX is for {plans.RTX_CARDS}. Others need `{install_command('tensorrt')}`. " * self._rtx
        raise SeqdraftError(
            f"TensorRT could not {action} {self._plan.path} on {self._gpu.name}: {reason.rstrip('.')}. "
            f"{advice}Build again with `seqdraft build --force`, or use the device cuda."
        )


@cache
def _logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given, for as long as the process lives."""

    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            log.debug("TensorRT: %s", message)
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                _errors.append(message)

    return Logger()
