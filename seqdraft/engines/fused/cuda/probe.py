"""Running the kernels beside the graphs that they stand in for. A fault spoils its CUDA context, so this is a program.

It takes a bundle and a GPU's index, and prints its verdict as the last line.
"""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import NamedTuple

import msgspec
import numpy as np

from seqdraft.bundle.drafters import runnable_graphs
from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import Graph, updated
from seqdraft.engines.base import OutOfMemory, Run
from seqdraft.engines.fused.cuda.engine import FusedEngine
from seqdraft.engines.fused.cuda.trials import TRIALS, Arrays, Trial, trial_tensors
from seqdraft.engines.fused.cuda.verdict import Verdict
from seqdraft.engines.gpu.driver import Gpu
from seqdraft.engines.gpu.engine import GpuEngine
from seqdraft.engines.ort.cuda import CudaEngine
from seqdraft.errors import SeqdraftError

# How far results may lie apart, as a share of their spread. Rounding gives a tenth of this, and a fault about 1.
TOLERANCES = {"fp16": 0.03, "bf16": 0.2}
# Ids may differ where scores tie, so most are judged by their scores.
COMPARED = (
    *("logits", "hidden", "memory", "confidence", "top_scores", "target_logprobs"),
    *("ruled_ids", "ruled_logprobs", "margins", "next_timestamps", "tokens"),
)
RUNS, TIMED_RUNS = 3, 20  # the third run of a shape is its capture's

Clock = Callable[[], float]


class Outcome(NamedTuple):
    outputs: Arrays
    repeatable: bool
    seconds: float


def judge(bundle: Bundle, index: int, clock: Clock = time.perf_counter) -> Verdict:
    """The engines take turns, so that the probe needs no more memory than the model does."""
    limits = bundle.manifest.capacity.source, bundle.manifest.capacity.block + 1
    cases: dict[tuple[Graph, Trial], Arrays] = {}
    ours: dict[tuple[Graph, Trial], Outcome] = {}
    try:
        Gpu(index, "cuda").close()
    except SeqdraftError as error:
        return Verdict(f"their probe could not open the GPU: {error}", lasting=False)
    try:
        with closing(FusedEngine(bundle, index)) as engine:
            graphs = [(graph, engine.network(graph)) for graph in runnable_graphs(bundle, engine.targets)]
            for trial in TRIALS:
                caches: Arrays = {}  # the encoder's, which give the verifier values of their usual size
                for graph, network in graphs:
                    if network:
                        arrays = cases[graph, trial] = trial_tensors(engine, network, graph, trial, limits)
                        arrays |= {name: caches[name] for name in graph.inputs if name in caches}
                        ours[graph, trial] = _run(engine, graph, trial, arrays, clock)
                        caches |= ours[graph, trial].outputs if graph.role == "encoder" else {}
    except SeqdraftError as error:
        return Verdict(f"they failed: {error}", lasting=not isinstance(error, OutOfMemory))
    try:
        with closing(CudaEngine(bundle, index)) as reference:
            theirs = {case: _run(reference, *case, arrays, clock) for case, arrays in cases.items()}
    except SeqdraftError as error:
        return Verdict(f"they could not be checked against the graphs: {error}", lasting=False)
    tolerance = TOLERANCES[bundle.manifest.precision]
    found = (problem for case in cases for problem in _problems(*case, ours[case], theirs[case], tolerance))
    return Verdict(next(found, None))


def _run(engine: GpuEngine, graph: Graph, trial: Trial, arrays: Arrays, clock: Clock) -> Outcome:
    tensors = {name: engine.allocate(array.shape, array.dtype) for name, array in arrays.items()}
    for name in graph.inputs:
        engine.upload(tensors[name], arrays[name])
    run = engine.prepare([Run.of(graph, tensors | {updated(name): tensor for name, tensor in tensors.items()})])
    results, times = [], []
    for _ in range(RUNS):
        run()
        results.append({name: engine.download(tensors[name]) for name in graph.outputs if name in tensors})
    for _ in range(TIMED_RUNS if graph.role == "verify" and trial == TRIALS[0] else 0):
        started = clock()
        run()
        engine.synchronize()
        times.append(clock() - started)
    for tensor in tensors.values():
        engine.free(tensor)
    same = all(array.tobytes() == results[0][name].tobytes() for each in results for name, array in each.items())
    return Outcome(results[-1], same, min(times, default=0.0))


def _problems(graph: Graph, trial: Trial, ours: Outcome, theirs: Outcome, tolerance: float) -> Iterator[str]:
    where = f"{graph.path.parent.name}'s {graph.role}" if graph.role == "draft" else graph.role
    for name in (name for name in COMPARED if name in ours.outputs):
        if not (error := _disagreement(ours.outputs[name], theirs.outputs[name])) <= tolerance:
            yield f"their {name} differ from the {where} graph's by {error:.0%} in {trial.name}"
    if "logits" in ours.outputs:
        logits, ids, finite = ours.outputs["logits"], ours.outputs["ids"], ~ours.outputs["not_finite"]
        if (finite != np.isfinite(logits).all(axis=-1)).any() or (ids != logits.argmax(axis=-1))[finite].any():
            yield f"they did not choose the best score in {trial.name}"
    if not ours.repeatable:
        yield f"two runs of {where} gave different results in {trial.name}"
    if ours.seconds > theirs.seconds:
        yield f"they are slower: {ours.seconds * 1e6:.0f} µs a step against {theirs.seconds * 1e6:.0f}"


def _disagreement(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The worst batch row's. Where the graph gives no finite value there is nothing to compare."""
    if theirs.dtype.kind == "i":
        return float((ours != theirs).any())
    finite = np.isfinite(theirs).reshape(len(theirs), -1)
    if not finite.any():
        return 1.0
    expected, got = (np.where(finite, each.reshape(finite.shape), 0).astype(np.float64) for each in (theirs, ours))
    errors = np.sqrt(np.square(got - expected).sum(axis=1) / np.maximum(1, finite.sum(axis=1)))
    # Probabilities and log-probabilities have a scale of their own, however close together they lie.
    return float(np.nan_to_num(errors, nan=np.inf).max() / max(1.0, expected[finite].std()))


def main() -> None:
    print(msgspec.json.encode(judge(Bundle.open(sys.argv[1]), int(sys.argv[2]))).decode())


if __name__ == "__main__":
    main()
