"""Trained drafters in the loop: they learn, they compute what torch does, and they never change the output."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from seqdraft import Draft, Generator, export_bundle
from seqdraft.bundle.drafters import KINDS
from seqdraft.generator import session_of
from seqdraft.runtime.drafters import trained as registry
from seqdraft.runtime.model.decoder import Verdict
from seqdraft.training.corpus import Corpus
from seqdraft.training.distil import Distiller
from seqdraft.training.kinds import count_steps
from tests import drafters, tiny
from tests.runtime.support import record_runs

TEXTS = tiny.sentences(12, seed=99)
LIMIT = {"max_new_tokens": drafters.LIMIT}
CASES = [*(("t5", kind, False) for kind in KINDS), ("t5-gated", "nar", True), ("bart", "ar", True)]


def rate(results):
    return sum(len(result.token_ids) for result in results) / sum(result.steps for result in results)


def spy(monkeypatch, kind, draft):
    """Route the kind's drafting through `draft(original, rows, block_size)`."""
    design = registry.DESIGNS[kind]
    original = design.draft
    monkeypatch.setattr(design, "draft", lambda self, *args: draft(original.__get__(self), *args))


@pytest.mark.parametrize(("name", "kind", "own_encoder"), CASES)
def test_each_kind_learns(trained, name, kind, own_encoder):
    result = trained(name, kind, own_encoder).result
    assert result.tokens_per_step > result.untrained_tokens_per_step + 0.1


@pytest.mark.parametrize(("name", "kind", "own_encoder"), CASES)
def test_every_draft_is_the_torch_networks(trained, monkeypatch, name, kind, own_encoder):
    result, network = trained(name, kind, own_encoder)
    with Generator(result.bundle, "cpu", threads=1) as generator:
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
            shares = network.propose(part, network.read(part), newest[index], block_size)
            tokens, confidence = network.choose(shares, part.source)
        for place, (row, ours) in enumerate(zip(rows, drafts, strict=True)):
            wanted = part.target[place, len(row.output) :][part.valid[place, len(row.output) :]].tolist()
            for ahead, (token, actual) in enumerate(zip(ours.tokens, wanted, strict=False)):
                assert token == tokens[place, ahead]
                assert ours.confidence[ahead] == pytest.approx(float(confidence[place, ahead]), abs=5e-3)
                compared.append(token == actual)
                if kind == "ar" and token != actual:
                    break  # torch read the target from here on, not the draft
        return drafts

    spy(monkeypatch, kind, compare)
    with Generator(result.bundle, "cpu", threads=1) as generator:
        results = generator.generate(sources, "", kind, block_size=5, batch_size=7, **LIMIT)
    assert 30 < sum(compared) < len(compared) - 30
    assert [result.steps for result in results] == count_steps(network, batch, 5).tolist()


@pytest.mark.parametrize("kind", [*KINDS, "auto"])
def test_the_output_is_transformers(full, checkpoint, kind):
    expected = tiny.oracle(checkpoint("t5"), TEXTS[:6], max_new_tokens=48)
    with Generator(full, "cpu", threads=1) as generator:
        assert set(KINDS) < set(generator.drafters)
        for block_size, batch_size in ((None, 1), (None, 4), (1, 3), (16, 4)):
            assert tiny.ids(generator.generate(TEXTS[:6], "", kind, block_size, batch_size)) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_long_forced_prefixes_and_rules(full, generator, kind):
    options = {"target_prefix": " ".join(tiny.WORDS[:40]), "no_repeat_ngram_size": 3, "min_new_tokens": 8}
    expected = generator("t5").generate(TEXTS[:3], drafter="none", **options)
    with Generator(full, "cpu", threads=1) as drafted:
        assert tiny.ids(drafted.generate(TEXTS[:3], "", kind, 16, **options)) == tiny.ids(expected)


@pytest.mark.parametrize("kind", ["ar", "nar"])
def test_catching_up_gives_the_same_draft(full, monkeypatch, kind):
    """A row that was skipped for more than a block, and whose neighbours were not, against one read all at once."""
    compared = []

    def skipping(draft, rows, block_size):
        asked = [row for row in rows if len(row.output) == 22 or (row.slot % 2 and not row.output)]
        first = draft(asked, block_size) if asked else []
        for row, ours in zip(asked, first, strict=True):
            if row.output:
                draft([other for other in rows if other is not row] or [row], block_size)
                (again,) = draft([row], block_size)
                row.state.clear()
                (afresh,) = draft([row], block_size)
                for other in (again, afresh):
                    assert other.tokens[: len(ours.tokens)] == ours.tokens[: len(other.tokens)]
                    assert np.isclose(other.confidence[0], ours.confidence[0], atol=1e-4)
                compared.append(row)
                for other in rows:
                    other.state.clear()
        return [Draft((), ())] * len(rows)

    spy(monkeypatch, kind, skipping)
    with Generator(full, "cpu", threads=1) as generator:
        generator.generate(TEXTS[:4], "", kind, 4, min_new_tokens=30, max_new_tokens=30)
    assert len(compared) == 4


def test_calls_with_different_drafters_share_the_batch(full):
    calls = [(kind, size) for kind in (*KINDS, "none") for size in (2, 6)]
    with Generator(full, "cpu", threads=1) as generator:

        def run(call):
            return [(result.token_ids, result.steps) for result in generator.generate(TEXTS, "", *call, 3, **LIMIT)]

        alone = [run(call) for call in calls]
        with ThreadPoolExecutor(len(calls)) as pool:
            assert list(pool.map(run, calls)) == alone


def test_ar_stops_when_unsure_unless_the_block_is_fixed(full, monkeypatch):
    drafts = []
    spy(monkeypatch, "ar", lambda draft, *args: drafts.extend(made := draft(*args)) or made)
    with Generator(full, "cpu", threads=1) as generator:
        generator.generate(TEXTS[:4], "", "ar", batch_size=1, **LIMIT)
        assert all(np.prod(draft.confidence[:-1]) > 0.2 for draft in drafts)
        drafts.clear()
        generator.generate(TEXTS[:4], "", "ar", 8, batch_size=1, **LIMIT)
        assert any(np.prod(draft.confidence[:-1]) < 0.2 for draft in drafts)


def test_off_the_cpu_ar_waits_once_for_a_draft(full, monkeypatch):
    with Generator(full, "cpu", threads=1) as generator:
        expected = generator.generate(TEXTS, "", "ar", 6, **LIMIT)
        engine, waits, steps = session_of(generator).engine, [], []
        download = engine.download
        monkeypatch.setattr(engine, "device", "cuda:0")
        monkeypatch.setattr(engine, "download", lambda *tensors: waits.append(1) or download(*tensors))
        spy(monkeypatch, "ar", lambda draft, *args: steps.append(1) or draft(*args))
        assert generator.generate(TEXTS, "", "ar", 6, **LIMIT) == expected
    assert len(steps) < len(waits) <= 2 * len(steps)  # the other wait is the verifier's


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_other_precisions_draft_as_well(full, checkpoint, tmp_path, precision):
    folders = [full / "drafters" / kind for kind in KINDS]
    export_bundle(checkpoint("t5"), tmp_path / "low", precision=precision, drafters=folders)
    with Generator(full, "cpu", threads=1) as exact, Generator(tmp_path / "low", "cpu", threads=1) as low:
        for kind in KINDS:
            rates = [rate(one.generate(TEXTS, "", kind, 8, **LIMIT)) for one in (exact, low)]
            assert rates[1] - 1 > 0.6 * (rates[0] - 1) > 0


def test_a_bundle_with_the_smallest_block(full, generator, tmp_path):
    export_bundle(full, tmp_path / "narrow", max_block=1, max_output=12)
    expected = tiny.ids(generator("t5").generate(TEXTS[:4], drafter="none", max_new_tokens=12))
    with Generator(tmp_path / "narrow", "cpu", threads=1) as narrow:
        for kind in KINDS:
            assert tiny.ids(narrow.generate(TEXTS[:4], drafter=kind)) == expected


def test_a_wide_ar_drafter_has_an_8_bit_copy_that_drafts_alike(tmp_path, monkeypatch):
    path = export_bundle(tiny.save(tmp_path / "model", "t5", d_model=128), tmp_path / "bundle", max_output=48)
    drafters.train(path, "ar")
    with Generator(path, "cpu", threads=1) as generator:
        ran = record_runs(generator, monkeypatch)
        together = generator.generate(TEXTS, drafter="ar", block_size=4, batch_size=len(TEXTS), **LIMIT)
        assert "draft" in dict(ran)
        ran.clear()
        alone = generator.generate(TEXTS, drafter="ar", block_size=4, batch_size=1, **LIMIT)
    assert "draft.cpu" in dict(ran)
    assert tiny.ids(alone) == tiny.ids(together)
    assert rate(alone) > 1.3
    assert rate(alone) == pytest.approx(rate(together), rel=0.1)


@pytest.mark.parametrize("kind", KINDS)
def test_a_trained_drafter_saves_the_twin_calls(full, generator, copy, monkeypatch, kind):
    path = copy(full)
    for other in set(KINDS) - {kind}:
        shutil.rmtree(path / "drafters" / other)
    calls, outputs = [], []
    with Generator(path, "cpu", threads=1) as helped:
        for one in (generator("t5"), helped):
            runs = record_runs(one, monkeypatch)
            outputs.append(tiny.ids(one.generate(TEXTS, "", "twin", 8, 1, **LIMIT)))
            calls.append(sum(name == "twin.cpu" for name, _ in runs))
    assert outputs[0] == outputs[1]
    assert calls[1] < 0.9 * calls[0]


def test_a_drafter_follows_an_output_that_goes_back(full, monkeypatch):
    """The verifier may reject what the twin wrote, after the twin's own drafter has read it."""

    def misled(draft, rows, block_size):
        for row in rows:
            stray = replace(row, output=(*row.output[:-2], 9, 9, 9))
            stray.state = row.state
            draft([stray], block_size)
        return draft(rows, block_size)

    with Generator(full, "cpu", threads=1) as generator:
        # Without the verifier's states, a draft depends on the tokens alone.
        monkeypatch.setattr(Verdict, "extend", lambda self, row, draft, tokens: row.extend(tokens))
        expected = generator.generate(TEXTS, "", "ar", 4, trace=True, **LIMIT)
        spy(monkeypatch, "ar", misled)
        results = generator.generate(TEXTS, "", "ar", 4, trace=True, **LIMIT)
    assert [result.trace for result in results] == [result.trace for result in expected]
