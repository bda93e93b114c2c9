"""The kernels of the heads, against their graphs, on scores that are awkward to rank."""

from contextlib import closing

import numpy as np
import pytest

from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import Graphs
from seqdraft.engines.base import Run
from seqdraft.engines.fused.cuda.engine import FusedEngine
from seqdraft.engines.fused.cuda.trials import Trial, trial_tensors
from seqdraft.engines.ort.cuda import CudaEngine

pytestmark = pytest.mark.simulated_gpu


def outputs(engine, graph, arrays):
    tensors = {name: engine.allocate(array.shape, array.dtype) for name, array in arrays.items()}
    for name in graph.inputs:
        engine.upload(tensors[name], arrays[name])
    engine.prepare([Run.of(graph, tensors)])()
    return {name: engine.download(tensors[name]) for name in graph.outputs}


@pytest.mark.parametrize("role", ["rules", "choice", "scores"])
@pytest.mark.parametrize("name", ["wide", "whisper"])
def test_heads_agree_with_their_graphs(name, role, fused_bundle, emulated):
    bundle = Bundle.open(fused_bundle(name))
    with closing(FusedEngine(bundle, 0)) as ours, closing(CudaEngine(bundle, 0)) as reference:
        graph = Graphs(bundle.path, bundle.manifest.graphs, ours.targets)[role]
        arrays = trial_tensors(ours, ours.network(graph), graph, Trial("", 1, 1, 5), (1, 5))
        logits, ids = arrays["logits"][0], np.arange(arrays["logits"].shape[2])
        logits[0] = 1.25  # all tie
        logits[1] += 40 * (ids % 512 < 200)  # the best lie with a few threads, so that too many pass the first floor
        logits[2] = np.sort(logits[2])
        logits[3, arrays["edit_ids"][0, 3]] = 30  # the best are the edited ones
        arrays["edit_ids"][0, 4, 3:], arrays["edit_biases"][0, 4, 3:] = arrays["edit_ids"][0, 4, 3], 9  # padding
        got, expected = (outputs(engine, graph, arrays) for engine in (ours, reference))
    for name, array in expected.items():
        if array.dtype.kind == "f":
            np.testing.assert_allclose(got[name], array, rtol=1e-3, atol=1e-4, err_msg=name)
        else:
            np.testing.assert_array_equal(got[name], array, name)
