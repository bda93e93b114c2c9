"""An int8 model's cross-attention caches are fp16, and the ONNX graphs that use them still work."""

from contextlib import closing

import numpy as np
import pytest

from seqdraft import export_bundle
from seqdraft.bundle.folder import Bundle
from seqdraft.engines.base import Run
from seqdraft.engines.fused.cpu.engine import NativeEngine
from seqdraft.engines.ort.cpu import CpuEngine
from tests.speech import whispers


def outputs(engine, bundle, role):
    graph, sizes, tensors = engine.graphs(bundle)[role], {"batch": 1, "keys": 6, "source": whispers.POSITIONS}, {}
    for name, kind in graph.signature.items():
        tensors[name] = engine.allocate(shape := kind.shape(sizes), kind.dtype)
        values = np.random.default_rng(0).integers(-8, 9, shape)  # which fp16 holds exactly
        engine.view(tensors[name])[...] = values / 4 if kind.dtype.kind == "f" else 9 + values
    engine.prepare([Run.of(graph, tensors)])()
    return {name: engine.download(tensor) for name, tensor in tensors.items()}


@pytest.mark.parametrize("role", ["align", "project"])
def test_whispers_graphs_read_and_write_them(role, tmp_path):
    checkpoint = whispers.save(tmp_path / "checkpoint", "tiny")
    bundle = Bundle.open(export_bundle(checkpoint, tmp_path / "bundle", precision="int8"))
    with closing(NativeEngine(bundle, 1, ["AVX2"])) as ours, closing(CpuEngine(bundle, 1)) as graphs:
        got, expected = outputs(ours, bundle, role), outputs(graphs, bundle, role)
    assert (got["cross.0.key"].dtype, expected["cross.0.key"].dtype) == (np.float16, np.float32)
    for name, array in expected.items():
        assert array.std() > 0 or name == "source_lengths"
        np.testing.assert_allclose(got[name], array, rtol=1e-3, atol=1e-6, err_msg=name)
