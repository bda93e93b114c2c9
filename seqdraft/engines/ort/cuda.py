"""ONNX Runtime's CUDA provider, bound to our buffers and running on our stream.

We capture the CUDA graphs ourselves. The provider's own captures hold one ONNX graph each, belong to one thread, are
never freed, and forbid every other thread to allocate meanwhile.
"""

import logging
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache, cached_property, partial
from typing import Any

import onnxruntime as ort

from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import Graph, Graphs
from seqdraft.bundle.held import HeldFolder
from seqdraft.engines.base import Tensor
from seqdraft.engines.gpu.driver import CAPTURE_LOCK, Gpu, out_of_memory
from seqdraft.engines.gpu.engine import GpuEngine, GpuProgram
from seqdraft.engines.ort.binding import BoundSession, element_type, mapped_weights
from seqdraft.errors import SeqdraftError
from seqdraft.extras import install_command, pip_command

log = logging.getLogger("seqdraft")

PROVIDER = "CUDAExecutionProvider"
_WARNING, _ERROR = 2, 3  # ONNX Runtime's log levels


class CudaEngine(GpuEngine):
    def __init__(self, bundle: Bundle, index: int, name: str = "cuda") -> None:
        """The device `cuda-portable` runs the graphs that TensorRT compiles, and not the provider's own lowering."""
        super().__init__(bundle, "cuda", index)
        self.device = f"{name}:{index}"
        self.targets = ("portable",) if name == "cuda-portable" else ("cuda", "portable")
        self._provider = CudaProvider(bundle, self)

    def _open(self, graph: Graph) -> GpuProgram:
        return self._provider.open(graph)


class CudaProvider:
    """Opens a bundle's graphs on ONNX Runtime, for an engine whose stream and buffers they then use."""

    def __init__(self, bundle: Bundle, engine: GpuEngine) -> None:
        self._bundle, self._engine = bundle, engine

    def open(self, graph: Graph) -> GpuProgram:
        if PROVIDER not in ort.get_available_providers():
            raise SeqdraftError(
                "This ONNX Runtime has no CUDA provider: the onnxruntime wheel has probably displaced "
                f"onnxruntime-gpu. Run `{pip_command('uninstall', 'onnxruntime', 'onnxruntime-gpu')}`, "
                f"and then `{install_command('cuda')}`."
            )
        _preload_libraries()
        embeds = graph.path.parent == self._bundle.path and graph.role in ("encoder", "verify")
        return CudaProgram(
            graph,
            self._engine.driver,
            self._tied_embedding if embeds else {},
            self._bundle.folder_at(graph.path.parent),
        )

    @cached_property
    def _tied_embedding(self) -> dict[str, Any]:
        """The embedding that the encoder and the decoder share, on the device once for both."""
        names = ("encoder.embedding", "decoder.embedding")
        source, target = (mapped_weights(self._bundle, [name]) for name in names)
        tied = {}
        for name in source.keys() & target.keys():
            tensor = self._engine.allocate(source[name].shape, source[name].dtype)
            self._engine.upload(tensor, source[name])
            # An I/O binding is the only way to wrap a device address as an OrtValue, so open the smallest graph.
            small = Graphs(self._bundle.path, self._bundle.manifest.graphs, self._engine.targets)["splice"]
            host = BoundSession(small, ort.SessionOptions(), ["CPUExecutionProvider"], folder=self._bundle.folder)
            binding = host.session.io_binding()
            place = element_type(tensor), tensor.shape, tensor.address
            binding.bind_output(small.outputs[0], "cuda", self._engine.driver.index, *place)
            tied[name] = binding.get_outputs()[0]
        return tied


class CudaProgram(GpuProgram):
    def __init__(self, graph: Graph, gpu: Gpu, weights: dict[str, Any], folder: HeldFolder) -> None:
        self._graph, self._gpu, self._weights, self._folder = graph, gpu, weights, folder
        self._options = ort.RunOptions()
        self._options.add_run_config_entry("gpu_graph_id", "-1")  # so that the provider captures nothing itself
        self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        try:
            self._session = self._open_session()
        except SeqdraftError:  # if the session loads without capture, the provider refused only `enable_cuda_graph`
            self.capturable = False
            self._session = self._open_session()
            log.warning("The CUDA provider leaves part of %s to the CPU: it runs slowly, without capture.", graph.path)

    def run(self, tensors: tuple[Tensor, ...]) -> None:
        if not self.capturable:  # an input that a CPU node reads is copied when it is bound, and not on our stream
            self._gpu.synchronize()
            self._session.unbind()
        try:
            self._session.run(tensors, self._options if self.capturable else None)
        except Exception as error:  # ONNX Runtime's errors share no other base class
            if _is_out_of_memory(error):
                raise out_of_memory(f"the activations of {self._graph.path.name}") from error
            raise SeqdraftError(f"The CUDA provider failed on {self._graph.path}: {error}") from error

    def bind_for_capture(self, tensors: tuple[Tensor, ...]) -> Callable[[], None]:
        """Activations lie in the session's arena, which never shrinks, so their addresses stay valid for a capture."""
        return partial(self.run, tensors)

    def close(self) -> None:
        del self._session

    def _open_session(self) -> BoundSession:
        settings = {
            "device_id": str(self._gpu.index),
            "user_compute_stream": str(self._gpu.stream),
            "use_tf32": "0",
            # Otherwise attention changes to cuDNN's, with a plan for each shape, once a CUDA torch has been imported.
            "enable_cudnn": "0",
            "enable_cuda_graph": str(int(self.capturable)),  # makes the provider refuse a graph that copies to the host
        }
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1  # only shapes are worked out on the CPU
        options.enable_mem_pattern = False  # a memory pattern would allocate a new block for every shape
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        for name, weight in self._weights.items():
            options.add_initializer(name, weight)
        ort.set_default_logger_severity(_ERROR)  # silences a warning that the provider is built in and not a plug-in
        try:
            with CAPTURE_LOCK:
                memory = "cuda", self._gpu.index
                session = BoundSession(self._graph, options, [(PROVIDER, settings)], memory, folder=self._folder)
        except SeqdraftError as error:
            if _is_out_of_memory(error):
                raise out_of_memory(f"the weights of {self._graph.path.name}") from error
            raise
        finally:
            ort.set_default_logger_severity(_WARNING)
        if PROVIDER not in session.session.get_providers():  # ONNX Runtime silently falls back to the CPU
            raise SeqdraftError(
                "ONNX Runtime could not start its CUDA provider. "
                f"It needs CUDA 13's libraries. Run: {install_command('cuda')}"
            )
        return session


def _is_out_of_memory(error: Exception) -> bool:
    """ONNX Runtime has no error code for running out of memory, so match the text of the error."""
    return any(sign in str(error).lower() for sign in ("out of memory", "failed to allocate", "alloc_failed"))


@cache
def _preload_libraries() -> None:
    """NVIDIA's wheels put their libraries where the system's loader does not look."""
    with redirect_stdout(sys.stderr):  # `preload_dlls` prints missing libraries, and stdout may carry the results
        ort.preload_dlls(cudnn=False)
