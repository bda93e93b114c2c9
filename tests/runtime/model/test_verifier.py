"""The CPU's shortlisted head gives the exact head's choice, or says that it cannot tell."""

from contextlib import closing

import numpy as np
import pytest
import torch

from seqdraft import export_bundle
from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import RANKED
from seqdraft.engines.fused.cpu.engine import NativeEngine
from seqdraft.export.graphs.cpu.shortlist import shortlist_weights
from tests import tiny
from tests.engines.native.calls import Call
from tests.watching import WatchedEngine, record_runs, watched


@pytest.fixture(scope="module", params=["t5", "bart"])
def crowded(request, tmp_path_factory):
    """A checkpoint and its bundle, in which 40 ids differ from each other by less than int8 can show."""
    model, tokenizer = tiny.build(request.param, vocab_size=256)
    with torch.no_grad():
        head = model.get_output_embeddings().weight
        head[100:140] = 2.2 * head[100] + 0.002 * torch.randn(40, 32, generator=torch.Generator().manual_seed(0))
        if request.param == "bart":
            model.final_logits_bias[0, :100] = torch.linspace(-2, 2, 100)
    folder = tmp_path_factory.mktemp("crowded")
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    return folder / "model", export_bundle(folder / "model", folder / "bundle")


def run(path, role, hidden, sets=None):
    """-> its outputs. With no instruction `sets` the graph itself runs, and not our kernels."""
    call, sizes = Call(Bundle.open(path), role, {}), {"batch": hidden.shape[0], "block": hidden.shape[1]}
    empty = {name: np.zeros(kind.shape(sizes), kind.dtype) for name, kind in call.graph.signature.items()}
    with closing(NativeEngine(call.bundle, 1, sets)) as engine:
        return call._replace(arrays=empty | {"hidden": hidden}).on(engine)


@pytest.mark.parametrize("sets", [None, ()])
@pytest.mark.parametrize("outlier", [1, 30])
def test_a_decided_id_is_the_exact_one(crowded, outlier, sets):
    hidden = np.random.default_rng(0).standard_normal((50, 100, 32), np.float32)
    hidden[..., 3] *= outlier
    listed, logits = run(crowded[1], "shortlist", hidden, sets), run(crowded[1], "head", hidden)["logits"]
    exact, ranked, decided = logits.argmax(axis=2), listed["ranked"], listed["proved"]
    chosen, best = np.take_along_axis(logits, ranked, axis=2), -np.sort(-logits, axis=2)[..., :RANKED]
    assert chosen[decided] == pytest.approx(best[decided], rel=1e-5)  # two ids can tie to within rounding
    assert decided.mean(axis=(0, 1))[:4].min() > 0.5
    in_crowd = (exact >= 100) & (exact < 140)
    assert in_crowd.sum() > 20
    assert not decided[in_crowd].any()


def test_the_bound_is_what_the_worst_inputs_need():
    rest = np.random.default_rng(0).standard_normal((64, 32), np.float32)
    integers, scale, bound = shortlist_weights(rest, np.zeros((1, 32), np.float32), np.zeros(1)).values()
    rounded = integers.T * scale[:, None].astype(float)
    # An input along an id's rounding error, and one whose every channel is rounded the wrong way.
    worst = np.array([np.linalg.norm(rest - rounded, axis=1), np.abs(rounded).sum(axis=1) / 254])
    assert np.all(worst <= bound[:2])
    assert np.all(bound[:2] < 1.05 * worst)


@pytest.mark.parametrize("sets", [None, ()])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_scores_that_are_not_finite_are_never_decided(crowded, value, sets):
    hidden = np.ones((1, 1, 32), np.float32)
    hidden[..., 5] = value
    assert not run(crowded[1], "shortlist", hidden, sets)["proved"].any()


@pytest.mark.parametrize("constraints", [{}, {"no_repeat_ngram_size": 1}, {"repetition_penalty": 1.2}], ids=str)
def test_undecided_positions_get_the_exact_head(crowded, constraints):
    texts = tiny.sentences(40)
    expected = tiny.oracle(crowded[0], texts, max_new_tokens=12, **constraints)
    assert sum(100 <= token < 140 for ids in expected for token in ids) > 2
    with watched(crowded[1]) as generator:
        for drafter in ("none", "twin"):
            assert tiny.ids(generator.generate(texts, drafter=drafter, max_new_tokens=12, **constraints)) == expected


def test_a_ban_on_the_best_id_needs_no_exact_head(fresh, checkpoint):
    texts = tiny.sentences(6)
    first = {result.token_ids[0] for result in fresh.generate(texts, max_new_tokens=1)}
    options, runs = {"suppress_tokens": sorted(first)[:2], "max_new_tokens": 4}, record_runs(fresh)
    assert tiny.ids(fresh.generate(texts, drafter="none", **options)) == tiny.oracle(checkpoint("t5"), texts, **options)
    assert {name for name, _ in runs} == {"encoder", "body", "shortlist"}


def test_a_small_head_is_read_whole(bundle, greedy):
    class Usual(WatchedEngine):
        small_head = tiny.VOCABULARY * 32

    with watched(bundle("t5"), Usual) as generator:
        runs = record_runs(generator)
        assert tiny.ids(generator.generate(list(greedy), drafter="input")) == list(greedy.values())
    assert {name for name, _ in runs} == {"encoder", "body", "head"}


@pytest.mark.parametrize("constraints", [{}, {"no_repeat_ngram_size": 1}, {"repetition_penalty": 1.2}], ids=str)
def test_relaxed_acceptance_keeps_the_shortlist_and_its_definition(crowded, constraints):
    texts, options = tiny.sentences(20), {"accept_top": 5, "accept_tolerance": 3.0, "max_new_tokens": 12, **constraints}
    with watched(crowded[1]) as generator:
        guess = [ids[:1] + ids[2:] for ids in tiny.ids(generator.generate(texts, max_new_tokens=12))]
        expected = generator.generate(texts, "", "input", guess=guess, logprobs=True, **options)  # from the whole head
        runs = record_runs(generator)
        assert tiny.ids(generator.generate(texts, "", "input", guess=guess, **options)) == tiny.ids(expected)
    assert "scores" not in {role for role, _ in runs}
    nodes = {
        name: sum(tensors["hidden"].shape[1] for role, tensors in runs if role == name) for name in ("head", "body")
    }
    assert nodes["head"] < 0.75 * nodes["body"]
