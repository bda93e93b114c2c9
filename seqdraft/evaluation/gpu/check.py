"""The parts of the check, in order."""

import os
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from functools import partial

from seqdraft.bundle.folder import Bundle
from seqdraft.engines.fused.cuda import coverage
from seqdraft.engines.fused.cuda.verdict import SKIP, verdict_for
from seqdraft.engines.gpu.driver import Gpu
from seqdraft.evaluation.gpu import outputs, scores, speed
from seqdraft.evaluation.gpu.apart import Apart
from seqdraft.evaluation.gpu.job import CheckSettings, Finding

PARTS = ("scores", "bits", "outputs", "steps", "encoder", "calls", "twin")


def findings(job: CheckSettings, gpu: Gpu, chosen: Collection[str], patience: float) -> Iterator[tuple[str, Finding]]:
    """Each with its title, as soon as it is known. A part that fails does not stop the others."""
    bundle = Bundle.open(job.half)
    probe, reason = _probe(bundle, gpu)
    yield "Probe", probe
    yield "On cuda", Finding(f"ONNX graphs, since {reason}" if reason else coverage.describe(bundle))
    with closing(Apart(patience)) as apart:
        for name, where, part in _parts(job, bundle.manifest.precision, fused=reason is None):
            if name in chosen:
                yield name.capitalize() + where, apart.run(part)
        apart.finish()


def _probe(bundle: Bundle, gpu: Gpu) -> tuple[Finding, str | None]:
    """-> its verdict, and why our kernels will not run"""
    if reason := coverage.obstacle(bundle, bundle.path) or coverage.card_obstacle(gpu.capability):
        return Finding("not needed"), reason
    started, verdict = time.perf_counter(), verdict_for(bundle, gpu)
    if verdict.problem:
        return Finding(f"our kernels are not used, since {verdict.problem}", False), "the kernels failed their probe"
    if os.environ.get(SKIP):
        return Finding(f"skipped, since {SKIP} is set"), None
    agreed = f"our kernels agree with the graphs and repeat themselves ({time.perf_counter() - started:.1f} s)"
    return Finding(f"{agreed}, but {verdict.advice}" if verdict.advice else f"{agreed}, and are faster", True), None


def _parts(job: CheckSettings, precision: str, fused: bool) -> Iterator[tuple[str, str, Callable[[], Finding]]]:
    setups = {f", {precision} on {kind}": job.on(kind) for kind in ("cuda-onnx", *["cuda"] * fused, *job.others)}
    if job.full:
        setups[", fp32 on cuda"] = job.on("cuda")._replace(bundle=job.full)
    for where, setup in setups.items():
        yield "scores", where, partial(scores.near_the_cpu, job, setup)
    unpromised = partial(Finding, "not checked, since only our kernels promise the same bits")
    yield "bits", f", {precision} on cuda", partial(scores.same_bits, job, job.on("cuda")) if fused else unpromised
    for where, setup in setups.items():
        yield "outputs", where, partial(outputs.like_transformers, job, setup)
    yield "steps", "", partial(speed.steps, job, fused)
    yield "encoder", "", partial(speed.encoder, job, fused)
    yield "calls", "", partial(speed.calls, job, fused)
    yield "twin", "", partial(speed.twin, job)
