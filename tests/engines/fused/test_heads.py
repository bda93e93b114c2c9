"""The kernels of the heads, against their graphs, on scores that are awkward to rank."""

from contextlib import closing

import numpy as np
import pytest

from seqdraft.bundle.folder import Bundle
from seqdraft.engines.fused.cuda.engine import FusedEngine
from seqdraft.engines.fused.cuda.probe.running import run_once
from seqdraft.engines.fused.cuda.probe.trials import Trial, make_case
from seqdraft.engines.ort.cuda import CudaEngine

pytestmark = pytest.mark.simulated_gpu


@pytest.mark.parametrize("role", ["processed_argmax", "choice", "scores"])
@pytest.mark.parametrize("name", ["wide", "whisper"])
def test_heads_agree_with_their_graphs(name, role, fused_bundle, emulated):
    bundle = Bundle.open(fused_bundle(name))
    with closing(FusedEngine(bundle, 0)) as ours, closing(CudaEngine(bundle, 0)) as reference:
        graph = ours.graphs(bundle)[role]
        case = make_case(ours.network(graph), bundle.manifest.capacity, graph, Trial("", 1, 1, 6))
        arrays = case.inputs
        logits, ids = arrays["logits"][0], np.arange(arrays["logits"].shape[2])
        logits[0] = 1.25  # all tie
        logits[1] += 40 * (
            ids % 512 < 200
        )  # the best lie with a few threads, so that too many pass the first threshold
        logits[2] = np.sort(logits[2])
        logits[3, arrays["edit_ids"][0, 3]] = 30  # the best are the edited ones
        arrays["edit_ids"][0, 4, 3:], arrays["edit_biases"][0, 4, 3:] = arrays["edit_ids"][0, 4, 3], 9  # padding
        logits[5, -300:] += 20  # the best are all in the last segment, or for speech are timestamps
        got, expected = (run_once(engine, case) for engine in (ours, reference))
    if role == "scores":  # banned ids come in no fixed order
        for name in ("top_ids", "top_logprobs"):
            got[name], expected[name] = (each[name][np.isfinite(expected["top_scores"])] for each in (got, expected))
    for name, array in expected.items():
        if array.dtype.kind == "f":
            np.testing.assert_allclose(got[name], array, rtol=1e-3, atol=1e-4, err_msg=name)
        else:
            np.testing.assert_array_equal(got[name], array, name)
