"""TensorRT's runtime without a GPU. The plans are the real builder's; each runs as the graph that it came from."""

import hashlib
import math
import weakref

import tensorrt_rtx as real

from seqdraft.bundle.cache import cache_folder
from seqdraft.bundle.drafters import portable_graphs
from seqdraft.engines.tensorrt import plans
from seqdraft.engines.tensorrt.adapt import adapted_model
from seqdraft.engines.tensorrt.child_process import input_ranges
from tests.engines.double.driver import imitates, require
from tests.engines.double.kernel import kernel


class Library:
    """The real module, but for `Runtime`. `bundles` are those whose plans it can recognise."""

    def __init__(self, device, bundles):
        self.Runtime = lambda logger: Runtime(self, logger)
        self.device, self.bundles = device, bundles
        self.failure = None  # what loading a plan should log before it fails

    def __getattr__(self, name):
        return getattr(real, name)

    def source_of(self, plan):
        """-> the graph and the recipe of a plan's bytes"""
        checksum = hashlib.sha256(plan).hexdigest()
        for bundle in self.bundles:
            for path in (*bundle.path.glob("engines/*.json"), *cache_folder().glob("engines/*/*.json")):
                if (receipt := plans.read_receipt(path)) and receipt.plan.sha256 == checksum:
                    for graph in (graph.path for graph in portable_graphs(bundle)):
                        if plans.plan_for(bundle, graph, receipt.recipe.profile, real, "").recipe == receipt.recipe:
                            return graph, receipt.recipe
        return require(False, "a damaged or stale plan was loaded")


@imitates(real.Runtime)
class Runtime:
    def __init__(self, library, logger):
        require(isinstance(logger, real.ILogger), "not a logger")
        self._library, self._logger = library, logger

    def deserialize_cuda_engine(self, plan):
        require(self._library.device.contexts, "no current context")
        if self._library.failure:
            return self._logger.log(real.ILogger.Severity.ERROR, self._library.failure)
        return Engine(self._library.device, self._logger, *self._library.source_of(plan))


@imitates(real.ICudaEngine)
class Engine:
    def __init__(self, device, logger, graph, recipe):
        self._device, self._logger, self._kernel = device, logger, kernel(graph, recipe.capacity)
        self._ranges = input_ranges(adapted_model(graph, recipe.capacity), recipe)
        self._names = self._kernel.inputs + self._kernel.outputs

    def create_runtime_config(self):
        return Config()

    def create_execution_context(self, config):
        require(
            config._strategy == real.ExecutionContextAllocationStrategy.USER_MANAGED, "a workspace for each context"
        )
        if self._device.context_bytes > self._device.free_bytes():
            return self._logger.log(real.ILogger.Severity.ERROR, "Cuda Runtime (out of memory)")
        return Context(self, config._cache)


@imitates(real.IRuntimeConfig)
class Config:
    __slots__ = ("_cache", "_strategy", "dynamic_shapes_kernel_specialization_strategy")

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        return RuntimeCache()

    def set_runtime_cache(self, cache):
        self._cache = cache
        return True


@imitates(real.IRuntimeCache)
class RuntimeCache:
    """Holds the shapes whose kernels have been compiled."""

    def __init__(self):
        self._shapes = set()

    def serialize(self):
        return "\n".join(self._shapes).encode()

    def deserialize(self, blob):
        self._shapes = set(bytes(blob).decode().splitlines())
        return True


@imitates(real.IExecutionContext)
class Context:
    def __init__(self, engine, cache):
        self._engine, self._device, self._compiled = engine, engine._device, cache._shapes
        self._shapes, self._addresses, self._workspace = {}, {}, None
        self._profile = None
        self._enqueued = None  # the shapes of the latest call outside a capture
        self._device.bytes -= self._device.context_bytes
        weakref.finalize(
            self,
            lambda device, size: setattr(device, "bytes", device.bytes + size),
            self._device,
            self._device.context_bytes,
        )

    def set_optimization_profile_async(self, index, stream):
        require(index == 0, "there is no such profile")
        self._device.enqueue(stream, lambda: None)
        self._profile = index
        return True

    def set_input_shape(self, name, shape):
        require(self._profile is not None, "a shape before a profile")
        least, _, most = self._engine._ranges[name]
        inside = all(low <= size <= high for low, size, high in zip(least, shape, most, strict=True))
        require(inside, f"{name} has the shape {shape}, outside the profile")
        require(all(type(size) is int for size in shape), "a shape of something other than ints")
        self._shapes[name] = shape
        return True

    def set_tensor_address(self, name, address):
        require(name in self._engine._names, f"there is no tensor {name}")
        require(address % 256 == 0, f"{name} is not aligned to 256 bytes")
        self._addresses[name] = address
        return True

    def update_device_memory_size_for_shapes(self):
        return sum(map(math.prod, self._engine._kernel.shapes(self._shapes).values()))

    def set_device_memory(self, address, size):
        require(address % 256 == 0, "the workspace is not aligned to 256 bytes")
        self._workspace = (address, size)

    def is_stream_capturable(self, stream):
        return True

    def execute_async_v3(self, stream):
        run = self._engine._kernel.work(self._device, self._shapes, self._addresses)
        require(self._workspace and self._workspace[1] >= self.update_device_memory_size_for_shapes(), "no workspace")
        _, workspace_alive = self._device.view(*self._workspace)
        self._device.calls["enqueues"] += 1
        self._device.calls["compilations"] += str(self._shapes) not in self._compiled
        self._compiled.add(str(self._shapes))
        state, context = self._state(), weakref.ref(self)
        captured = stream in self._device.recording
        if captured:
            require(self._enqueued == self._shapes, "a capture straight after a change of shape")
        self._enqueued = dict(self._shapes)

        def work():
            workspace_alive()
            require(context() is not None, "a context was destroyed before its work ran")
            require(not captured or context()._state() == state, "a replay after a shape or an address changed")
            run()

        self._device.enqueue(stream, work)
        return True

    def _state(self):
        return dict(self._shapes), dict(self._addresses), self._workspace
