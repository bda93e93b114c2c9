"""In fp32 on a GPU, the twin is the same model in half precision on the kernels."""

import copy
import logging

import pytest

from seqdraft import Generator, OptionError, export_bundle, id_tokenizer
from seqdraft.generator import session_of
from tests import tiny
from tests.engines.fused import models
from tests.speech.whispers import PLAIN, sound, timed

pytestmark = pytest.mark.simulated_gpu

SOURCES, OPTIONS = models.sources(5, 19, 11), {"min_new_tokens": 20, "max_new_tokens": 20, "batch_size": 1}


def on_cpu(path, **options):
    with Generator(path, "cpu", threads=1) as generator:
        return tiny.ids(generator.generate(SOURCES, drafter="none", **OPTIONS | options))


def changed(folder, change):
    change(model := copy.deepcopy(models.build("short")))
    return export_bundle(model, folder, tokenizer=id_tokenizer(models.VOCABULARY), max_source=32, max_output=32)


@pytest.mark.parametrize(("options", "least"), [({}, 8), ({"batch_size": 3}, 8), ({"num_beams": 2}, 2)], ids=str)
def test_fp32_checks_many_tokens_in_one_call(options, least, fused_bundle, emulated):
    with emulated.open(fused_bundle("bart", "fp32"), "cuda") as generator:
        assert "twin" in generator.drafters
        results = generator.generate(SOURCES, drafter="twin", **OPTIONS | options)
    assert tiny.ids(results) == on_cpu(fused_bundle("bart", "fp32"), **options)
    assert 20 * len(SOURCES) >= least * sum(result.steps for result in results)
    assert emulated.device.emulator.launched


def test_an_overflow_costs_only_the_drafts(tmp_path, emulated):
    path = changed(tmp_path, lambda model: model.decoder.final_layer_norm.weight.data.mul_(1e7))
    with emulated.open(path, "cuda") as generator:
        results = generator.generate(SOURCES, drafter="twin", **OPTIONS)
    assert tiny.ids(results) == on_cpu(path)
    assert [result.steps for result in results] == [20] * 3
    assert emulated.device.emulator.launched.count("choose<>") < 10  # it was given up at once


def test_weights_beyond_fp16_make_it_bf16(tmp_path, emulated):
    path = changed(tmp_path, lambda model: model.shared.weight.data[3, :1].fill_(1e5))
    emulated.device.emulator.start("bf16")
    with emulated.open(path, "cuda") as generator:
        assert tiny.ids(generator.generate(SOURCES, drafter="twin", **OPTIONS)) == on_cpu(path)
        assert session_of(generator).batch.draft_models[0].bundle.manifest.precision == "bf16"


@pytest.mark.parametrize("room", [True, False])
def test_auto_takes_it_where_memory_allows(room, fused_bundle, emulated, caplog):
    with caplog.at_level(logging.INFO, "seqdraft"), emulated.open(fused_bundle("short", "fp32"), "cuda") as generator:
        emulated.device.bytes = emulated.device.bytes if room else 2 << 20
        assert tiny.ids(generator.generate(SOURCES, **OPTIONS)) == on_cpu(fused_bundle("short", "fp32"))
    assert bool(emulated.device.emulator.launched) == room
    assert ("too little free memory" in caplog.text) != room


def test_running_out_of_memory_costs_only_the_drafts(fused_bundle, emulated, caplog):
    path = fused_bundle("short", "fp32")
    with caplog.at_level(logging.INFO, "seqdraft"), emulated.open(path, "cuda") as generator:
        generator.generate(SOURCES[0], drafter="twin", block_size=4, **OPTIONS)
        own = session_of(generator).batch.draft_models[0]
        own.clear()
        emulated.device.bytes = emulated.device.bytes - own.engine.free_memory() + 1024
        results = generator.generate(SOURCES[0], drafter="twin", block_size=4, **OPTIONS)
    assert (results.token_ids, results.steps) == (on_cpu(path)[0], 20)
    assert "The twin ran out of memory" in caplog.text


def test_it_drafts_for_whisper(fused_bundle, emulated):
    path, audio = fused_bundle("whisper", "fp32"), [sound(2, 1), sound(1, 2)]
    options = {"language": "en", "max_new_tokens": 16, **PLAIN}
    with Generator(path, "cpu", threads=1) as generator:
        expected = generator.transcribe(audio, drafter="none", **options)
    with emulated.open(path, "cuda") as generator:
        results = generator.transcribe(audio, drafter="twin", block_size=8, **options)
    assert list(map(timed, results)) == list(map(timed, expected))
    assert 2 * sum(each.steps for each in results) < sum(each.steps for each in expected)


def test_a_model_that_the_kernels_do_not_cover_has_none(bundle, emulated):
    with emulated.open(bundle("t5"), "cuda") as generator, pytest.raises(OptionError, match="heads are 16 wide"):
        generator.generate("ban", drafter="twin")
