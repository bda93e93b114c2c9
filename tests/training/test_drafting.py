"""Trained drafters in the loop: they learn, they compute what torch does, and they never change the output."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from seqdraft import Draft, export_bundle
from seqdraft.bundle.drafters import KINDS
from seqdraft.training.corpus import Corpus
from seqdraft.training.distil import Distiller
from seqdraft.training.kinds import count_steps
from tests import drafters, tiny
from tests.watching import RemoteEngine, StepClock, WatchedEngine, engine_of, record_runs, spied, watched

TEXTS = tiny.sentences(12, seed=99)
LIMIT = {"max_new_tokens": drafters.LIMIT}
CASES = [*(("t5", kind, False) for kind in KINDS), ("t5-gated", "nar", True), ("bart", "ar", True)]


def rate(results):
    return sum(len(result.token_ids) for result in results) / sum(result.steps for result in results)


@pytest.mark.parametrize(("name", "kind", "own_encoder"), CASES)
def test_each_kind_learns(trained, name, kind, own_encoder):
    result = trained(name, kind, own_encoder).result
    assert result.tokens_per_step > result.untrained_tokens_per_step + 0.1


@pytest.mark.parametrize(("name", "kind", "own_encoder"), CASES)
def test_every_draft_is_the_torch_networks(trained, name, kind, own_encoder):
    result, network = trained(name, kind, own_encoder)
    with watched(result.bundle) as generator:
        distiller = Distiller(generator, LIMIT)
        corpus = Corpus(distiller.shards(distiller.encoded(drafters.SOURCES, {})), tiny.VOCABULARY, network.device)
    (batch,) = corpus.held_out_batches(10_000)
    sources = [tuple(source[inside].tolist()) for source, inside in zip(batch.source, batch.inside, strict=True)]
    newest, compared = torch.zeros_like(batch.valid), []

    def compare(draft, rows, block_size):
        drafts = draft(rows, block_size)
        index = [sources.index(row.source) for row in rows]
        newest[index, [len(row.output) for row in rows]] = True
        part = batch.rows(torch.tensor(index))
        with torch.no_grad():
            probabilities = network.propose(part, network.read(part), newest[index], block_size)
            tokens, confidence = network.choose(probabilities, part.source)
        for place, (row, ours) in enumerate(zip(rows, drafts, strict=True)):
            wanted = part.target[place, len(row.output) :][part.valid[place, len(row.output) :]].tolist()
            for ahead, (token, actual) in enumerate(zip(ours.tokens, wanted, strict=False)):
                assert token == tokens[place, ahead]
                assert ours.confidence[ahead] == pytest.approx(float(confidence[place, ahead]), abs=5e-3)
                compared.append(token == actual)
                if kind == "ar" and token != actual:
                    break  # torch read the target from here on, not the draft
        return drafts

    with watched(result.bundle, partial(WatchedEngine, sets=())) as generator:  # our kernels would round to 8 bits
        results = generator.generate(sources, "", spied(generator, kind, compare), block_size=5, batch_size=7, **LIMIT)
    assert 30 < sum(compared) < len(compared) - 30
    assert [result.steps for result in results] == count_steps(network, batch, 5).tolist()


@pytest.mark.parametrize("kind", [*KINDS, "auto"])
def test_the_output_is_transformers(full, checkpoint, kind):
    expected = tiny.oracle(checkpoint("t5"), TEXTS[:6], max_new_tokens=48)
    with watched(full) as generator:
        assert set(KINDS) < set(generator.drafters)
        for block_size, batch_size in ((None, 1), (None, 4), (1, 3), (16, 4)):
            assert tiny.ids(generator.generate(TEXTS[:6], "", kind, block_size, batch_size)) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_long_forced_prefixes_and_rules(full, generator, kind):
    options = {"target_prefix": " ".join(tiny.WORDS[:40]), "no_repeat_ngram_size": 3, "min_new_tokens": 8}
    expected = generator("t5").generate(TEXTS[:3], drafter="none", **options)
    with watched(full) as drafted:
        assert tiny.ids(drafted.generate(TEXTS[:3], "", kind, 16, **options)) == tiny.ids(expected)


@pytest.mark.parametrize("kind", ["ar", "nar"])
def test_catching_up_gives_the_same_draft(full, kind):
    """A row that was skipped for more than a block, and whose neighbours were not, against one read all at once."""
    compared = []

    def skipping(draft, rows, block_size):
        asked = [row for row in rows if len(row.output) == 22 or (row.slot.index % 2 and not row.output)]
        first = draft(asked, block_size) if asked else []
        for row, ours in zip(asked, first, strict=True):
            if row.output:
                draft([other for other in rows if other is not row] or [row], block_size)
                (again,) = draft([row], block_size)
                row.slot.forget_drafts()
                (afresh,) = draft([row], block_size)
                for other in (again, afresh):
                    assert other.tokens[: len(ours.tokens)] == ours.tokens[: len(other.tokens)]
                    assert np.isclose(other.confidence[0], ours.confidence[0], atol=1e-4)
                compared.append(row)
                for other in rows:
                    other.slot.forget_drafts()
        return [Draft((), ())] * len(rows)

    with watched(full) as generator:
        generator.generate(TEXTS[:4], "", spied(generator, kind, skipping), 4, min_new_tokens=30, max_new_tokens=30)
    assert len(compared) == 4


def test_calls_with_different_drafters_share_the_batch(full):
    calls = [(kind, size) for kind in (*KINDS, "none") for size in (2, 6)]
    with watched(full) as generator:

        def run(call):
            return [(result.token_ids, result.steps) for result in generator.generate(TEXTS, "", *call, 3, **LIMIT)]

        alone = [run(call) for call in calls]
        with ThreadPoolExecutor(len(calls)) as pool:
            assert list(pool.map(run, calls)) == alone


def test_ar_stops_when_unsure_unless_the_block_is_fixed(full):
    drafts = []
    with watched(full) as generator:
        ar = spied(generator, "ar", lambda draft, *args: drafts.extend(made := draft(*args)) or made)
        generator.generate(TEXTS[:4], "", ar, batch_size=1, **LIMIT)
        assert all(np.prod(draft.confidence[:-1]) > 0.2 for draft in drafts if draft.parents is None)
        drafts.clear()
        generator.generate(TEXTS[:4], "", ar, 8, batch_size=1, **LIMIT)
        assert any(np.prod(draft.confidence[:-1]) < 0.2 for draft in drafts)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options",
    [{}, {"no_repeat_ngram_size": 2, "repetition_penalty": 1.2}, {"do_sample": True, "seed": 2}, {"logprobs": True}],
    ids=["plain", "constraints", "sampled", "scored"],
)
def test_where_reading_waits_a_draft_rides_in_the_verifiers_launch(full, kind, options):
    with watched(full) as generator:
        seen = generator.generate(TEXTS, "", kind, 6, 5, **LIMIT, **options)
    with watched(full, RemoteEngine) as generator:
        unseen = spied(generator, kind, lambda *_: pytest.fail("the host looked at a draft"))
        chains, trees, planned = (
            generator.generate(TEXTS, "", unseen, size, 5, **LIMIT, **options) for size in (6, 16, None)
        )
    assert tiny.ids(chains) == tiny.ids(trees) == tiny.ids(planned) == tiny.ids(seen)
    assert "repetition_penalty" in options or [result.steps for result in chains] == [result.steps for result in seen]
    assert rate(trees) > rate(chains) or "repetition_penalty" in options
    for ours, expected in zip(trees, seen, strict=True):
        assert ours.logprobs == (expected.logprobs and pytest.approx(expected.logprobs, abs=1e-3))


@pytest.mark.parametrize("kind", KINDS)
def test_alternatives_bring_more_tokens_than_a_chain(full, kind):
    with watched(full) as generator:
        chain, tree = (generator.generate(TEXTS, "", kind, size, **LIMIT) for size in (8, 16))
    assert tiny.ids(tree) == tiny.ids(chain)
    assert rate(tree) > 1.1 * rate(chain)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_drafts_for_beams(full, kind):
    with watched(full) as generator:
        plain, drafted = (generator.generate(TEXTS, "", name, 3, 5, num_beams=2, **LIMIT) for name in ("none", kind))
    assert tiny.ids(drafted) == tiny.ids(plain)
    assert rate(drafted) > rate(plain)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "constraints", [{}, {"no_repeat_ngram_size": 2, "repetition_penalty": 1.2}], ids=["plain", "constraints"]
)
def test_where_reading_waits_a_step_of_drafted_beams_is_one_launch(full, generator, kind, constraints):
    options = {"num_beams": 3, "logprobs": True, "max_new_tokens": 14, **constraints}
    plain = generator("t5").generate(TEXTS, drafter="none", **options)
    with watched(full, RemoteEngine, StepClock()) as remote:
        chains = remote.generate(TEXTS, "", kind, 3, 1, **options)
        assert engine_of(remote).launches == sum(result.steps for result in chains)
        trees = remote.generate(TEXTS, "", kind, batch_size=4, **options)
    for drafted in (chains, trees):
        assert tiny.ids(drafted) == tiny.ids(plain)
        assert [result.score for result in drafted] == pytest.approx([result.score for result in plain], abs=1e-4)
    assert rate(trees) > rate(plain)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_other_precisions_draft_as_well(full, checkpoint, tmp_path, precision):
    folders = [full / "drafters" / kind for kind in KINDS]
    export_bundle(checkpoint("t5"), tmp_path / "low", precision=precision, drafters=folders)
    with watched(full) as exact, watched(tmp_path / "low") as low:
        for kind in KINDS:
            rates = [rate(one.generate(TEXTS, "", kind, 8, **LIMIT)) for one in (exact, low)]
            assert rates[1] - 1 > 0.6 * (rates[0] - 1) > 0


def test_a_bundle_with_the_smallest_block(full, generator, tmp_path):
    export_bundle(full, tmp_path / "narrow", max_block=1, max_output=12)
    expected = tiny.ids(generator("t5").generate(TEXTS[:4], drafter="none", max_new_tokens=12))
    with watched(tmp_path / "narrow") as narrow:
        for kind in KINDS:
            assert tiny.ids(narrow.generate(TEXTS[:4], drafter=kind)) == expected


def test_a_wide_ar_drafter_has_an_8_bit_copy_that_drafts_alike(tmp_path):
    path = export_bundle(tiny.save(tmp_path / "model", "t5", d_model=128), tmp_path / "bundle", max_output=48)
    drafters.train(path, "ar")
    with watched(path, lambda bundle: WatchedEngine(bundle, sets=())) as generator:  # only ONNX Runtime reads the copy
        ran = record_runs(generator)
        together = generator.generate(TEXTS, drafter="ar", block_size=4, batch_size=len(TEXTS), **LIMIT)
        assert "draft" in dict(ran)
        ran.clear()
        alone = generator.generate(TEXTS, drafter="ar", block_size=4, batch_size=1, **LIMIT)
    assert "quantised" in dict(ran)
    assert tiny.ids(alone) == tiny.ids(together)
    assert rate(alone) > 1.3
    assert rate(alone) == pytest.approx(rate(together), rel=0.1)


@pytest.mark.parametrize("kind", KINDS)
def test_a_trained_drafter_saves_the_twin_calls(full, generator, copy, kind):
    path = copy(full)
    for other in set(KINDS) - {kind}:
        shutil.rmtree(path / "drafters" / other)
    calls, outputs = [], []
    with watched(path) as helped:
        for one in (generator("t5"), helped):
            runs = record_runs(one)
            outputs.append(tiny.ids(one.generate(TEXTS, "", "twin", 8, 1, **LIMIT)))
            calls.append(sum(name == "twin" for name, _ in runs))
    assert outputs[0] == outputs[1]
    assert calls[1] < 0.9 * calls[0]


def test_a_drafter_follows_an_output_that_goes_back(full):
    """The verifier may reject what the twin wrote, after the twin's own drafter has read it."""

    def stateless(draft, rows, block_size):  # without the verifier's states, a draft depends on the tokens alone
        for row in rows:
            row.slot.newest_state = None
        return draft(rows, block_size)

    def misled(draft, rows, block_size):
        for row in rows:
            stateless(draft, [replace(row, output=(*row.output[:-2], 9, 9, 9))], block_size)
        return draft(rows, block_size)

    with watched(full) as generator:
        expected = generator.generate(TEXTS, "", spied(generator, "ar", stateless), 4, trace=True, **LIMIT)
        results = generator.generate(TEXTS, "", spied(generator, "ar", misled), 4, trace=True, **LIMIT)
    assert [result.trace for result in results] == [result.trace for result in expected]


@pytest.mark.parametrize("kind", KINDS)
def test_a_longer_source_joins_rows_in_flight(full, generator, kind):
    """Widening the caches must not leave a float's bytes among the source ids that a drafter looks up."""
    options = {"block_size": 2, "min_new_tokens": 20, "max_new_tokens": 20}
    with watched(full) as drafted:
        streams = [drafted.stream(text, drafter=kind, **options) for text in ("ban ber", "kan")]
        for stream in streams:
            next(stream)
        drafted.generate(" ".join(["kin dor"] * 12), drafter=kind, block_size=2, max_new_tokens=5)
        assert list(streams[0])
    assert streams[0].result.token_ids == generator("t5").generate("ban ber", **options).token_ids
