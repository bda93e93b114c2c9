"""ONNX Runtime's CUDA provider, bound to our buffers and running on our stream."""

import logging
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import onnxruntime as ort

from seqdraft.bundle.folder import Bundle
from seqdraft.engines.base import Tensor
from seqdraft.engines.gpu.driver import Gpu, out_of_memory
from seqdraft.engines.gpu.engine import MAX_CAPTURES, GpuEngine, Program
from seqdraft.engines.ort.binding import BoundSession
from seqdraft.errors import SeqdraftError

log = logging.getLogger("seqdraft")

PROVIDER = "CUDAExecutionProvider"
_UNCAPTURED = -1  # the `gpu_graph_id` of a plain run; 0 is reserved

T = TypeVar("T")


class CudaEngine(GpuEngine):
    def __init__(self, bundle: Bundle, index: int) -> None:
        super().__init__(bundle, "cuda", index)
        # The provider keeps its captures for each thread, and ours come from any, so one thread makes its calls.
        self._worker = ThreadPoolExecutor(1, "seqdraft-cuda")

    def _open(self, graph: Path) -> Program:
        if PROVIDER not in ort.get_available_providers():
            raise SeqdraftError(
                "This ONNX Runtime has no CUDA provider: the onnxruntime wheel has probably displaced "
                'onnxruntime-gpu. Run: pip uninstall -y onnxruntime onnxruntime-gpu && pip install ".[cuda]"'
            )
        _preload_libraries()
        return CudaProgram(graph, self.gpu, self._on_worker)

    def _on_worker(self, work: Callable[[], T]) -> T:
        def in_context() -> T:
            with self.gpu:
                return work()

        future = self._worker.submit(in_context)
        try:
            return future.result()
        except KeyboardInterrupt:
            wait([future])  # the caller goes on to free buffers that the work is using
            raise

    def close(self) -> None:
        super().close()
        self._worker.shutdown(wait=False)


class CudaProgram(Program):
    def __init__(self, graph: Path, gpu: Gpu, on_worker: Callable[[Callable[[], Any]], Any]) -> None:
        self._graph, self._gpu, self._on_worker = graph, gpu, on_worker
        self._ids = 0
        self._plain = _run_options(_UNCAPTURED)
        self._capturable = True
        try:
            self._session = on_worker(self._connect)
        except SeqdraftError as error:
            if "cannot use the graph capture feature" not in str(error):
                raise
            log.warning("The CUDA provider leaves part of %s to the CPU, so it runs slowly, without capture.", graph)
            self._capturable = False
            self._session = on_worker(self._connect)
        self.names = self._session.names

    def run(self, tensors: Sequence[Tensor]) -> None:
        if self._capturable:
            self._run(tensors, self._plain)
        else:  # an input that a CPU node reads is copied when it is bound, and not on our stream
            self._gpu.synchronize()
            self._session.unbind()
            self._run(tensors, None)

    def capture(self, tensors: Sequence[Tensor]) -> Any:
        if not self._capturable or self._ids >= 2 * MAX_CAPTURES:
            return self.run(tensors)
        self._ids += 1
        captured = (tensors, _run_options(self._ids))
        self._run(*captured)
        return captured

    def replay(self, captured: Any) -> None:
        self._run(*captured)

    def discard(self, captured: Any) -> None:
        """The provider keeps a capture until its session ends. Its id is never used again, and ids are bounded."""

    def close(self) -> None:
        del self._session

    def _connect(self) -> BoundSession:
        settings = {
            "device_id": str(self._gpu.index),
            "user_compute_stream": str(self._gpu.stream),
            "use_tf32": "0",
            "enable_cuda_graph": str(int(self._capturable)),
        }
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1  # only shapes are worked out on the CPU
        try:
            session = BoundSession(self._graph, options, [(PROVIDER, settings)], ("cuda", self._gpu.index))
        except SeqdraftError as error:
            if _is_out_of_memory(error):
                raise out_of_memory(f"the weights of {self._graph.name}") from error
            raise
        if PROVIDER not in session.session.get_providers():  # it gives a CPU session rather than fail
            raise SeqdraftError(
                'ONNX Runtime could not start its CUDA provider. It needs CUDA 13 and cuDNN 9: pip install ".[cuda]"'
            )
        return session

    def _run(self, tensors: Sequence[Tensor], options: Any) -> None:
        try:
            self._on_worker(lambda: self._session.run(dict(zip(self.names, tensors, strict=True)), options))
        except SeqdraftError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no other base class
            if _is_out_of_memory(error):
                raise out_of_memory(f"the activations of {self._graph.name}") from error
            raise SeqdraftError(f"The CUDA provider failed on {self._graph}: {error}") from error


def _run_options(graph_id: int) -> Any:
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    return options


def _is_out_of_memory(error: Exception) -> bool:
    return any(sign in str(error).lower() for sign in ("out of memory", "failed to allocate", "alloc_failed"))


@cache
def _preload_libraries() -> None:
    """NVIDIA's wheels put their libraries where the system's loader does not look."""
    with redirect_stdout(sys.stderr):  # it prints what it misses, and stdout may be the output
        ort.preload_dlls()
