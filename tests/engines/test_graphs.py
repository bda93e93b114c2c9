"""Every graph obeys TensorRT's rules, and the real TensorRT-RTX builder compiles it."""

import onnx
import pytest

from seqdraft import export_bundle
from seqdraft.bundle.folder import Bundle
from seqdraft.engines.tensorrt.build import build_engines
from tests import tiny, tiny_families
from tests.engines.rules import breaches

OTHER_FAMILIES = ("marian-separate", "mbart50", "m2m100", "pegasus", "byt5")


def load(graph):
    return onnx.load(graph, load_external_data=False)


def check(path):
    """`path` is a bundle that has been built."""
    graphs = Bundle.open(path).graphs()
    assert [f"{graph.name}: {breach}" for graph in graphs for breach in breaches(load(graph))] == []
    plans = list(path.glob("engines/*.engine"))
    assert len(plans) == len(graphs) >= 4
    assert all(plan.stat().st_size > 10_000 for plan in plans)


@pytest.mark.parametrize(
    ("name", "precision"), [*[(name, each) for name in tiny.MODELS for each in ("fp32", "fp16")], ("t5-gated", "bf16")]
)
def test_tiny_models(name, precision, bundle, compiled):
    check(compiled(bundle(name, precision)))


@pytest.mark.parametrize("name", OTHER_FAMILIES)
def test_other_families(name, compiled, tmp_path):
    tiny_families.save(folder := tmp_path / "checkpoint", name)
    for precision in ("fp32", "fp16"):
        check(compiled(export_bundle(folder, tmp_path / precision, precision=precision)))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_trained_drafters_keep_the_rules(precision, with_drafters):
    graphs = [graph for graph in Bundle.open(with_drafters(precision)).graphs() if "drafters" in graph.parts]
    assert len(graphs) == 6
    assert [f"{graph}: {breach}" for graph in graphs for breach in breaches(load(graph))] == []


@pytest.mark.real
def test_t5_small(rtx, tmp_path):
    path = export_bundle("google-t5/t5-small", tmp_path / "bundle", precision="fp16")
    sizes = {plan.stem: plan.stat().st_size for plan in build_engines(path)}
    check(path)
    assert 80e6 < sizes["verify"] < 160e6  # it holds the decoder's weights, and the tied embedding once


def first(model, kind):
    return next(node for node in model.graph.node if node.op_type == kind)


def read_old_cache(model):
    first(model, "Attention").input[1] = first(model, "TensorScatter").input[0]


def size_from_data(model):
    first(model, "Expand").input[1] = "positions"


@pytest.mark.parametrize(
    ("spoil", "rule"),
    [
        (lambda model: first(model, "Attention").input.extend(["", "", "source_lengths"]), "and nothing else"),
        (lambda model: first(model, "Attention").attribute.append(onnx.helper.make_attribute("is_causal", 1)), "scale"),
        (lambda model: model.opset_import.add(domain="com.microsoft", version=1), "default domain"),
        (lambda model: setattr(model.graph.input[0].type.tensor_type.shape.dim[1], "dim_param", "k"), "has a name"),
        (read_old_cache, "never read"),
        (size_from_data, "an input's values"),
    ],
)
def test_the_rules_catch_a_breach(spoil, rule, bundle):
    spoil(model := load(bundle("t5") / "verify.onnx"))
    assert any(rule in breach for breach in breaches(model))
