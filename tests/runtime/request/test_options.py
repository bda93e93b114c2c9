"""Generation settings, from the checkpoint or the call, hold at every position of a draft."""

import numpy as np
import pytest
import torch

from seqdraft import Generator, OptionError, export_bundle
from tests import tiny
from tests.runtime.support import Scripted

TEXTS = tiny.sentences(6, seed=1)
LIMIT = {"max_new_tokens": 20}


def settings_that_bite(plain):
    """Each setting, with a value that forbids something in these outputs."""
    long = max(plain, key=len)
    return {
        "min_new_tokens": 17,
        "min_length": 17,
        "repetition_penalty": 1.7,
        "no_repeat_ngram_size": 2,
        "encoder_no_repeat_ngram_size": 1,
        "bad_words_ids": [long[2:5], long[:2], plain[0][:1]],
        "suppress_tokens": [long[3], long[6]],
        "begin_suppress_tokens": [output[0] for output in plain],
        "forced_bos_token_id": 9,
        "forced_eos_token_id": 1,
        "eos_token_id": [1, long[5]],
        "decoder_start_token_id": 3,
    }


@pytest.fixture(scope="module")
def plain(checkpoint):
    return tiny.oracle(checkpoint("t5"), TEXTS, **LIMIT)


@pytest.fixture
def opened(tmp_path):
    def open_with(**generation):
        folder = tiny.save(tmp_path / "checkpoint", "t5", generation=generation)
        return folder, Generator(export_bundle(folder, tmp_path / "bundle", max_output=48), "cpu", threads=1)

    return open_with


@pytest.mark.parametrize("name", settings_that_bite([[0] * 9]))
def test_each_setting_at_every_position(checkpoint, generator, plain, name):
    options, ours = {name: settings_that_bite(plain)[name], **LIMIT}, generator("t5")
    expected = tiny.oracle(checkpoint("t5"), TEXTS, **options)
    assert expected != plain, "the setting should change the output"
    assert tiny.ids(ours.generate(TEXTS, drafter="none", **options)) == expected
    # One drafter tempts the loop with the output that the setting forbids; the other fills every block.
    for script in (plain, expected):
        for block_size in (1, 2, 3, 16):
            drafter = Scripted(ours, TEXTS, script)
            assert tiny.ids(ours.generate(TEXTS, drafter=drafter, block_size=block_size, **options)) == expected


def test_the_checkpoints_settings_apply_until_a_call_overrides_them(opened, plain):
    settings = settings_that_bite(plain) | {"max_length": 22, "min_length": 12}
    del settings["min_new_tokens"], settings["decoder_start_token_id"]
    folder, ours = opened(**settings)
    inherited = tiny.oracle(folder, TEXTS)
    for override in ({}, {"no_repeat_ngram_size": 0, "repetition_penalty": 1.0}, {"min_new_tokens": 0}, LIMIT):
        expected = tiny.oracle(folder, TEXTS, **override)
        assert (expected != inherited) == bool(override)
        for drafter in ("auto", Scripted(ours, TEXTS, expected)):
            assert tiny.ids(ours.generate(TEXTS, drafter=drafter, **override)) == expected
    assert tiny.ids(ours.generate(TEXTS, **dict.fromkeys(settings) | LIMIT | {"eos_token_id": 1})) == plain


def test_a_saved_generation_config_carries_over(checkpoint, generator):
    config = tiny.load(str(checkpoint("bart")))[0].generation_config.to_diff_dict()
    expected = tiny.oracle(checkpoint("bart"), TEXTS, **LIMIT)
    assert tiny.ids(generator("bart").generate(TEXTS, **config, **LIMIT)) == expected


def test_a_checkpoints_beams_are_used_unless_the_call_asks_for_what_they_cannot_give(opened, generator, plain, caplog):
    folder, ours = opened(num_beams=4, length_penalty=2.0, early_stopping=True)
    expected = tiny.oracle(folder, TEXTS, num_beams=4, **LIMIT)
    for options in ({}, {"num_beams": "checkpoint"}, {"temperature": 0}, {"do_sample": False, "trace": False}):
        assert tiny.ids(ours.generate(TEXTS, **options, **LIMIT)) == expected != plain
    for options in ({"num_beams": 1}, {"num_beams": None}, {"trace": True}):
        assert tiny.ids(ours.generate(TEXTS, **options, **LIMIT)) == plain
    for options in ({"do_sample": True, "seed": 3}, {"drafter": "input", "accept_top": 3}):
        one = generator("t5").generate(TEXTS, **options, **LIMIT)
        assert tiny.ids(ours.generate(TEXTS, **options, **LIMIT)) == tiny.ids(one)
    assert ["".join(ours.stream(text, **LIMIT)) for text in TEXTS] == list(map(ours.decode, plain))
    assert not any("beams" in message for message in caplog.messages)
    with pytest.raises(OptionError, match="stream cannot be combined with num_beams"):
        ours.stream(TEXTS[0], num_beams="checkpoint")
    with pytest.raises(OptionError, match="trace cannot be combined with num_beams"):
        ours.generate(TEXTS, num_beams=4, trace=True)


def test_a_checkpoint_that_samples_with_too_many_beams_is_told_apart_from_the_call(opened, caplog):
    _, ours = opened(num_beams=20, do_sample=True)
    for _ in range(2):
        ours.generate(TEXTS[0], max_new_tokens=2)
    assert sum("samples with one" in message for message in caplog.messages) == 1
    with pytest.raises(OptionError, match="The checkpoint's num_beams is 20"):
        ours.generate(TEXTS, do_sample=False)


def test_settings_that_transformers_ignores_are_said_once(fresh, plain, caplog):
    idle = {"early_stopping": True, "length_penalty": 2.0, "temperature": 0.7, "top_k": 4, "min_p": 0.1, "top_h": 0.4}
    for _ in range(2):
        assert tiny.ids(fresh.generate(TEXTS, num_beams="checkpoint", **idle, **LIMIT)) == plain
    assert sorted(message.split()[0] for message in caplog.messages if "is ignored" in message) == sorted(idle)


def test_a_checkpoints_unsupported_setting_is_refused_until_it_is_turned_off(opened, plain):
    _, ours = opened(guidance_scale=1.5, do_sample=True, eta_cutoff=0.5)
    with pytest.raises(OptionError, match=r"checkpoint's .*pass guidance_scale=None"):
        ours.generate(TEXTS)
    with pytest.raises(OptionError, match="eta_cutoff"):
        ours.generate(TEXTS, guidance_scale=None)
    with pytest.raises(OptionError, match="pass do_sample=False"):
        ours.generate(TEXTS, guidance_scale=None, eta_cutoff=None, num_beams=2)
    assert tiny.ids(ours.generate(TEXTS, guidance_scale=None, do_sample=False, **LIMIT)) == plain


def test_a_checkpoints_settings_do_not_get_in_the_way_of_scoring_or_warming_up(opened, generator, caplog):
    _, ours = opened(
        guidance_scale=1.5, max_time=0.0, stop_strings="ber", do_sample=True, num_beams=4, repetition_penalty=2.0
    )
    ours.warmup()
    assert ours.score("ban", "ber ber").logprobs == pytest.approx(generator("t5").score("ban", "ber ber").logprobs)
    assert not any("beams" in message for message in caplog.messages)


@pytest.mark.parametrize("name", ["t5", "bart"])
@pytest.mark.parametrize("limit", [1, 2, 5, 17, 18, 48])
def test_a_long_draft_stops_exactly_at_the_limit(checkpoint, generator, name, limit):
    """BART forces its end token at the limit, and T5 does not."""
    ours, texts = generator(name), TEXTS[:2]
    expected = tiny.oracle(checkpoint(name), texts, max_new_tokens=limit, min_new_tokens=limit)
    drafter = Scripted(ours, texts, [output[:-1] + [9] * 30 for output in expected])
    for bound in ({"max_new_tokens": limit}, {"max_length": limit + 1}, *[{}] * (limit == 48)):
        results = ours.generate(texts, drafter=drafter, block_size=16, min_new_tokens=limit, **bound)
        assert tiny.ids(results) == expected
        assert {(len(result.token_ids), result.finish_reason) for result in results} == {(limit, "length")}


def test_an_end_token_on_the_last_place_is_a_stop(generator, greedy):
    text, output = next((text, output) for text, output in greedy.items() if 2 < len(output) < 48)
    assert generator("t5").generate(text, max_new_tokens=len(output)).finish_reason == "stop"
    assert generator("t5").generate(text, max_new_tokens=len(output) - 1).finish_reason == "length"


def test_arrays_and_tensors_are_taken_as_values(generator):
    plain = {"bad_words_ids": [[5, 6], [7]], "suppress_tokens": [8, 9], "eos_token_id": [1, 20], "max_new_tokens": 9}
    arrays = {
        "bad_words_ids": [np.array([5, 6]), [np.int64(7)]],
        "suppress_tokens": range(8, 10),
        "eos_token_id": torch.tensor([1, 20]),
        "max_new_tokens": np.int32(9),
    }
    assert tiny.ids(generator("t5").generate(TEXTS, **arrays)) == tiny.ids(generator("t5").generate(TEXTS, **plain))


def test_options_that_change_nothing_are_taken(generator, plain):
    idle = {"temperature": 0, "top_p": 1.0, "use_cache": True, "pad_token_id": 0, "num_beams": 1, "num_beam_groups": 1}
    assert tiny.ids(generator("t5").generate(TEXTS, **idle, output_scores=False, streamer=None, **LIMIT)) == plain


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 5}, "no option 'max_tokens'. Did you mean max_new_tokens"),
        ({"blocksize": 5}, "Did you mean block_size"),
        ({"attention_mask": torch.ones(1, 2)}, "attention_mask needs token ids"),
        ({"input_ids": [5]}, "input_ids cannot be combined with texts"),
        ({"sequence_bias": {(64,): 1.0}}, "sequence_bias has the token 64"),
        ({"sequence_bias": [[[5], float("nan")]]}, "sequence_bias has a bias that is not a number"),
        ({"forced_decoder_ids": [[0, 5]]}, "forced_decoder_ids"),
        ({"stop_strings": [""]}, "stop_strings"),
        ({"stop_strings": "\ud83d"}, "stop_strings"),
        ({"do_sample": True, "top_h": 0.4}, "top_h.*does not implement"),
        ({"decoder_input_ids": [[0]]}, "decoder_input_ids.*target_prefix"),
        ({"output_scores": True}, "output_scores.*logprobs"),
        ({"logits_processor": [object()]}, "logits_processor"),
        ({"penalty_alpha": 0.6, "top_k": 4}, "penalty_alpha.*does not implement"),
        ({"num_beams": 4, "num_beam_groups": 2}, "num_beam_groups.*does not implement"),
        ({"max_new_tokens": 0}, "max_new_tokens=0"),
        ({"max_new_tokens": "9"}, "max_new_tokens='9'"),
        ({"max_new_tokens": 49}, "max_new_tokens is 49.* at most 48"),
        ({"max_length": 50}, "max_length is 50.* at most 48"),
        ({"repetition_penalty": float("nan")}, "repetition_penalty=nan"),
        ({"bad_words_ids": [5]}, "bad_words_ids"),
        ({"bad_words_ids": [[]]}, "bad_words_ids"),
        ({"suppress_tokens": [64]}, "suppress_tokens has the token 64"),
        ({"suppress_tokens": range(64)}, "suppress_tokens has every token"),
        ({"eos_token_id": -1}, "eos_token_id has the token -1"),
        ({"decoder_start_token_id": None}, "decoder_start_token_id"),
        ({"block_size": 17}, "block_size is 17.* at most 16"),
        ({"batch_size": 0}, "batch_size"),
        ({"batch_tokens": 1.5}, "batch_tokens"),
        ({"tgt_lang": "de"}, "tgt_lang"),
        ({"do_sample": True, "temperature": 0}, "temperature=0.*do_sample=False"),
        ({"do_sample": True, "top_p": 1.1}, "top_p=1.1"),
        ({"num_beams": 2, "num_return_sequences": 3}, "num_return_sequences needs"),
        ({"num_beams": 17}, "at most 16 beams"),
        ({"num_beams": 2, "do_sample": True}, "num_beams cannot be combined with do_sample"),
        ({"num_beams": 2, "accept_top": 2}, "num_beams cannot be combined with accept_top"),
        ({"num_beams": 2, "trace": True}, "trace cannot be combined with num_beams"),
        ({"do_sample": True, "accept_distance": 2}, "do_sample cannot be combined with accept_distance"),
        ({"accept_tolerance": 1.0}, "accept_tolerance needs accept_top"),
        ({"accept_top": 3, "drafter": "none"}, "Relaxed acceptance cannot be combined"),
        ({"guess": "ban", "drafter": "none"}, "guess cannot be combined with drafter"),
        ({"target_prefix": ["ban", "ban"]}, "target_prefix has 2 entries for 1 inputs"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_refused_by_name(generator, options, message):
    with pytest.raises(OptionError, match=message):
        generator("t5").generate("ban", **options)
