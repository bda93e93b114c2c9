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
from tests import tiny
from tests.engines.fused import models
from tests.watching import WatchedEngine, engine_of, watched


class RecordingEngine(WatchedEngine):
    """Keeps every tensor of each drafter's run, as it was just before that run."""

    def _open(self, graph):
        program, self.recorded = super()._open(graph), getattr(self, "recorded", [])
        if graph.role in ("draft", "quantised"):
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


def results(engine, graph, arrays):
    tensors = {name: engine.allocate(array.shape, array.dtype) for name, array in arrays.items()}
    for name, array in arrays.items():
        engine.view(tensors[name])[...] = array
    engine.prepare([Run.of(graph, tensors | {updated(name): tensor for name, tensor in tensors.items()})])()
    return [engine.download(tensors[name]).reshape(-1, 4) for name in ("ids", "confidence")]


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("kind", KINDS)
def test_drafts_are_the_graphs_up_to_rounding(kind, precision, drafted_bundle):
    path, sources, options = drafted_bundle(precision), models.sources(3, 9, 14, 6, 20), {"max_new_tokens": 10}
    with watched(path, RecordingEngine) as generator:
        plain = generator.generate(sources, drafter="none", **options)
        for count, block in ((5, 3), (5, 12), (1, 12)):  # chains, and trees
            drafted = generator.generate(sources[:count], drafter=kind, block_size=block, **options)
            assert tiny.ids(drafted) == tiny.ids(plain)[:count]
        recorded = engine_of(generator).recorded
    with closing(NativeEngine(Bundle.open(path), 2)) as ours, closing(CpuEngine(Bundle.open(path), 1)) as graphs:
        both = [[*results(ours, *call), *results(graphs, *call)] for call in recorded]
    ids, confidence, their_ids, their_confidence = map(np.concatenate, zip(*both, strict=True))
    assert len(np.unique(their_ids)) > 10
    assert (ids[:, 0] == their_ids[:, 0]).mean() > 0.9
    assert (ids[:, :, None] == their_ids[:, None]).any(axis=2).mean() > 0.9
    np.testing.assert_allclose(confidence, their_confidence, rtol=0.1, atol=2e-3)
