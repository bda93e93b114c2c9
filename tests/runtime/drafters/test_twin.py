"""The twin drafts well, knows when it may be wrong, and cannot change the output."""

import math
import random

import pytest

from seqdraft import OptionError, export_bundle
from seqdraft.export.graphs.cpu import outliers
from seqdraft.generator import session_of
from seqdraft.runtime.drafters.confidence import MarginEstimator
from tests import tiny
from tests.watching import engine_of, record_runs, watched

TEXTS = tiny.sentences(12, seed=5, longest=40)


@pytest.mark.parametrize("name", tiny.MODELS)
@pytest.mark.parametrize("batch_size", [1, 5])
def test_the_twin_is_mostly_right(name, batch_size, generator):
    results = generator(name).generate(TEXTS, "", "twin", 8, batch_size, min_new_tokens=36, max_new_tokens=36)
    assert 36 * len(TEXTS) / sum(result.steps for result in results) > 5


@pytest.mark.parametrize("batch_size", [1, 5])
@pytest.mark.parametrize(
    "constraints",
    [{"no_repeat_ngram_size": 2}, {"repetition_penalty": 1.5}, {"num_beams": 3, "no_repeat_ngram_size": 2}],
    ids=str,
)
def test_the_twin_follows_the_logits_processors(constraints, batch_size, generator):
    options = {"min_new_tokens": 24, "max_new_tokens": 24, **constraints}
    results = generator("t5").generate(TEXTS, "", "twin", 4, batch_size, **options)
    assert tiny.ids(results) == tiny.ids(generator("t5").generate(TEXTS, drafter="none", **options))
    assert 24 * len(TEXTS) / sum(result.steps for result in results) > 3


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_outlying_channels_do_not_spoil_the_twin(tmp_path, monkeypatch):
    model, tokenizer = tiny.build("t5")
    for block in model.decoder.block:  # the same function, with one channel of its products' inputs far larger
        block.layer[2].layer_norm.weight.data[3] *= 300
        block.layer[2].DenseReluDense.wi.weight.data[:, 3] /= 300
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "checkpoint")

    def tokens_per_step(name):
        with watched(export_bundle(tmp_path / "checkpoint", tmp_path / name)) as generator:
            results = generator.generate(TEXTS, "", "twin", 8, 12, min_new_tokens=36, max_new_tokens=36)
        return 36 * len(TEXTS) / sum(result.steps for result in results)

    assert tokens_per_step("balanced") > 5
    monkeypatch.setattr(outliers, "OUTLIER_RATIO", math.inf)
    assert tokens_per_step("as it is") < 4


def test_a_wrong_twin_changes_nothing(bundle, generator):
    """It writes into the verifier's own caches, so here it writes rubbish."""
    with watched(bundle("t5")) as spoiled:

        def misread(role, tensors):
            if role == "twin":
                session_of(spoiled).engine.view(tensors["tokens"])[:] //= 2

        engine_of(spoiled).hooks.append(misread)
        results = spoiled.generate(TEXTS, drafter="twin", block_size=6, batch_size=5, trace=True)
    assert sum(bool(step.rejected) for result in results for step in result.trace) > 20
    assert tiny.ids(results) == tiny.ids(generator("t5").generate(TEXTS, drafter="none"))


@pytest.mark.parametrize("factor", [1e-18, 1e-39])
def test_weights_that_have_decayed_to_nothing(factor, tmp_path):
    """Their scale must not overflow the bias: what the twin writes stays in the verifier's caches."""
    model, tokenizer = tiny.build("bart", d_model=24)
    for layer in model.model.decoder.layers:
        layer.fc1.weight.data[:8] *= factor
        layer.fc1.bias.data[:8] = 0.5
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    options = {"num_beams": 3, "min_new_tokens": 30, "max_new_tokens": 30}
    with watched(tmp_path) as generator:
        results = generator.generate(TEXTS, "", "twin", 3, 6, **options)
    assert tiny.ids(results) == tiny.oracle(tmp_path, TEXTS, **options)
    assert 30 * len(TEXTS) / sum(result.steps for result in results) > 2


def test_the_twin_is_refused_by_name_at_other_precisions(generator):
    with pytest.raises(OptionError, match="needs fp32 on the CPU or on cuda"):
        generator("t5", "int8").generate(TEXTS, drafter="twin")


def test_heads_too_narrow_for_the_fused_operator(tmp_path):
    checkpoint, options = tiny.save(tmp_path, "t5", d_kv=12), {"min_new_tokens": 20, "max_new_tokens": 20}
    with watched(checkpoint) as generator:
        results = generator.generate(TEXTS[:4], "", "twin", 8, 1, **options)
    assert tiny.ids(results) == tiny.oracle(checkpoint, TEXTS[:4], **options)
    assert sum(result.steps for result in results) < 20


@pytest.mark.parametrize("scale", [0.02, 0.2])
def test_the_noise_is_learnt(scale):
    rng, noise = random.Random(0), MarginEstimator()
    for _ in range(600):
        margin = rng.expovariate(2)
        noise.learn([margin], [0], [rng.random() < 0.5 * math.exp(-margin / scale)])
    assert 1 - noise.probability(scale) == pytest.approx(0.5 / math.e, rel=0.5)
    assert noise.probability(10 * scale) > 0.97


def test_the_twin_learns_its_noise_from_what_is_kept(fresh):
    noise = session_of(fresh).drafter_loader.load("twin").members[0].estimator
    before = noise.probability(0.1)
    fresh.generate(TEXTS, drafter="twin", do_sample=True, seed=0)
    assert noise.probability(0.1) == before, "a sampled token says nothing about it"
    fresh.generate(TEXTS * 3, drafter="twin", batch_size=1, min_new_tokens=40)
    assert noise.probability(0.1) > before + 0.03


def test_the_twin_does_not_read_a_long_forced_prefix_at_every_step(fresh):
    options = {"target_prefix": [[7] * 40] * 2, "min_new_tokens": 4, "max_new_tokens": 4}
    expected, runs = tiny.ids(fresh.generate(TEXTS[:2], drafter="none", **options)), record_runs(fresh)
    assert tiny.ids(fresh.generate(TEXTS[:2], drafter="twin", **options)) == expected
    assert 0 < sum(name == "twin" for name, _ in runs) < 20
