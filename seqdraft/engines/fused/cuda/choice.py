"""What runs on the device `cuda`: our kernels where they cover the model and pass their probe, or else the graphs."""

import logging
from contextlib import closing
from functools import cache

from seqdraft.bundle.folder import Bundle
from seqdraft.engines.fused.cuda.coverage import OLDEST, obstacle
from seqdraft.engines.fused.cuda.engine import FusedEngine
from seqdraft.engines.fused.cuda.verdict import verdict_for
from seqdraft.engines.gpu.driver import Gpu
from seqdraft.engines.ort.cuda import CudaEngine

log = logging.getLogger("seqdraft")


def open_cuda(bundle: Bundle, index: int) -> CudaEngine:
    with closing(Gpu(index, "cuda")) as gpu:  # held meanwhile, so that its context is made only once
        if not (reason := obstacle(bundle, bundle.path)) and gpu.capability < OLDEST:
            reason = "the kernels need compute capability {}.{}".format(*OLDEST)
        if not reason and (problem := verdict_for(bundle, gpu).problem):
            reason = f"the kernels failed their probe: {problem.rstrip('.')}"
            _warn_once(f"{bundle.path} runs on its ONNX graphs on {gpu.name}, since {reason}.")
        engine = CudaEngine(bundle, index) if reason else FusedEngine(bundle, index)
    if reason:
        engine.kernels = f"ONNX graphs, since {reason}"
    log.info("%s runs %s.", engine.device, engine.kernels)
    return engine


@cache
def _warn_once(message: str) -> None:
    log.warning("%s The device cuda-onnx asks for them, without this warning.", message)
