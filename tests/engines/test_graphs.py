"""Every graph obeys TensorRT's rules, and the real TensorRT-RTX builder compiles it."""

import onnx
import pytest

from seqdraft import export_bundle
from seqdraft.bundle.drafters import portable_graphs
from seqdraft.bundle.folder import Bundle
from seqdraft.engines.tensorrt.adapt import adapted_model
from seqdraft.engines.tensorrt.build import build_engines
from tests import tiny
from tests.engines.rules import breaches

OTHER_FAMILIES = ("marian-separate", "mbart50", "m2m100", "pegasus", "byt5", "umt5", "t5gemma", "t5gemma-uneven")


def load(graph):
    return onnx.load(graph, load_external_data=False)


def check(path):
    """`path` is a bundle that has been built."""
    graphs = [graph.path for graph in portable_graphs(Bundle.open(path))]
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
def test_other_families(name, bundle, compiled):
    for precision in ("fp32", "fp16"):
        check(compiled(bundle(name, precision)))


@pytest.mark.parametrize("half_masks", [False, True])
def test_fp16_attention_is_given_fp32_operands_and_only_the_used_keys(half_masks, bundle):
    model = adapted_model(bundle("t5", "fp16") / "verify.onnx", 64, half_masks=half_masks)
    made_by = {name: node for node in model.graph.node for name in node.output}
    attention = [node for node in model.graph.node if node.op_type == "Attention"]
    for node in attention:
        casts = [made_by[name] for name in node.input if made_by[name].op_type == "Cast"]
        assert sum(cast.attribute[0].i == onnx.TensorProto.FLOAT for cast in casts) == 4 - half_masks
    keys = [made_by.get(made_by[node.input[1]].input[0]) for node in attention]
    assert [node and node.op_type for node in keys] == ["Slice", None] * 2  # self-attention, then cross-attention


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_the_parser_is_left_no_scale_to_apply(precision, bundle):
    nodes = adapted_model(bundle("bart", precision) / "verify.onnx", 64).graph.node
    assert [node.attribute[0].f for node in nodes if node.op_type == "Attention"] == [1] * 4
    factors = [node.attribute[0].t for node in nodes if node.output[0].endswith(".scale")]
    assert [float(onnx.numpy_helper.to_array(factor)) for factor in factors] == [0.25] * 4


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_trained_drafters_keep_the_rules(precision, with_drafters):
    graphs = [
        graph.path for graph in portable_graphs(Bundle.open(with_drafters(precision))) if "drafters" in graph.path.parts
    ]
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
    first(model, "Expand").input[1] = "starts"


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
