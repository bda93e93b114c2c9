"""The doubles object to each breach that they claim to, so that passing them means something."""

import numpy as np
import onnx
import pytest

from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import Graphs, updated
from seqdraft.engines.base import Run
from seqdraft.engines.tensorrt.engine import TensorRTEngine
from tests.engines.double.driver import Breach, imitates
from tests.engines.double.kernel import kernel

pytestmark = pytest.mark.simulated_gpu


@pytest.fixture
def t5(bundle, compiled):
    return Bundle.open(compiled(bundle("t5")))


@pytest.fixture
def step(t5, simulated):
    """-> an engine, its verify graph, and the tensors of a good call"""
    simulated.library.bundles.append(t5)
    engine = TensorRTEngine(t5, 0)
    graph = Graphs(t5.path, t5.manifest.graphs, engine.targets)["verify"]
    sizes, described = {"batch": 2, "block": 1, "source": 32, "capacity": 64, "keys": 64}, kernel(graph.path)
    tensors = {}
    for name, dims in described.dims.items():
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(described.element_types[name]))
        tensors[name] = engine.allocate(tuple(sizes.get(dim, dim) for dim in dims), dtype)
    tensors |= {updated(name): tensors[name] for name in described.aliases.values()}
    engine.prepare([Run.of(graph, tensors)])()
    engine.synchronize()
    yield engine, graph, tensors
    engine.close()


@pytest.mark.parametrize(
    ("name", "change", "rule"),
    [
        ("tokens", lambda tensors: tensors["tokens"].view(2, 18), "outside the profile"),
        ("tokens", lambda tensors: tensors["tokens"]._replace(address=256), "not allocated"),
        ("ids", lambda tensors: tensors["ids"]._replace(address=0), "no address"),
        ("ids", lambda tensors: tensors["tokens"], "overlaps"),
        (updated("self.0.key"), lambda tensors: tensors["self.1.key"], "not aliased"),
    ],
)
def test_bad_bindings(name, change, rule, step):
    engine, graph, tensors = step
    with pytest.raises(Breach, match=rule):
        engine.prepare([Run.of(graph, tensors | {name: change(tensors)})])()


@pytest.mark.parametrize(
    "change",
    [lambda context: context.set_input_shape("tokens", (2, 2)), lambda context: context.set_tensor_address("ids", 256)],
)
def test_a_replay_after_its_context_changed(change, step):
    engine, graph, tensors = step
    (launch := engine.prepare([Run.of(graph, tensors)]))()
    engine.synchronize()
    (routine,) = engine.captures._runs
    change(*routine.bound_operations[0].args)
    launch()
    with pytest.raises(Breach, match="a replay after"):
        engine.synchronize()


def test_a_read_before_synchronisation_gets_poison(step, monkeypatch):
    engine, _, tensors = step
    assert engine.download(tensors["tokens"]).tolist() == [[0], [0]]
    with monkeypatch.context() as patch:
        patch.setattr(engine.driver, "synchronize", lambda: None)
        assert engine.download(tensors["tokens"]).tolist() == [[-1], [-1]]


def test_pinned_memory_reused_too_soon(step, monkeypatch):
    engine, _, tensors = step
    with monkeypatch.context() as patch:
        patch.setattr(engine.driver, "synchronize", lambda: None)
        engine.prepare([], send=tensors["starts"])()
    engine.mirror(tensors["starts"])[:] = 1
    with pytest.raises(Breach, match="rewritten before its copy ran"):
        engine.synchronize()


def test_a_method_that_the_vendor_lacks(rtx):
    with pytest.raises(Breach, match="execute_async_v2"):
        imitates(rtx.IExecutionContext)(type("Context", (), {"execute_async_v2": None}))
