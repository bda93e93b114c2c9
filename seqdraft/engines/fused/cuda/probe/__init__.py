"""The probe, which decides whether our kernels may run a bundle on a card.

The kernels must agree with the ONNX graphs that they replace, be bitwise deterministic and batch-invariant, and be
faster. The engines take turns on the card, so that the probe needs little more memory than the model does.
"""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

import numpy as np

from seqdraft.bundle.drafters import runnable_graphs
from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import Graph
from seqdraft.engines.base import OutOfMemory
from seqdraft.engines.fused.cuda import coverage
from seqdraft.engines.fused.cuda.engine import FusedEngine
from seqdraft.engines.fused.cuda.probe import invariance
from seqdraft.engines.fused.cuda.probe.comparison import disagreements
from seqdraft.engines.fused.cuda.probe.running import run_once
from seqdraft.engines.fused.cuda.probe.timing import Clock, call_seconds
from seqdraft.engines.fused.cuda.probe.trials import (
    MANY_TOKENS,
    PLAIN_STEP,
    TRIALS,
    UNEQUAL_ROWS,
    Arrays,
    Case,
    make_case,
)
from seqdraft.engines.fused.cuda.verdict import REFERENCES, ProbeVerdict
from seqdraft.engines.fused.plan import has_plan
from seqdraft.engines.gpu.driver import Gpu
from seqdraft.engines.ort.cuda import CudaEngine
from seqdraft.errors import SeqdraftError

log = logging.getLogger("seqdraft")

TIMED_BATCHES = 1, 32

Expected = list[tuple[Case, Arrays]]


def judge(
    bundle: Bundle,
    index: int,
    clock: Clock = time.perf_counter,
    announce: Callable[[str], object] = log.debug,
    crashes: Sequence[str] = (),
) -> ProbeVerdict:
    """`announce` gets each device's name before that device runs, so that a crash can be attributed to it.

    `crashes` describes each reference that has crashed an earlier probe, and so is not run again.
    """
    try:
        with closing(Gpu(index, "cuda")):  # held, so that the engines share one context
            return _judge(bundle, index, clock, announce, crashes)
    except SeqdraftError as error:
        return ProbeVerdict(f"their probe could not open the GPU: {error}", cacheable=False)


def _judge(
    bundle: Bundle, index: int, clock: Clock, announce: Callable[[str], object], crashes: Sequence[str]
) -> ProbeVerdict:
    failed, disagreed = list(crashes), []
    for reference in REFERENCES[len(crashes) :]:
        try:
            announce(reference)
            with closing(CudaEngine(bundle, index, reference)) as engine:
                if not invariance.copies_are_right(engine):
                    return ProbeVerdict(
                        "copies within the GPU's memory give wrong bytes", unusable=True, cacheable=False
                    )
                expected = list(_reference_results(engine, bundle))
                theirs = call_seconds(engine, bundle, TIMED_BATCHES, clock) if reference == REFERENCES[0] else {}
        except OutOfMemory as error:
            return ProbeVerdict(f"they could not be checked against the graphs: {error}", cacheable=False)
        except SeqdraftError as error:
            failed.append(f"they could not be checked against the graphs: {error}")
            continue
        try:
            announce("cuda")
            with closing(FusedEngine(bundle, index)) as fused:
                cases = [_on_kernels(fused, bundle, case) for case, _ in expected]
                ours = [(case, run_once(fused, case)) for case in cases]
                if problem := next(_disagreements(ours, expected, bundle.manifest.precision), None):
                    disagreed.append(problem)
                    continue
                if problem := next(_inconsistencies(fused, ours), None):
                    return ProbeVerdict(problem)
                if trouble := [*failed, *disagreed]:
                    cause = f"only {reference} agrees: {trouble[0]}"
                    if not any(case.graph.role == "encoder" for case in cases):
                        return ProbeVerdict(f"the encoder needs the graphs of cuda-onnx, and {cause}", unusable=True)
                    return ProbeVerdict(None, f"avoid the device cuda-onnx, since {cause}")
                return speed_verdict(call_seconds(fused, bundle, list(theirs), clock), theirs)
        except SeqdraftError as error:
            return ProbeVerdict(f"they failed: {error}", cacheable=not isinstance(error, OutOfMemory))
    return ProbeVerdict(disagreed[0], cacheable=not failed) if disagreed else ProbeVerdict(failed[0], cacheable=False)


def speed_verdict(ours: dict[int, float], theirs: dict[int, float]) -> ProbeVerdict:
    """Compare the seconds of a call, by batch size, on the kernels (`ours`) and on the ONNX graphs (`theirs`).

    One choice holds for all batch sizes, since mixing kernels and graphs would make results depend on the batch.
    """
    slower = [batch for batch in ours if ours[batch] > theirs[batch]]
    figures = " and ".join(f"{ours[it] * 1e3:.1f} ms against {theirs[it] * 1e3:.1f} at batch {it}" for it in slower)
    if not slower:
        return ProbeVerdict(None)
    if len(slower) == len(ours):  # another program may be using the card
        return ProbeVerdict(f"they are slower: a call takes {figures}", cacheable=False)
    return ProbeVerdict(
        None, f"the device cuda-onnx is faster at batch {slower[0]}: on the kernels a call takes {figures}"
    )


def _reference_results(engine: CudaEngine, bundle: Bundle) -> Iterator[tuple[Case, Arrays]]:
    """Each case with the outputs of the reference engine's graph, in the layout that the kernels use."""
    networks = {}
    equivalents = {(graph.path.parent, graph.role): graph for graph in runnable_graphs(bundle, engine.targets)}
    for trial in TRIALS:
        encoded: Arrays = {}  # the reference's keys and values, which give both verifiers values of their usual size
        for graph in runnable_graphs(bundle, ("cuda", "portable")):
            if (folder := graph.path.parent) not in networks:
                networks[folder] = coverage.covered_network(bundle, folder)
            network = networks[folder]
            if not network or not has_plan(network, graph.role) or (trial == MANY_TOKENS and "logits" in graph.inputs):
                continue
            case, equivalent = (
                make_case(network, bundle.manifest.capacity, graph, trial),
                equivalents[folder, graph.role],
            )
            case.inputs.update({name: encoded[name] for name in graph.inputs if name in encoded})
            results = run_once(engine, case._replace(graph=equivalent, inputs=_laid_out(case.inputs, equivalent, case)))
            results = _laid_out(results, graph, case)
            encoded |= results if graph.role == "encoder" else {}
            yield case, results


def _on_kernels(engine: FusedEngine, bundle: Bundle, case: Case) -> Case:
    """The same case, with the inputs that the kernels take in place of a graph's attention mask."""
    graph, network = engine.interface(case.graph), engine.network(case.graph)
    assert network is not None
    own = make_case(network, bundle.manifest.capacity, graph, case.trial, names=set(graph.inputs) - case.inputs.keys())
    return own._replace(inputs={name: case.inputs[name] for name in graph.inputs if name in case.inputs} | own.inputs)


def _laid_out(arrays: Arrays, graph: Graph, case: Case) -> Arrays:
    """Caches are [batch, heads, length, head_dim] in the portable graphs, and have length before heads in ours."""

    def relaid(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        if array.shape == shape:
            return array
        batch, heads, length, width = shape
        return array.swapaxes(1, 2).reshape(batch, length, heads, width).swapaxes(1, 2)

    return {name: relaid(array, graph.signature[name].shape(case.sizes)) for name, array in arrays.items()}


def _disagreements(ours: Expected, theirs: Expected, precision: str) -> Iterator[str]:
    for (case, got), (_, expected) in zip(ours, theirs, strict=True):
        for name in disagreements(case, got, expected, precision):
            yield f"their {name} differ from the graph's in {case}"


def _inconsistencies(engine: FusedEngine, results: Expected) -> Iterator[str]:
    for case, first in results:
        if case.trial != MANY_TOKENS:
            yield from invariance.replays(engine, case, first)
        if case.trial == PLAIN_STEP and case.graph.role == "verify":
            yield from invariance.several_steps(engine, case)
        if case.trial == UNEQUAL_ROWS:
            yield from invariance.rows_alone(engine, case, first)
        if case.trial == MANY_TOKENS and case.graph.role in ("encoder", "verify"):
            yield from invariance.every_tile(engine, case, first)
