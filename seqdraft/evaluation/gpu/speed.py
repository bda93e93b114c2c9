"""How fast a card is: a step, the encoder, whole calls beside CTranslate2, and fp32 with its twin."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from seqdraft.bundle.folder import Bundle
from seqdraft.engines.fused.cuda.engine import FusedEngine
from seqdraft.engines.fused.cuda.probe.timing import graph_seconds
from seqdraft.engines.fused.cuda.probe.trials import Trial
from seqdraft.engines.ort.cuda import CudaEngine
from seqdraft.evaluation.bench import Bench
from seqdraft.evaluation.gpu.job import (
    CheckSettings,
    Finding,
    Setup,
    decode,
    endless,
    is_speech,
    single_inputs,
    with_length,
)
from seqdraft.evaluation.report import Report, summarise
from seqdraft.evaluation.table import render
from seqdraft.evaluation.tasks import task_of
from seqdraft.generator import Generator

# On an H100 in fp16, by batch size.
STEP_GOALS, CALL_GOALS, TWIN_GOAL = {1: 2.5, 32: 1.5}, {1: 5.0, 32: 3.0}, 0.7
ENCODER_GOALS, ENCODED_TOKENS = {32: 1.3}, 512  # the most time, as a multiple of the graph's
ROUNDS = 15  # the first few capture their shapes, and teach the loop its costs


def steps(job: CheckSettings, fused: bool) -> Finding:
    """`fused` says that the device `cuda` runs our kernels."""
    times = {name: _step_times(job, setup) for name, setup in _ways(job, fused).items()}
    rows = [["batch", *times, *["graphs / kernels", "goal"] * fused]]
    for size in job.batch_sizes:
        ratio = [f"{times['graphs'][size] / times['kernels'][size]:.2f}", _goal(STEP_GOALS, size)] if fused else []
        rows.append([str(size), *(f"{1e6 * each[size]:.0f}" for each in times.values()), *ratio])
    return Finding(f"microseconds for a plain step, the host's share included\n\n{_columns(rows)}")


def encoder(job: CheckSettings, fused: bool) -> Finding:
    bundle = Bundle.open(job.half)
    if not fused or is_speech(bundle):
        return Finding("not timed, since it runs on its ONNX graph on every device")
    tokens, times = min(ENCODED_TOKENS, bundle.manifest.capacity.source), []
    for kind in (CudaEngine, FusedEngine):
        with closing(kind(bundle, job.gpu)) as engine:
            times.append([graph_seconds(engine, bundle, "encoder", Trial("", it, tokens, 1)) for it in job.batch_sizes])
    rows = [["batch", "graphs", "kernels", "kernels / graphs", "goal"]]
    for size, graphs, kernels in zip(job.batch_sizes, *times, strict=True):
        ratio = f"{kernels / graphs:.2f}", _goal(ENCODER_GOALS, size)
        rows.append([str(size), f"{1e6 * graphs:.0f}", f"{1e6 * kernels:.0f}", *ratio])
    return Finding(f"microseconds for sources of {tokens} tokens\n\n{_columns(rows)}")


def calls(job: CheckSettings, fused: bool) -> Finding:
    benches: dict[str, list[Bench]] = {}
    for name, setup in _ways(job, fused).items():
        with setup.open() as generator:
            benches[name] = [_bench(job, setup, generator, size, "none") for size in job.batch_sizes]
    for bench in benches["graphs"]:
        bench.add_peer(bench.peers[0], job.checkpoint)
    report = _measured([bench for each in benches.values() for bench in each])
    ratios = {(each.device, each.batch_size): each.speed_over_ctranslate2 for each in report.systems if not each.peer}
    rows = [["batch", *benches, *["goal"] * fused]]
    for size in job.batch_sizes:
        found = [ratios[each[0].machine.device, size] for each in benches.values()]
        rows.append([str(size), *(f"{it:.2f}" if it else "-" for it in found), *[_goal(CALL_GOALS, size)] * fused])
    return Finding(f"speed with no draft, as a multiple of CTranslate2's\n\n{_columns(rows)}\n\n{render(report)}")


def twin(job: CheckSettings) -> Finding:
    if job.full is None:
        return Finding("not timed, since it needs the model in fp32")
    full, half = job.on("cuda")._replace(bundle=job.full), job.on("cuda")
    with full.open() as generator:
        if "twin" not in generator.drafters:
            return Finding("not timed, since our kernels do not run this model on this card")
        benches = [_bench(job, full, generator, size, "twin") for size in job.batch_sizes]
    with half.open() as generator:
        precision = generator.precision
        for bench in benches:
            bench.add_precision(generator)
    report = _measured(benches)
    speeds = {(it.precision, it.drafter, it.batch_size): it.requests_per_second or 0 for it in report.systems}
    rows = [["batch", "no draft", "twin", "goal"]]
    for size in job.batch_sizes:
        shares = [speeds["fp32", drafter, size] / speeds[precision, "none", size] for drafter in ("none", "twin")]
        rows.append([str(size), *(f"{share:.0%}" for share in (*shares, TWIN_GOAL))])
    return Finding(f"fp32's speed, as a share of {precision}'s with no draft\n\n{_columns(rows)}\n\n{render(report)}")


def _ways(job: CheckSettings, fused: bool) -> dict[str, Setup]:
    ways = {"graphs": job.on("cuda-onnx")} | ({"kernels": job.on("cuda")} if fused else {})
    return ways | {kind: job.on(kind) for kind in job.others}


def _step_times(job: CheckSettings, setup: Setup) -> dict[int, float]:
    """Seconds, by batch size. A call of one token has all the other costs of a longer one, so it is subtracted."""
    times = {}
    with setup.open() as generator:
        for size in sorted(job.batch_sizes, reverse=True):  # so that no cache moves after a capture
            workload = job.workload(setup.bundle, size)
            options, inputs = endless(workload) | {"batch_size": size}, single_inputs(workload)
            first, _ = _least(partial(decode, generator, inputs, **with_length(options, 1)))
            whole, count = _least(partial(decode, generator, inputs, **options))
            times[size] = (whole - first) / (count - 1)
    return times


def _least(call: Callable[[], Any]) -> tuple[float, int]:
    """-> its shortest time, and the tokens in its longest output"""
    times = []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        results = call()
        times.append(time.perf_counter() - started)
    return min(times), max(len(result.token_ids) for result in results)


def _bench(job: CheckSettings, setup: Setup, generator: Generator, size: int, drafter: str) -> Bench:
    count = max(len(job.texts), *job.batch_sizes)  # one report has the same inputs in every row
    workload = job.workload(setup.bundle, count, batch_size=size)
    return task_of(workload.bundle).bench(workload, generator, [drafter])


def _measured(benches: Sequence[Bench]) -> Report:
    for bench in benches:
        bench.run(bench.passes())
    return summarise(benches)


def _goal(goals: dict[int, float], size: int) -> str:
    return f"{goals[size]:g}" if size in goals else "-"


def _columns(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    return "\n".join("".join(map(str.rjust, row, widths)) for row in rows)
