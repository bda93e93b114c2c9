"""Engines run one graph on bound buffers. They know tensors, and nothing of decoding."""

import logging
import re
from collections.abc import Callable
from functools import partial

from seqdraft.bundle.folder import Bundle
from seqdraft.engines.base import Engine
from seqdraft.engines.gpu import driver
from seqdraft.engines.tensorrt import plans
from seqdraft.errors import OptionError, SeqdraftError

log = logging.getLogger("seqdraft")

CPU_DEVICES = ("cpu", "cpu-onnx")


def open_engine(bundle: Bundle, device: str, threads: int | None) -> Engine:
    """Open the named device or raise, with no fallback. `auto` takes the fastest working device, and logs which.

    The weights may still be being checked: call `bundle.check_weights()` before using any result.
    """
    named = (
        re.fullmatch(r"auto|cpu|cpu-onnx|(cuda|cuda-onnx|cuda-portable|tensorrt)(?::([0-9]{1,4}))?", device)
        if isinstance(device, str)
        else None
    )
    if not named:
        raise OptionError(
            f"Unknown device {device!r}. "
            "Use auto, cpu, cpu-onnx, cuda, cuda-onnx, cuda-portable or tensorrt, as in cuda:1."
        )
    bundle.start_checking_weights()
    if device == "cpu-onnx":
        from seqdraft.engines.ort.cpu import CpuEngine

        return CpuEngine(bundle, threads, device)
    if named[1]:
        check_gpu_precision(bundle)
        return _open_gpu(bundle, named[1], int(named[2] or 0))
    engine = _best_gpu(bundle) if device == "auto" else None
    if engine is None:
        from seqdraft.engines.fused.cpu.engine import NativeEngine

        engine = NativeEngine(bundle, threads)
    if device == "auto":
        log.info("Running on %s: %s", engine.device, engine.hardware)
    return engine


def check_gpu_precision(bundle: Bundle) -> None:
    if bundle.manifest.precision == "int8":
        raise OptionError("int8 bundles run only on the CPU. For a GPU, export in bf16, fp16 or fp32.")


def _best_gpu(bundle: Bundle) -> Engine | None:
    if bundle.manifest.precision == "int8" or not driver.driver_installed():
        return None
    bundle.check_weights()  # damaged weights must fail here, and not cause a fallback to another device
    last_error = ""
    for kind in ("tensorrt", "cuda") if plans.installed_library() else ("cuda",):
        try:
            return _open_gpu(bundle, kind, 0)
        except SeqdraftError as error:
            if str(error) != last_error:
                log.warning("Not using %s. %s", kind, last_error := str(error))
    return None


def _open_gpu(bundle: Bundle, kind: str, index: int) -> Engine:
    from seqdraft.engines.fused.cuda.choice import open_cuda
    from seqdraft.engines.gpu.self_test import try_graph
    from seqdraft.engines.ort.cuda import CudaEngine
    from seqdraft.engines.tensorrt.engine import TensorRTEngine

    bundle.check_weights()  # probe verdicts and TensorRT plans are cached under the weights' checksum
    engines: dict[str, Callable[[Bundle, int], Engine]] = {
        "tensorrt": TensorRTEngine,
        "cuda": open_cuda,
        "cuda-onnx": partial(CudaEngine, name=kind),
        "cuda-portable": partial(CudaEngine, name=kind),
    }
    engine: Engine = engines[kind](bundle, index)
    try:
        for name in ("encoder", "verify"):
            try_graph(engine, engine.graphs(bundle)[name])
    except BaseException:
        engine.close()
        raise
    return engine
