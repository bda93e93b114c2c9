"""Trained drafters on the kernels, in 8 bits, against their graphs in fp32."""

from contextlib import closing

import numpy as np
import pytest

from seqdraft.bundle.drafters import KINDS
from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import updated
from seqdraft.engines.base import Run
from seqdraft.engines.fused.cpu.engine import NativeEngine, NativeProgram
from seqdraft.engines.ort.cpu import CpuEngine
from seqdraft.runtime.drafters.trained import TrainedDrafter
from tests import tiny
from tests.engines.fused import models
from tests.watching import WatchedEngine, engine_of, record_runs, spied, watched


class RecordingEngine(WatchedEngine):
    """Keeps every tensor of each drafter's run, as it was just before that run."""

    def _open(self, graph):
        program, self.recorded = super()._open(graph), getattr(self, "recorded", [])
        if graph.role in ("draft", "quantised", "source", "chain"):
            assert isinstance(program, NativeProgram)
            run, names = program.run, graph.inputs + graph.outputs

            def recording(tensors):
                named = zip(names, tensors, strict=True)
                self.recorded.append(
                    (graph, {name: self.download(it) for name, it in named if name in graph.signature})
                )
                run(tensors)

            program.run = recording
        return program


def outputs(engine, graph, arrays):
    tensors = {name: engine.allocate(array.shape, array.dtype) for name, array in arrays.items()}
    for name, array in arrays.items():
        engine.view(tensors[name])[...] = array
    engine.prepare([Run.of(graph, tensors | {updated(name): tensor for name, tensor in tensors.items()})])()
    return {name: engine.download(tensor) for name, tensor in tensors.items()}


def results(engine, graph, arrays):
    made = outputs(engine, graph, arrays)
    return [made[name].reshape(-1, 4) for name in ("ids", "confidence")]


class StepwiseEngine(RecordingEngine):
    def chain_graph(self, graph):
        return None


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("kind", KINDS)
def test_drafts_are_the_graphs_up_to_rounding(kind, precision, drafted_bundle):
    path, sources, options = drafted_bundle(precision), models.sources(3, 9, 14, 6, 20), {"max_new_tokens": 10}
    with watched(path, StepwiseEngine) as generator:
        plain = generator.generate(sources, drafter="none", **options)
        for count, block in ((5, 3), (5, 12), (1, 12)):  # chains, and trees
            drafted = generator.generate(sources[:count], drafter=kind, block_size=block, **options)
            assert tiny.ids(drafted) == tiny.ids(plain)[:count]
        recorded = engine_of(generator).recorded
    with closing(NativeEngine(Bundle.open(path), 2)) as ours, closing(CpuEngine(Bundle.open(path), 1)) as graphs:
        both = [[*results(ours, *call), *results(graphs, *call)] for call in recorded if call[0].role != "source"]
        sources = [(outputs(ours, *call), outputs(graphs, *call)) for call in recorded if call[0].role == "source"]
    assert sources
    for our_caches, their_caches in sources:
        for name, expected in their_caches.items():
            assert np.abs(our_caches[name] - expected).max() <= 0.04 * np.abs(expected).max() * (expected.dtype != int)
    ids, confidence, their_ids, their_confidence = map(np.concatenate, zip(*both, strict=True))
    assert len(np.unique(their_ids)) > 10
    assert (ids[:, 0] == their_ids[:, 0]).mean() > 0.9
    assert (ids[:, :, None] == their_ids[:, None]).any(axis=2).mean() > 0.9
    np.testing.assert_allclose(confidence, their_confidence, rtol=0.1, atol=2e-3)


@pytest.mark.parametrize("least", [-1.0, 0.03, 0.2])
def test_a_chain_in_one_run_is_the_chain_of_single_steps(least, drafted_bundle, monkeypatch):
    monkeypatch.setattr(TrainedDrafter, "_min_probability", lambda *_: least)
    sources, drafts, roles = models.sources(3, 9, 14, 6, 20), {}, {}
    for engine in (WatchedEngine, StepwiseEngine):
        found = drafts[engine] = []

        def keep(draft, rows, block_size, found=found):
            found.append(draft(rows, block_size))
            return found[-1]

        with watched(drafted_bundle("int8"), engine) as generator:
            runs, drafter = record_runs(generator), spied(generator, "ar", keep)
            for batch_size in (1, 3):
                generator.generate(sources, drafter=drafter, block_size=6, max_new_tokens=20, batch_size=batch_size)
            roles[engine] = [role for role, _ in runs if role in ("chain", "draft", "quantised")]
    assert drafts[WatchedEngine] == drafts[StepwiseEngine]
    assert set(roles[WatchedEngine]) == {"chain"}
    assert len(roles[WatchedEngine]) <= len(drafts[WatchedEngine])
    assert (len(drafts[WatchedEngine][0][0].tokens) == 6) == (least < 0)  # the others stop early


def test_a_chain_leaves_its_inputs_as_they_were(drafted_bundle):
    """A run is repeated if the weights' file was touched while the run read from the file."""
    with watched(drafted_bundle("int8"), RecordingEngine) as generator:
        generator.generate(models.sources(3, 9), drafter="ar", block_size=5, max_new_tokens=10)
        graph, arrays = next(call for call in engine_of(generator).recorded if call[0].role == "chain")
    with closing(NativeEngine(Bundle.open(drafted_bundle("int8")), 2)) as engine:
        after = outputs(engine, graph, arrays)
    assert after["chain_length"] == 5
    assert [name for name in graph.inputs if (after[name] != arrays[name]).any() and ".self." not in name] == []
