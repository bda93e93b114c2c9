"""Distilling, budgets, seeds, interruptions and the command."""

import itertools
import json
import logging
import sys
import time
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook

from seqdraft import Generator, InputError, OptionError, SeqdraftError, export_bundle
from seqdraft.bundle.folder import Bundle
from seqdraft.training import corpus, train_drafter
from seqdraft.training.corpus import Corpus
from seqdraft.training.distil import SHARD_LINES, Distiller, read_shard
from seqdraft.training.finetune import FineTuned
from seqdraft.training.optimiser import Optimiser
from seqdraft.training.payoff import speedup
from seqdraft.training.settings import SIZES, TrainingRun, configure
from tests import drafters, tiny, tiny_families
from tests.cli.running import run, write_lines

FEW = tiny.sentences(40, seed=3)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SEQDRAFT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def distilled(bundle, texts, kind=Distiller, **options):
    with Generator(bundle, "cpu", threads=1) as generator:
        distiller = kind(generator, {"max_new_tokens": 10, **options})
        return distiller.shards(distiller.encoded(texts, {}))


def after_each_step(hook):
    """For the length of a block, `hook` gets each training step's number, from 1, and torch's optimiser."""
    steps = itertools.count(1)
    return register_optimizer_step_post_hook(lambda optimiser, *_: hook(next(steps), optimiser))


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


def test_distillation_resumes_and_redoes_only_what_it_must(bundle, cache):
    texts, calls = [" ".join(words) for words in itertools.product(tiny.WORDS, repeat=2)][: 3 * SHARD_LINES + 9], []

    class Interrupted(Distiller):
        def distil(self, sources):
            calls.append(1)
            if len(calls) == 3:
                raise KeyboardInterrupt
            super().distil(sources)

    with pytest.raises(KeyboardInterrupt):
        distilled(bundle("t5"), texts, Interrupted, max_new_tokens=1)
    shards = distilled(bundle("t5"), texts, Interrupted, max_new_tokens=1)
    assert (len(shards), len(calls)) == (4, 5)
    shards[1].write_bytes(shards[1].read_bytes()[:-9])
    assert distilled(bundle("t5"), texts, Interrupted, max_new_tokens=1) == shards
    assert len(calls) == 6
    assert distilled(bundle("t5"), texts[-9:], max_new_tokens=1) == shards[-1:]
    for name, limit in (("t5", 2), ("t5-gated", 1)):
        assert not set(distilled(bundle(name), texts[-9:], max_new_tokens=limit)) & set(shards)


def test_an_epoch_has_every_line_but_those_held_out_in_bounded_memory(bundle, monkeypatch):
    texts = tiny.sentences(400, seed=4, longest=30)
    with Generator(bundle("t5"), "cpu", threads=1) as generator:
        distiller = Distiller(generator, {"max_new_tokens": 10})
        shards = [distiller.shards(distiller.encoded(texts[at : at + 20], {}))[0] for at in range(0, 400, 20)]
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


def test_a_seed_repeats_exactly_even_across_an_interruption(bundle, copy, cache, caplog):
    folder, options, steps = copy(bundle("t5")), {"sources": FEW, "steps": 6, "max_new_tokens": 8}, []

    def interrupt(record):
        """Ctrl-C arrives between two steps."""
        if "4 steps: loss" in record.getMessage():
            raise KeyboardInterrupt

    first = weights(drafters.train(folder, "nar", **options))
    other = weights(drafters.train(folder, "nar", seed=1, **options))
    assert other != first
    with after_each_step(lambda step, _: steps.append(step)):
        with caplog.at_level(logging.INFO, "seqdraft"), caplog.filtering(interrupt), pytest.raises(KeyboardInterrupt):
            drafters.train(folder, "nar", **options)
        assert (folder / "drafters/nar/model.safetensors").read_bytes() == other
        assert weights(drafters.train(folder, "nar", **options)) == first
    assert len(steps) == 6
    assert not list((cache / "training").iterdir())


@pytest.mark.parametrize("stall", [0, 10])
def test_minutes_are_the_clocks_and_a_busy_machine_is_named(bundle, copy, monkeypatch, caplog, stall):
    seconds = []
    monkeypatch.setattr(time, "monotonic", lambda: sum(seconds))
    monkeypatch.setattr(time, "process_time", lambda: len(seconds) * torch.get_num_threads())
    with after_each_step(lambda step, _: seconds.append(1 + stall * (step == 4))):
        result = drafters.train(copy(bundle("t5")), "blockwise", sources=FEW, steps=None, minutes=0.3)
    assert result.minutes == pytest.approx(0.3)
    assert result.steps == 18 - stall
    assert caplog.text.count("The machine is too busy") == bool(stall)


def test_the_best_weights_are_kept(bundle, copy, cache, caplog):
    def spoil(step, optimiser):
        for weight in optimiser.param_groups[0]["params"] if step > 15 else ():
            weight.data.normal_(std=10, generator=torch.Generator().manual_seed(0))

    with after_each_step(spoil), caplog.at_level(logging.INFO, "seqdraft"):
        result = drafters.train(copy(bundle("t5")), "blockwise", steps=18)
    scores = [record.args[-1] for record in caplog.records if "loss" in record.msg]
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


def test_only_the_heads_draw_a_tuned_decoder_away_from_the_original(bundle, tmp_path):
    opened, data = Bundle.open(bundle("t5")), Corpus(distilled(bundle("t5"), FEW), tiny.VOCABULARY, torch.device("cpu"))
    settings = TrainingRun("blockwise", SIZES["small"], False, 0, None, 3, tmp_path, "cpu", 1)
    config = configure(settings, opened.manifest, data.counts, data.uncopied)
    network, drifts = FineTuned(config, opened, data, torch.Generator().manual_seed(0), 0), []
    optimiser = Optimiser(network.weights, network.pretrained_rate)
    for step, batch in zip(range(3), data.batches(1000, seed=0), strict=False):
        (whole := network.loss(batch, step / 3)).backward()
        drifts.append((whole - network.heads_loss(network.refreshed(batch), batch.states)).item())
        optimiser.step(step / 3)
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
    with pytest.raises(SeqdraftError, match=r"install .*\[torch\]"):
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
    for part in ("min left", "Before training", f"Wrote {folder / 'drafters' / 'ar'}", "on this machine in fp32"):
        assert part in ran.err


@pytest.mark.parametrize("seconds_with_drafter", [0.25, 2.0])
def test_the_speedup_is_the_ratio_of_the_times_after_warming_up(seconds_with_drafter):
    now, calls = 0.0, []

    def generate(sources, drafter, **options):
        nonlocal now
        cold = drafter not in calls
        calls.append(drafter)
        now += 100 if cold else len(sources) * {"none": 1.0, "ar": seconds_with_drafter}[drafter]

    generator = SimpleNamespace(generate=generate)
    assert speedup(generator, "ar", [[5, 1]] * 100, {}, lambda: now) == 1 / seconds_with_drafter
    assert calls[2:6] == ["none", "ar", "ar", "none"]
    assert len(calls) < 25  # the timing ends long before the sources do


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
