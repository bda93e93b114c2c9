"""Determinism and batch-invariance checks. The kernels must reproduce their own results bit for bit.

Each check yields a description of any fault that it finds.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing

import numpy as np

from seqdraft.bundle.graphs import aligned
from seqdraft.engines.base import Copy, Operation, Tensor
from seqdraft.engines.fused.cuda.engine import FusedEngine
from seqdraft.engines.fused.cuda.probe.running import DeviceCase, first_changed, run_once, same_bits
from seqdraft.engines.fused.cuda.probe.trials import LATER_STEPS, PLAIN_STEP, Arrays, Case
from seqdraft.engines.fused.cuda.tiling import DECODER_TILES, ENCODER_TILES
from seqdraft.engines.gpu.engine import GpuEngine

FEW_RUNS, MANY_RUNS = 4, 20  # the second run of a shape is captured, and the later runs are replays


def replays(engine: FusedEngine, case: Case, first: Arrays) -> Iterator[str]:
    """`first` is the result of a run that was not captured."""
    with closing(DeviceCase(engine, case)) as placed:
        run = engine.prepare([placed.run])
        for _ in range(MANY_RUNS if case.trial == PLAIN_STEP else FEW_RUNS):
            placed.poison()
            engine.poison_workspace()
            run()
            if name := first_changed(first, placed.results()):
                yield f"two runs gave different {name} in {case}"


def rows_alone(engine: FusedEngine, case: Case, together: Arrays) -> Iterator[str]:
    """A row must give the same bits alone as in its batch, and its tree's last node the same as in a plain step."""
    for row in (1, 2):
        length = int(case.inputs["source_lengths"][row]) if "source_lengths" in case.inputs else 1
        sizes = {**case.sizes, "batch": 1, "source": aligned(length)}
        alone = case._replace(sizes=sizes, inputs=_row_of(case, case.inputs, row, aligned(length)))
        got = run_once(engine, alone)
        if name := first_changed(_row_of(case, together, row, length), _row_of(case, got, 0, length)):
            yield f"a row's {name} changed with its batch in {case}"
        if case.graph.role == "verify":
            step = run_once(engine, _last_node(alone, got))
            if not same_bits(step["logits"][0, 0], got["logits"][0, -1]):
                yield f"a token's logits differ between a tree and a plain step in {case}"


def every_tile(engine: FusedEngine, case: Case, usual: Arrays) -> Iterator[str]:
    """Which tile a GEMM runs on depends on the card and on the batch, so every tile is tried here."""
    for tile in ENCODER_TILES if case.graph.role == "encoder" else DECODER_TILES:
        with engine.only_tile(tile):
            got = run_once(engine, case)
        if name := first_changed(usual, got):
            yield f"{name} changed with the kernel {tile.kernel} in {case}"


def several_steps(engine: FusedEngine, case: Case) -> Iterator[str]:
    """One launch of several greedy steps, with a copy after each, must give what single steps give."""
    cases, expected = [case], [run_once(engine, case)]
    for _ in range(LATER_STEPS):
        inputs, last = cases[-1].inputs, expected[-1]
        caches = {name: last[name] for name in inputs.keys() & last.keys()}
        cases.append(_plain_step(case, inputs | caches, last["ids"], int(inputs["starts"][0]) + 1))
        expected.append(run_once(engine, cases[-1]))

    with ExitStack() as stack:
        steps = [stack.enter_context(closing(DeviceCase(engine, case)))]
        for later in cases[1:]:
            borrowed = {name: steps[0].tensors[name] for name in steps[0].caches} | {"tokens": steps[-1].tensors["ids"]}
            steps.append(stack.enter_context(closing(DeviceCase(engine, later, borrowed))))
        copied = engine.allocate((len(steps), *expected[0]["logits"].shape), expected[0]["logits"].dtype)
        stack.callback(engine.free, copied)
        operations: list[Operation] = []
        for index, step in enumerate(steps):
            logits, size = step.tensors["logits"], step.tensors["logits"].nbytes
            operations += step.run, Copy(logits.address, size, copied.rows(index, 1).address, size, size, 1)
        run = engine.prepare(operations)
        for _ in range(MANY_RUNS // 2):
            for step in steps:
                step.poison()
            engine.poison(copied)
            engine.poison_workspace()
            run()
            if not same_bits(engine.download(copied), np.stack([each["logits"] for each in expected])):
                yield "a launch of several steps gave other logits than single steps"


def copies_are_right(engine: GpuEngine) -> bool:
    """Check a pitched copy with unaligned pitches, since such copies move rows between the caches' slots."""
    values = np.arange(5 * 27, dtype=np.int16).reshape(5, 27)
    expected = np.full((5, 19), -1, np.int16)
    expected[:, :11] = values[:, :11]
    source, target = (engine.allocate(each.shape, each.dtype) for each in (values, expected))
    engine.upload(source, values)
    run = engine.prepare([Copy(source.address, _pitch(source), target.address, _pitch(target), 2 * 11, 5)])
    for _ in range(FEW_RUNS):
        engine.poison(target)
        run()
        if not same_bits(engine.download(target), expected):
            return False
    return True


def _pitch(tensor: Tensor) -> int:
    return tensor.nbytes // tensor.shape[0]


def _row_of(case: Case, arrays: Arrays, row: int, source: int) -> Arrays:
    """One row of each array that has a batch dimension, cut to `source` positions."""
    cuts: dict[int | str, slice] = {"batch": slice(row, row + 1), "source": slice(source)}
    signature = case.graph.signature
    return {
        name: each[tuple(cuts.get(dim, slice(None)) for dim in signature[name].dims)] for name, each in arrays.items()
    }


def _last_node(tree: Case, results: Arrays) -> Case:
    """The plain step of a lone row's last node, with its ancestors' keys and values made contiguous."""
    place, ancestors, caches = tree.inputs["starts"][0] + tree.sizes["block"] - 1, list[int](), {}
    while (place := tree.inputs["parents"][0, place]) >= 0:
        ancestors.insert(0, place)
    for name in tree.inputs.keys() & results.keys():
        caches[name] = np.zeros_like(results[name])
        caches[name][:, :, : len(ancestors)] = results[name][:, :, ancestors]
    return _plain_step(tree, tree.inputs | caches, tree.inputs["tokens"][:, -1:], len(ancestors))


def _plain_step(case: Case, inputs: Arrays, token: np.ndarray, start: int) -> Case:
    """One row's step that reads `token` after `start` cached tokens."""
    changed = {"tokens": token, "starts": np.array([start]), "parents": np.arange(-1, case.sizes["keys"] - 1)[None]}
    return case._replace(
        sizes={**case.sizes, "block": 1}, inputs={name: changed.get(name, inputs[name]) for name in inputs}
    )
