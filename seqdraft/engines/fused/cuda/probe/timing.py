"""Timing an engine's encoder and decoder step, to estimate the time of a whole call."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from seqdraft.bundle.folder import Bundle
from seqdraft.engines.base import OutOfMemory
from seqdraft.engines.fused.cuda.probe.running import DeviceCase
from seqdraft.engines.fused.cuda.probe.trials import Trial, make_case
from seqdraft.engines.fused.network import read_model
from seqdraft.engines.fused.plan import has_plan
from seqdraft.engines.gpu.engine import GpuEngine

Clock = Callable[[], float]

SOURCE_TOKENS, OUTPUT_TOKENS = 128, 48  # the sizes of the call that is timed
UNTIMED_RUNS, TIMED_RUNS = 2, 5  # the second run of a shape is captured


def call_seconds(engine: GpuEngine, bundle: Bundle, batches: Sequence[int], clock: Clock) -> dict[int, float]:
    """A call's seconds at each batch size that fits in memory. The encoder counts only if the kernels can run it."""
    seconds = {}
    for batch in batches:
        trial = Trial("a timed call", batch, SOURCE_TOKENS, 1, past=OUTPUT_TOKENS // 2)
        with suppress(OutOfMemory):
            total = OUTPUT_TOKENS * graph_seconds(engine, bundle, "verify", trial, clock)
            if has_plan(read_model(bundle), "encoder"):
                total += graph_seconds(engine, bundle, "encoder", trial, clock)
            seconds[batch] = total
    return seconds


def graph_seconds(
    engine: GpuEngine, bundle: Bundle, role: str, trial: Trial, clock: Clock = time.perf_counter
) -> float:
    """The shortest of a few replays, so that another program on the card counts for little."""
    graph, times = engine.graphs(bundle)[role], []
    integers = [name for name in graph.inputs if graph.signature[name].dtype.kind == "i"]  # the caches can stay zeros
    case = make_case(read_model(bundle), bundle.manifest.capacity, graph, trial._replace(unequal=False), integers)
    with closing(DeviceCase(engine, case)) as placed:
        run = engine.prepare([placed.run])
        for _ in range(UNTIMED_RUNS + TIMED_RUNS):
            started = clock()
            run()
            engine.synchronize()
            times.append(clock() - started)
    return min(times[UNTIMED_RUNS:])
