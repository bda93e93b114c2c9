"""Distilling, budgets, seeds, interruptions and the command."""

import itertools
import json
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from seqdraft import Generator, InputError, OptionError, SeqdraftError, export_bundle
from seqdraft.training import corpus, distil, fit, kinds, train_drafter
from seqdraft.training.corpus import Corpus
from seqdraft.training.distil import Distiller, read_shard
from seqdraft.training.optimiser import Optimiser
from tests import drafters, tiny, tiny_families
from tests.cli.running import run, write_lines

FEW = tiny.sentences(40, seed=3)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SEQDRAFT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def distilled(bundle, texts, **options):
    with Generator(bundle, "cpu", threads=1) as generator:
        distiller = Distiller(generator, {"max_new_tokens": 10, **options})
        return distiller.shards(distiller.encoded(texts, {}))


def interrupt(monkeypatch, owner, name, call):
    """Ctrl-C arrives as that call of a method starts. Return a list that counts the calls."""
    original, calls = getattr(owner, name), []

    def wrapper(*arguments):
        calls.append(1)
        if len(calls) == call:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(owner, name, wrapper)
    return calls


def weights(result):
    return (result.checkpoint / "model.safetensors").read_bytes()


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_shards_hold_transformers_outputs_and_states(bundle, checkpoint, name):
    model, _ = tiny.load(str(checkpoint(name)))
    (shard,) = distilled(bundle(name), [*FEW[:5], "", " ", FEW[0]])
    examples = read_shard(shard)
    assert [example.target.tolist() for example in examples] == tiny.oracle(
        checkpoint(name), FEW[:5], max_new_tokens=10
    )
    for example in examples:
        inputs = torch.tensor([[model.config.decoder_start_token_id, *example.target[:-1]]])
        with torch.no_grad():
            output = model(torch.tensor([example.source.tolist()]), decoder_input_ids=inputs, output_hidden_states=True)
        np.testing.assert_allclose(example.memory, output.encoder_last_hidden_state[0], atol=5e-3)
        np.testing.assert_allclose(example.states, output.decoder_hidden_states[-1][0], atol=5e-3)


def test_distillation_resumes_and_redoes_only_what_it_must(bundle, cache, monkeypatch):
    monkeypatch.setattr(distil, "SHARD_LINES", 10)
    calls = interrupt(monkeypatch, Distiller, "distil", 3)
    with pytest.raises(KeyboardInterrupt):
        distilled(bundle("t5"), FEW)
    shards = distilled(bundle("t5"), FEW)
    assert (len(shards), len(calls)) == (4, 5)
    shards[1].write_bytes(shards[1].read_bytes()[:-9])
    assert distilled(bundle("t5"), FEW) == shards
    assert len(calls) == 6
    for other in (distilled(bundle("t5"), FEW[:10], max_new_tokens=9), distilled(bundle("t5-gated"), FEW[:10])):
        assert not set(other) & set(shards)


def test_an_epoch_has_every_line_but_those_held_out_in_bounded_memory(bundle, monkeypatch):
    monkeypatch.setattr(distil, "SHARD_LINES", 20)
    shards = distilled(bundle("t5"), tiny.sentences(400, seed=4, longest=30))
    monkeypatch.setattr(corpus, "WINDOW_BYTES", 2 * shards[0].stat().st_size)
    peaks = []
    for count in (4, len(shards)):
        data = Corpus(shards[:count], tiny.VOCABULARY, torch.device("cpu"))
        every = {example.source.tobytes() for shard in shards[:count] for example in read_shard(shard)}
        wanted = every - {example.source.tobytes() for example in data.held_out}
        left = set(wanted)
        assert len(left) < len(every)
        tracemalloc.start()
        for batch in data.batches(100, seed=0):
            for source, inside in zip(batch.source, batch.inside, strict=True):
                key = source[inside].int().numpy().tobytes()
                assert key in wanted
                left.discard(key)
            if not left:
                break
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0]
    resumed = next(data.batches(100, seed=0, skip=50))
    assert torch.equal(resumed.states, next(itertools.islice(data.batches(100, seed=0), 50, None)).states)


def test_a_seed_repeats_exactly_even_across_an_interruption(bundle, copy, cache, monkeypatch):
    folder, options = copy(bundle("t5")), {"sources": FEW, "steps": 6, "max_new_tokens": 8}
    monkeypatch.setattr(fit, "REPORTS", 2)
    first = weights(drafters.train(folder, "nar", **options))
    other = weights(drafters.train(folder, "nar", seed=1, **options))
    assert other != first
    calls = interrupt(monkeypatch, kinds.NonAutoregressive, "loss", 5)
    with pytest.raises(KeyboardInterrupt):
        drafters.train(folder, "nar", **options)
    assert (folder / "drafters/nar/model.safetensors").read_bytes() == other
    assert weights(drafters.train(folder, "nar", **options)) == first
    assert len(calls) == 7
    assert not list((cache / "training").iterdir())


def test_minutes_bound_the_training_and_a_stall_is_not_charged(bundle, copy, monkeypatch):
    ticks = itertools.accumulate(itertools.chain([1] * 7, [3600], itertools.repeat(1)))  # a step reads two
    monkeypatch.setattr(fit, "time", SimpleNamespace(monotonic=lambda: next(ticks)))
    monkeypatch.setattr(fit, "REPORTS", 1)
    result = drafters.train(copy(bundle("t5")), "blockwise", sources=FEW, steps=None, minutes=0.3)
    assert result.minutes == pytest.approx(0.3)
    assert result.steps == 18 - (fit.LONGEST_STEP - 1)


def test_the_best_weights_are_kept(bundle, copy, cache, monkeypatch):
    step = Optimiser.step

    def spoil(self, progress):
        step(self, progress)
        for matrix in self._matrices if progress > 0.8 else ():
            matrix.data.normal_(generator=torch.Generator().manual_seed(0))

    monkeypatch.setattr(Optimiser, "step", spoil)
    reports = []
    monkeypatch.setattr(fit, "log", SimpleNamespace(info=lambda *report: reports.append(report)))
    result = drafters.train(copy(bundle("t5")), "blockwise", steps=18)
    scores = [report[-1] for report in reports if "loss" in report[0]]
    assert result.tokens_per_step == pytest.approx(max(scores), abs=0.03)
    assert scores[-1] < max(scores) - 0.1


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_fine_tuning_writes_a_new_verifier(bundle, checkpoint, tmp_path, name):
    before = sorted(bundle(name).rglob("*"))
    result = drafters.train(bundle(name), "blockwise", fine_tune=tmp_path / "tuned", steps=12)
    assert sorted(bundle(name).rglob("*")) == before
    assert result.tokens_per_step > result.untrained_tokens_per_step
    old, new = (tiny.load(str(folder))[0].state_dict() for folder in (checkpoint(name), tmp_path / "tuned/checkpoint"))
    changed = [key for key in old if not torch.equal(old[key], new[key])]
    assert changed
    assert all("decoder." in key for key in changed)
    with Generator(result.bundle, "cpu", threads=1) as generator:
        results = generator.generate(FEW[:3], drafter="blockwise", max_new_tokens=12)
    assert tiny.ids(results) == tiny.oracle(tmp_path / "tuned/checkpoint", FEW[:3], max_new_tokens=12)


def test_only_the_heads_draw_a_tuned_decoder_away_from_the_original(bundle, tmp_path, monkeypatch):
    from seqdraft.training.finetune import FineTuned

    drifts, loss = [], FineTuned.loss

    def watched(network, batch, progress):
        whole = loss(network, batch, progress)
        drifts.append((whole - network.heads_loss(network.refreshed(batch), batch.states)).item())
        return whole

    monkeypatch.setattr(FineTuned, "loss", watched)
    drafters.train(bundle("t5"), "blockwise", fine_tune=tmp_path / "tuned", steps=3)
    assert abs(drifts[0]) < 1e-3 < drifts[-1]


def test_fine_tuning_an_adapter_is_refused_before_any_work(checkpoint, tmp_path):
    import peft

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(checkpoint("t5"))
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q"])).save_pretrained(tmp_path / "adapter")
    adapted = export_bundle(tmp_path / "adapter", tmp_path / "bundle")
    with pytest.raises(SeqdraftError, match="merge_and_unload"):
        train_drafter(adapted, "blockwise", FEW, fine_tune=tmp_path / "tuned")


def test_a_setting_that_is_not_implemented_can_be_unset(tmp_path):
    model = tiny.save(tmp_path / "model", "t5", generation={"guidance_scale": 1.3})
    path = export_bundle(model, tmp_path / "bundle", max_output=48)
    with pytest.raises(OptionError, match="guidance_scale"):
        drafters.train(path, "blockwise", steps=2)
    assert drafters.train(path, "blockwise", steps=2, unset=["guidance-scale"]).steps == 2


def test_an_int8_bundle_can_be_trained_on(bundle, copy):
    result = drafters.train(copy(bundle("t5", "int8")), "ar", own_encoder=True, steps=12)
    assert result.tokens_per_step > result.untrained_tokens_per_step


@pytest.mark.parametrize(
    ("kind", "options", "error", "message"),
    [
        ("twin", {}, OptionError, "ar, nar, blockwise"),
        ("ar", {"size": "huge"}, OptionError, "small, base, paper"),
        ("ar", {"minutes": float("nan")}, OptionError, "above 0"),
        ("ar", {"steps": 0}, OptionError, "steps"),
        ("ar", {"fine_tune": "tuned"}, OptionError, "only to blockwise"),
        ("blockwise", {"fine_tune": __file__}, SeqdraftError, "left alone"),
        ("blockwise", {"own_encoder": True}, OptionError, "does not apply"),
        ("ar", {"device": "tensorrt"}, OptionError, "auto, cpu or cuda"),
        ("ar", {"device": "cuda:99"}, SeqdraftError, "torch cannot use"),
        ("ar", {"sources": "sources.txt"}, OptionError, "many texts"),
        ("ar", {"sources": ["ban", None]}, InputError, "Input 1"),
        ("ar", {"sources": []}, SeqdraftError, "only 0 different"),
        ("ar", {"sources": ["ban"] * 50}, SeqdraftError, "only 1 different"),
    ],
)
def test_bad_requests_change_nothing(bundle, kind, options, error, message):
    with pytest.raises(error, match=message):
        drafters.train(bundle("t5"), kind, **options)
    assert not (bundle("t5") / "drafters").exists()


def test_a_missing_torch_names_the_extra(bundle, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(SeqdraftError, match=r"\.\[torch\]"):
        train_drafter(bundle("t5"), "ar", FEW)


def test_the_command(bundle, copy, tmp_path):
    folder, flags = copy(bundle("t5")), ("--kind", "ar", "--steps", 2, "--device", "cpu", "--threads", 1)
    lines = [json.dumps({"en": text}) for text in (*FEW, "ban " * 100)]
    file = write_lines(tmp_path / "sources.jsonl", ["", *lines])
    refused = run("train", folder, *flags, "-i", file, "--field", "en")
    assert refused.status == 1
    assert "Line 42 of" in refused.err
    ran = run("train", folder, *flags, "-i", file, "--field", "en", "--truncate", 20, "--max-new-tokens", 6)
    assert (ran.status, ran.out) == (0, "")
    for part in ("min left", "Before training", f"Wrote {folder / 'drafters' / 'ar'}"):
        assert part in ran.err


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("marian-separate", "blockwise", {}),  # no token can be copied from the source
        ("marian-separate", "nar", {"own_encoder": True}),
        ("m2m100", "ar", {"src_lang": "en", "tgt_lang": "de"}),
    ],
)
def test_translation_models(tmp_path, name, kind, options):
    (tmp_path / "checkpoint").mkdir()
    checkpoint = tiny_families.save(tmp_path / "checkpoint", name, target=False)
    folder = export_bundle(checkpoint, tmp_path / "bundle", max_output=48, max_block=16)
    sources = tiny.sentences(100, seed=5, longest=5)
    result = drafters.train(folder, kind, sources=sources, steps=10, max_new_tokens=10, **options)
    assert result.tokens_per_step > result.untrained_tokens_per_step
    assert json.loads((result.checkpoint / "config.json").read_text())["copies"] == (name == "m2m100")


def test_the_papers_size_drafts_a_longer_block_than_the_bundle_takes(bundle, copy, generator):
    options = {"sources": FEW, "steps": 1, "max_new_tokens": 6}
    result = drafters.train(copy(bundle("t5")), "nar", size="paper", own_encoder=True, **options)
    config = json.loads((result.checkpoint / "config.json").read_text())
    assert (config["layers"], config["block"]) == (6, 25)
    with Generator(result.bundle, "cpu", threads=1) as drafted:
        assert drafted.generate(FEW[0], "", "nar", 16).text == generator("t5").generate(FEW[0], drafter="none").text


def test_targets_are_greedy_although_the_checkpoint_asks_for_beams(checkpoint, tmp_path):
    folder = tiny.save(tmp_path / "checkpoint", "t5", generation={"num_beams": 3})
    with Generator(export_bundle(folder, tmp_path / "bundle", max_source=64, max_output=16), "cpu", threads=1) as ours:
        distiller, texts = Distiller(ours, {}), tiny.sentences(5)
        (shard,) = distiller.shards(distiller.encoded(texts, {}))
    greedy = tiny.oracle(checkpoint("t5"), texts, max_new_tokens=16)
    assert [example.target.tolist() for example in read_shard(shard)] == greedy
