"""The doubles object to each breach that they claim to, so that passing them means something."""

import numpy as np
import pytest

from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import updated
from seqdraft.engines.tensorrt.engine import TensorRTEngine
from tests.engines.double.driver import Breach, imitates
from tests.engines.double.kernel import kernel

pytestmark = pytest.mark.simulated_gpu

INT = np.dtype(np.int64)


@pytest.fixture
def t5(bundle, compiled):
    return Bundle.open(compiled(bundle("t5")))


@pytest.fixture
def step(t5, simulated):
    """-> an engine, its verify graph, and the tensors of a good call"""
    simulated.library.bundles.append(t5)
    engine, graph = TensorRTEngine(t5, 0), t5.graph("verify")
    sizes = {"batch": 2, "block": 1, "source": 32, "capacity": 64}
    tensors = {}
    for name, dims in kernel(graph).dims.items():
        dtype = INT if kernel(graph).element_types[name] == 7 else np.dtype(np.float32)
        tensors[name] = engine.allocate(tuple(sizes.get(dim, dim) for dim in dims), dtype)
    tensors |= {updated(name): tensors[name] for name in kernel(graph).aliases.values()}
    engine.run(graph, tensors)
    engine.synchronize()
    yield engine, graph, tensors
    engine.close()


@pytest.mark.parametrize(
    ("name", "change", "rule"),
    [
        ("tokens", lambda tensors: tensors["tokens"].view(2, 18), "outside the profile"),
        ("tokens", lambda tensors: tensors["tokens"].view(2, 2), "not allocated"),
        ("ids", lambda tensors: tensors["ids"]._replace(address=0), "no address"),
        ("ids", lambda tensors: tensors["tokens"], "overlaps"),
        (updated("self.0.key"), lambda tensors: tensors["self.1.key"], "not aliased"),
    ],
)
def test_bad_bindings(name, change, rule, step):
    engine, graph, tensors = step
    with pytest.raises(Breach, match=rule):
        engine.run(graph, tensors | {name: change(tensors)})


@pytest.mark.parametrize(
    "change",
    [lambda context: context.set_input_shape("tokens", (2, 2)), lambda context: context.set_tensor_address("ids", 256)],
)
def test_a_replay_after_its_context_changed(change, step):
    engine, graph, tensors = step
    engine.run(graph, tensors)
    ((_, context),) = engine._captures.values()
    change(context)
    engine.run(graph, tensors)
    with pytest.raises(Breach, match="a replay after"):
        engine.synchronize()


def test_a_read_before_synchronisation_gets_poison(step, monkeypatch):
    engine, _, tensors = step
    assert engine.download(tensors["tokens"])[0].tolist() == [[0], [0]]
    with monkeypatch.context() as patch:
        patch.setattr(engine.gpu, "synchronize", lambda: None)
        assert engine.download(tensors["tokens"])[0].tolist() == [[-1], [-1]]


def test_pinned_memory_reused_too_soon(step):
    engine, _, tensors = step
    for value in (1, 2):
        engine._staged = 0
        engine.upload(tensors["positions"], np.full(2, value, INT))
    with pytest.raises(Breach, match="rewritten before its copy ran"):
        engine.synchronize()


def test_a_method_that_the_vendor_lacks(rtx):
    with pytest.raises(Breach, match="execute_async_v2"):
        imitates(rtx.IExecutionContext)(type("Context", (), {"execute_async_v2": None}))
