"""TensorRT and TensorRT-RTX, driven directly."""

import logging
from collections import deque
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.staging import lock
from seqdraft.engines.base import Axis, Tensor
from seqdraft.engines.gpu.driver import out_of_memory
from seqdraft.engines.gpu.engine import GpuEngine, Program
from seqdraft.engines.tensorrt import plans
from seqdraft.engines.tensorrt.child_process import compile_plans
from seqdraft.errors import SeqdraftError

log = logging.getLogger("seqdraft")

_errors: deque[str] = deque(maxlen=4)  # TensorRT's calls return False or None, and tell only the logger why


class TensorRTEngine(GpuEngine):
    def __init__(self, bundle: Bundle, index: int) -> None:
        self.library = plans.load_library()
        super().__init__(bundle, "tensorrt", index)
        self.hardware += f", {self.library.__name__} {self.library.__version__}"
        self._bundle, self._profile = bundle, plans.built_profile(bundle)
        self._limits = {axis: largest for axis, (_, _, largest) in self._profile.ranges().items()}

    def limit(self, axis: Axis) -> int | None:
        return self._limits.get(axis)

    def _open(self, graph: Path) -> Program:
        plan = plans.plan_for(self._bundle, graph, self._profile, self.library, self.gpu.name)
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
                    self._bundle.check_files(weights=True)  # the plan is filed under their checksum
                    compile_plans([plan], self.gpu.index)
        return TensorRTProgram(self, plan)


class TensorRTProgram(Program):
    """A plan with one context for plain calls, and one more for each capture, which must never change again.

    The contexts take turns on one stream, so they share one workspace, as large as the shapes so far need.
    """

    def __init__(self, owner: TensorRTEngine, plan: plans.Plan) -> None:
        trt = owner.library
        self._owner, self._plan, self._gpu = owner, plan, owner.gpu
        self._rtx = trt.__name__ == plans.RTX
        self._runtime = trt.Runtime(_logger(trt))
        self._engine = engine = self._check(self._runtime.deserialize_cuda_engine(plan.path.read_bytes()), "load")
        self.names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self._inputs = [engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT for name in self.names]
        self._config = engine.create_runtime_config()
        self._config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if self._rtx:
            # Its contexts compile kernels, and share them through this cache. Left to itself it would swap
            # better ones in later, which a capture would miss and which could change a rounding between runs.
            self._kernels = self._config.create_runtime_cache()
            self._config.set_runtime_cache(self._kernels)
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            self._config.dynamic_shapes_kernel_specialization_strategy = eager
        self._context = self._new_context()
        self._workspace: Tensor | None = None

    def run(self, tensors: Sequence[Tensor]) -> None:
        self._bind(self._context, tensors)
        self._enqueue(self._context)

    def capture(self, tensors: Sequence[Tensor]) -> Any:
        if self._rtx and not self._context.is_stream_capturable(self._gpu.stream):
            return self.run(tensors)
        context = self._new_context()
        self._bind(context, tensors)
        self._enqueue(context)  # does this call's work, and the set-up after a change of shape that cannot be captured
        self._gpu.synchronize()
        return self._gpu.capture(lambda: self._enqueue(context)), context

    def replay(self, captured: Any) -> None:
        self._gpu.replay(captured[0])

    def discard(self, captured: Any) -> None:
        self._gpu.discard(captured[0])

    def close(self) -> None:
        # Each must go before what made it.
        self._context = self._config = self._kernels = None
        self._engine = self._runtime = None

    def _new_context(self) -> Any:
        context = self._check(self._engine.create_execution_context(self._config), "prepare")
        self._check(context.set_optimization_profile_async(0, self._gpu.stream), "select the profile of")
        self._gpu.synchronize()
        return context

    def _bind(self, context: Any, tensors: Sequence[Tensor]) -> None:
        for name, is_input, tensor in zip(self.names, self._inputs, tensors, strict=True):
            if is_input:
                self._check(context.set_input_shape(name, tensor.shape), f"give {name} the shape {tensor.shape} in")
            self._check(context.set_tensor_address(name, tensor.address), f"bind {name} of")
        size = context.update_device_memory_size_for_shapes()
        if self._workspace is None or self._workspace.nbytes < size:
            if (old := self._workspace) is not None:
                self._workspace = None
                self._owner.forget(self._plan.graph)
                self._owner.free(old)
            self._workspace = self._owner.allocate((size + size // 4 + 256,), np.dtype(np.uint8))
        context.set_device_memory(self._workspace.address, self._workspace.nbytes)

    def _enqueue(self, context: Any) -> None:
        self._check(context.execute_async_v3(self._gpu.stream), "run")

    def _check(self, result: Any, action: str) -> Any:
        if result is not None and result is not False:
            return result
        said = " ".join(_errors) or "it gave no reason"
        _errors.clear()
        if "outofmemory" in said.lower().replace(" ", ""):
            raise out_of_memory(self._plan.path.name)
        advice = 'TensorRT-RTX is for RTX cards; others need pip install ".[tensorrt]". ' * self._rtx
        raise SeqdraftError(
            f"TensorRT could not {action} {self._plan.path} on {self._gpu.name}: {said.rstrip('.')}. "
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
