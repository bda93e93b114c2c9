"""The kernels against the graphs that define the model, on the same tensors."""

import shutil
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from numpy.random import default_rng

from seqdraft import Generator, SeqdraftError, export_bundle
from seqdraft.bundle.folder import Bundle
from seqdraft.engines.fused.cpu import coverage
from seqdraft.engines.fused.cpu.engine import NativeEngine
from seqdraft.engines.fused.cpu.library import instruction_sets
from seqdraft.evaluation.gpu.scores import compare_bits
from tests import tiny
from tests.engines.native.calls import Call
from tests.watching import WatchedEngine, engine_of, watched


def on_both(calls, integer_attention=False):
    """-> for each call, what the kernels gave and what the graph did"""
    with (
        closing(NativeEngine(calls[0].bundle, 1, instruction_sets()[-1:])) as ours,
        closing(NativeEngine(calls[0].bundle, 1, ())) as graphs,
    ):
        assert "fused kernels" in ours.kernels
        ours.integer_attention &= integer_attention
        return [(call.on(ours), call.on(graphs)) for call in calls]


def errors(results, name, centred=False):
    """Each token's largest error, as a share of the values' spread."""
    pairs = [(ours[name], theirs[name]) for ours, theirs in results if name in ours]
    differences = [((a - b) / b.std()).reshape(-1, a.shape[-1]) for a, b in pairs]
    return np.concatenate([np.abs(each - centred * each.mean(1, keepdims=True)).max(1) for each in differences])


@pytest.mark.parametrize("name", ["t5", "odd", "bart", "marian", "pegasus", "whisper"])
def test_int8_is_the_graphs_own_arithmetic(name, recorded):
    """The last bit of a float can tip a rounding to int8, so a few tokens differ by such a step."""
    results = on_both([call for call in recorded(name, "int8") if call.role != "scores"])
    for output in ("hidden", "logits", "memory"):
        found = errors(results, output, centred=output == "logits")
        assert np.quantile(found, 0.3) < 2e-5
        assert found.max() < 0.3
    assert errors(results, "logits").max() < 0.3
    for ours in (ours for ours, _ in results if "ids" in ours):
        assert (ours["ids"] == ours["logits"].argmax(-1)).all()
        assert not ours["not_finite"].any()


@pytest.mark.parametrize("name", ["t5", "odd", "bart", "whisper"])
def test_integer_attention_adds_little_to_int8s_own_error(name, recorded):
    """Its errors are far below a step of int8, but tip some roundings. fp32 shows what all of int8's rounding does."""
    calls = [call for call in recorded(name, "int8") if call.role == "encoder"]
    full = recorded(name, "fp32")[0].bundle
    with closing(NativeEngine(full, 1)) as engine:
        exact = [call._replace(bundle=full).on(engine) for call in calls]

    def error(integers):
        results = [(ours, theirs) for (ours, _), theirs in zip(on_both(calls, integers), exact, strict=True)]
        return errors(results, "memory").mean(), errors(results, "cross.0.value").mean()

    assert error(True) != error(False)
    assert error(True) == pytest.approx(error(False), rel=0.1)


@pytest.mark.parametrize("name", ["t5", "odd", "bart", "marian", "pegasus", "whisper"])
def test_fp32_is_the_graphs_up_to_rounding(name, recorded):
    results = on_both([call for call in recorded(name, "fp32") if call.role in ("encoder", "body", "head")])
    for output in ("memory", "hidden", "logits"):
        assert errors(results, output).max() < 1e-4
    assert all((ours["ids"] == theirs["ids"]).all() for ours, theirs in results if "ids" in ours)


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_fp32_has_the_same_bits_in_any_block_tree_or_batch(name, bundle):
    sources = default_rng(0).integers(4, 60, (7, 40)).tolist()
    with Generator(bundle(name), "cpu", threads=2) as generator:
        options = {"drafter": "none", "num_beams": 1, "min_new_tokens": 16, "max_new_tokens": 16}
        finding = compare_bits(generator, [ids[: 3 + 6 * row] for row, ids in enumerate(sources)], options)
    assert finding.passed, finding.text


@pytest.mark.parametrize("name", ["odd", "bart", "whisper"])
def test_the_twin_ranks_as_its_graph_does(name, recorded):
    """The two round in different ways: the graph has one scale for all of a call's tokens."""
    results = on_both([call for call in recorded(name, "fp32") if call.role == "twin"])
    for output in ("hidden", "ranked_scores", "ranked_logprobs"):
        assert np.median(errors(results, output)) < 0.2
    assert np.median(errors(results, "logits")) < 0.5  # most are in 4 bits
    best = np.concatenate([(ours["ranked"] == theirs["ranked"])[0, :, 0] for ours, theirs in results])
    assert best.mean() > 0.85
    for ours, _ in results:
        assert (np.take_along_axis(ours["logits"], ours["ranked"], -1) == ours["ranked_scores"]).all()
        assert (np.diff(ours["ranked_scores"]) <= 0).all()


@pytest.mark.parametrize("name", ["odd", "bart"])
def test_the_shortlist_proves_what_its_graph_does(name, recorded):
    results = on_both([call for call in recorded(name, "fp32") if call.role == "shortlist"])
    assert results
    for ours, theirs in results:
        sure = theirs["proved"]
        assert sure.any()
        assert ours["proved"][sure].all()
        assert (ours["ranked"][sure] == theirs["ranked"][sure]).all()
        np.testing.assert_allclose(ours["ranked_scores"][sure], theirs["ranked_scores"][sure], atol=1e-4)


@pytest.mark.parametrize(("vocabulary", "edits"), [(77, 3), (1001, 40), (1001, 990)])
def test_scores_are_the_graphs_with_ties_bans_and_penalties(vocabulary, edits, tmp_path):
    path = export_bundle(tiny.save(tmp_path / "checkpoint", "t5", vocab_size=vocabulary), tmp_path / "bundle")
    call, sizes, rng = Call(Bundle.open(path), "scores", {}), {"batch": 2, "block": 5, "edits": edits}, default_rng(0)
    arrays = {name: np.zeros(kind.shape(sizes), kind.dtype) for name, kind in call.graph.signature.items()}
    arrays["logits"][:] = rng.integers(-30, 30, (2, 5, vocabulary)) / 4
    arrays["edit_ids"][:] = rng.random((2, 5, vocabulary)).argsort()[..., :edits]
    arrays["edit_biases"][:] = rng.choice([-np.inf, -1.03, 2.07], (2, 5, edits), p=[0.9, 0.05, 0.05])
    arrays["edit_penalties"][:] = 1.37
    for name, most in (("targets", vocabulary), ("top_k_index", arrays["top_ids"].shape[2]), ("beams", 2)):
        arrays[name][:] = rng.integers(most, size=(2, 5))
    ((ours, theirs),) = on_both([call._replace(arrays=arrays)])
    for name in call.graph.outputs:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-5, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_rounding_does_not_hide_a_value_that_is_not_finite(value, recorded):
    call = next(call for call in recorded("t5", "int8") if len(call.arrays.get("starts", ())) > 1)
    values = call.arrays["cross.1.value"].copy()
    values[0, 0, 0, 3] = value
    with closing(NativeEngine(call.bundle, 1)) as engine:
        spoilt = call._replace(arrays=call.arrays | {"cross.1.value": values}).on(engine)
    in_first_row = np.arange(call.arrays["tokens"].size) < call.arrays["counts"][0]
    assert (spoilt["not_finite"][0] == in_first_row).all()


@pytest.mark.parametrize("token", [-1, 1 << 40])
def test_a_token_past_the_vocabulary_is_not_looked_up(token, recorded):
    call = next(call for call in recorded("t5", "int8") if call.role == "verify")
    tokens = np.full_like(call.arrays["tokens"], token)
    with closing(NativeEngine(call.bundle, 1)) as engine:
        assert call._replace(arrays=call.arrays | {"tokens": tokens}).on(engine)["not_finite"].all()


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("decoder.0.self.qkv.weight", "[32, 96]", "[96, 32]"),
        ("decoder.1.ffn.in.scale", "[48]", "[40]"),
        ("decoder.0.cross.norm.weight", "[32]", "[16]"),
        ("decoder.embedding", "[64, 32]", "[60, 32]"),
        ("decoder.embedding", '"F16"', '"I8" '),
        ("head.smoothing", "[32]", "[24]"),
    ],
)
def test_weights_that_do_not_fit_the_manifest_never_reach_the_kernels(name, old, new, bundle, tmp_path):
    weights = shutil.copytree(bundle("t5", "int8"), tmp_path / "bundle") / "weights.safetensors"
    before, entry, after = weights.read_bytes().partition(f'"{name}": {{'.encode())
    weights.write_bytes(before + entry + after.replace(old.encode(), new.encode(), 1))
    with pytest.raises(SeqdraftError, match="damaged"):
        watched(weights.parent)


def test_what_runs_on_a_graph_says_why(bundle, tmp_path):
    def said(path, sets=("AVX2",)):
        return coverage.describe(Bundle.open(path), sets)

    assert said(bundle("t5", "int8")) == said(bundle("t5")) == "fused kernels (AVX2)"
    assert said(bundle("t5"), ["AVX-512 VNNI beside AMX"]) == "fused kernels (AVX-512 VNNI beside AMX)"
    assert said(bundle("t5", "int8"), ["AVX-512 VNNI beside AMX"]).endswith("; an ONNX graph for the encoder")
    assert said(bundle("t5gemma")) == "ONNX graphs, since it has rotary positions"
    assert said(bundle("t5", "int8"), ()).startswith("ONNX graphs, since this processor has neither AVX2 nor")
    narrow = export_bundle(tiny.save(tmp_path / "checkpoint", "t5", d_ff=44), tmp_path / "bundle", precision="int8")
    with watched(narrow) as generator:
        assert "since it has a layer 44 wide" in engine_of(generator).kernels
        assert generator.generate("ban ban", min_new_tokens=3).token_ids


def test_another_processor_runs_the_twin_on_its_graph(bundle, generator):
    options, texts = {"min_new_tokens": 24, "max_new_tokens": 24}, tiny.sentences(6)
    with watched(bundle("t5"), partial(WatchedEngine, sets=())) as on_graphs:
        results = on_graphs.generate(texts, "", "twin", 8, 3, **options)
    assert tiny.ids(results) == tiny.ids(generator("t5").generate(texts, drafter="none", **options))
    assert sum(result.steps for result in results) < 5 * len(texts)


def test_the_sets_are_those_that_the_system_reports():
    with open("/proc/cpuinfo") as lines:
        flags = next(set(line.split()) for line in lines if line.startswith(("flags", "Features")))
    named = {"avx512_vnni": "AVX-512 VNNI", "avx_vnni": "AVX-VNNI", "avx2": "AVX2", "asimddp": "Arm dot products"}
    assert [name for name in instruction_sets() if name in named.values()] == [named[f] for f in named if f in flags]
