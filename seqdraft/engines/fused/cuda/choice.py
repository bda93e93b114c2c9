"""What runs on the device `cuda`: our kernels where they cover the model and pass their probe, or else the graphs."""

import logging
from contextlib import closing
from functools import cache

from seqdraft.bundle.folder import Bundle
from seqdraft.engines.fused.cuda.coverage import card_obstacle, obstacle, obstacle_in_half
from seqdraft.engines.fused.cuda.engine import FusedEngine
from seqdraft.engines.fused.cuda.verdict import ProbeVerdict, verdict_for
from seqdraft.engines.gpu.driver import Gpu
from seqdraft.engines.gpu.engine import GpuEngine
from seqdraft.engines.ort.cuda import CudaEngine
from seqdraft.errors import SeqdraftError

log = logging.getLogger("seqdraft")


def open_cuda(bundle: Bundle, index: int) -> GpuEngine:
    # Held open unless a probe runs, so that the CUDA context is created only once.
    with closing(Gpu(index, "cuda")) as gpu:
        too_old = card_obstacle(gpu.capability)
        reason = obstacle(bundle, bundle.path) or too_old
        verdict = ProbeVerdict(None) if reason else verdict_for(bundle, gpu)
        if verdict.unusable:
            raise SeqdraftError(
                f"The device cuda on {gpu.name} cannot be used, since {verdict.problem}. "
                "Check the card with `seqdraft check-gpu --also cuda-portable`."
            )
        if problem := verdict.problem:
            reason = f"the kernels failed their probe: {problem.rstrip('.')}"
            _warn_once(f"{bundle.path} runs on its ONNX graphs on {gpu.name}, since {reason}.")
        engine = CudaEngine(bundle, index) if reason else FusedEngine(bundle, index)
    if reason:
        engine.kernels = f"ONNX graphs, since {reason}"
    if bundle.manifest.precision == "fp32":
        engine.twin_obstacle = obstacle_in_half(bundle, bundle.path) or too_old
    log.info("%s runs %s.", engine.device, engine.kernels)
    if verdict.advice:
        log.info("On %s, %s.", engine.hardware, verdict.advice.rstrip("."))
    return engine


@cache
def _warn_once(message: str) -> None:
    log.warning("%s The device cuda-onnx asks for them, without this warning.", message)
