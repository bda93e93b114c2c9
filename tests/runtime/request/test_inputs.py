"""Texts and token ids as callers have them, and the results that they get back."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest

from seqdraft import Generator, InputError, OptionError, export_bundle
from tests import tiny

TEXTS = tiny.sentences(5, seed=3)
LIMIT = {"max_new_tokens": 12}


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_token_ids_in_any_container_stand_for_the_text(checkpoint, generator, name):
    ours, tokenizer = generator(name), tiny.load(str(checkpoint(name)))[1]
    expected = tiny.oracle(checkpoint(name), TEXTS, **LIMIT)
    ids, padded = tokenizer(TEXTS).input_ids, tokenizer(TEXTS, padding=True, return_tensors="pt").input_ids
    assert len({len(source) for source in ids}) > 1
    mixed = [TEXTS[0], tuple(ids[1]), np.array(ids[2]), *ids[3:]]
    for batch in (ids, mixed, padded, padded.numpy(), list(padded), iter(TEXTS), np.array(TEXTS)):
        assert tiny.ids(ours.generate(batch, **LIMIT)) == expected
    for single in (TEXTS[0], np.array(TEXTS[0]), ids[0], np.array(ids[0], np.int32), padded[0]):
        result = ours.generate(single, **LIMIT)
        assert (result.token_ids, result.text) == (expected[0], tokenizer.decode(expected[0], skip_special_tokens=True))
    for how in ({}, {"padding": True, "return_tensors": "pt"}, {"padding": True, "padding_side": "left"}):
        encoded = tokenizer(TEXTS, return_token_type_ids=True, **how)
        assert tiny.ids(ours.generate(**encoded, **LIMIT)) == tiny.ids(ours.generate(encoded, **LIMIT)) == expected
    assert ours.generate(**tokenizer(TEXTS[0]), **LIMIT).token_ids == expected[0]


def test_a_pad_token_that_is_not_padding_is_read(checkpoint, generator):
    sources = [[9, 0, 12, 1], [9, 12, 0], [0]]
    assert tiny.ids(generator("t5").generate(sources, **LIMIT)) == tiny.oracle(checkpoint("t5"), sources, **LIMIT)


@pytest.mark.parametrize("prefix", ["", "ban ber "])
def test_a_blank_text_gives_a_blank_result(checkpoint, generator, prefix):
    ours = generator("t5")
    assert ours.generate([]) == []
    results = ours.generate(["", TEXTS[0], " \n\u00a0\ufeff"], prefix, **LIMIT)
    assert tiny.ids(results) == [[], *tiny.oracle(checkpoint("t5"), TEXTS[:1], prefix, **LIMIT), []]
    assert (results[0].text, results[0].steps, results[0].finish_reason) == ("", 0, "stop")
    assert [each.text for each in ours.generate("", prefix, num_beams=2, num_return_sequences=2).hypotheses] == ["", ""]
    stream = ours.stream(" ", prefix)
    assert (list(stream), stream.result.text) == ([], "")
    assert len(ours.score("", "ban", prefix).logprobs) == 2


def test_the_bundles_prefix_goes_before_texts_unless_the_call_has_one(checkpoint, generator, tmp_path):
    plain = generator("t5")
    with Generator(export_bundle(checkpoint("t5"), tmp_path / "bundle", prefix="ban ber "), "cpu", threads=1) as ours:
        for given, used in ((None, "ban ber "), ("", ""), ("kin ", "kin ")):
            assert tiny.ids(ours.generate(TEXTS, given, **LIMIT)) == tiny.ids(plain.generate(TEXTS, used, **LIMIT))
            assert ours.encode("dan", given) == plain.encode("dan", used)
        assert ours.generate([9, 1], **LIMIT).token_ids == plain.generate([9, 1], **LIMIT).token_ids


def test_unknown_tokens_are_counted_and_their_inputs_named(generator, caplog):
    ours, texts = generator("t5"), ["ban", "晶 ban 酣", "ber", "Łódź"]
    clean = {"suppress_tokens": [2], **LIMIT}
    assert [result.unknown_source for result in ours.generate(texts, **clean)] == [0, 2, 0, 1]
    assert ["inputs 1, 3" in message for message in caplog.messages] == [True]
    caplog.clear()
    written = ours.generate(texts[::2], target_prefix=[None, [2, 9, 2]], **clean)
    assert [result.unknown_output for result in written] == [0, 2]
    assert ["wrote unknown tokens for input 1" in message for message in caplog.messages] == [True]


def test_unknown_letters_are_put_back_in_the_text_and_the_stream(generator, caplog):
    ours, ids = generator("t5"), generator("t5").encode("ber Zoë ban 晶")
    result = ours.generate("ban Zoë ber 晶", target_prefix=ids)
    assert (result.text, result.token_ids) == ("ber Zoë ban 晶", ids)
    assert (result.unknown_source, result.lost_source, result.unknown_output, result.lost_output) == (2, 0, 2, 0)
    assert "".join(ours.stream("ban Zoë ber 晶", target_prefix=ids, block_size=1)) == result.text
    assert ours.generate("ban", target_prefix="Łódź ber", suppress_tokens=[2], **LIMIT).text.startswith("Łódź ber")
    assert not caplog.messages
    result = ours.generate("ban Zoë", target_prefix=ids)
    assert (result.text, result.lost_source, result.lost_output) == ("ber Zoë ban", 0, 1)
    assert ["wrote unknown tokens" in message for message in caplog.messages] == [True]


def test_edits_lead_from_the_source_without_its_prefix_to_the_text(generator):
    ours = generator("t5")
    whole = {"target_prefix": ours.encode("ban kin dan")}
    for result in (ours.generate("ban ber dan", "sun ", **whole), ours.generate(ours.encode("ban ber dan"), **whole)):
        assert result.edits == ((4, 7, "ber", "kin"),)


def test_a_result_that_was_pickled_before_it_had_a_source_has_every_field(generator):
    result = generator("t5").generate("ban")
    for name in ("source", "unknown_source", "unknown_output"):
        del vars(result)[name]
    old = pickle.loads(pickle.dumps(result))
    assert (old.source, old.edits, old.unknown_source, dataclasses.replace(old)) == (None, None, 0, result)


@pytest.mark.parametrize("name", ["t5", "bart"])
@pytest.mark.parametrize("length", [3, 7, 64])
def test_truncation_is_the_tokenizers(checkpoint, generator, name, length):
    tokenizer, texts = tiny.load(str(checkpoint(name)))[1], ["ban", " ".join(tiny.WORDS * 2), TEXTS[0]]
    whole, cut = tokenizer(texts).input_ids, tokenizer(texts, truncation=True, max_length=length).input_ids
    expected = tiny.oracle(checkpoint(name), cut, **LIMIT)
    assert [generator(name).encode(text, truncate=length) for text in texts] == cut
    for sources in (texts, whole):
        results = generator(name).generate(sources, truncate=length, **LIMIT)
        assert tiny.ids(results) == expected
        assert [result.truncated for result in results] == [len(ids) > length for ids in whole]


def test_a_huge_text_is_refused_or_cut(generator):
    huge = "ban ber " * 1_250_000
    with pytest.raises(InputError, match=r"10,000,000 characters.*limit is 64"):
        generator("t5").generate(huge)
    with pytest.raises(InputError, match=r"10,000,001 characters, and the limit is 10,000,000"):
        generator("t5").generate(huge + "!", truncate=9)
    assert generator("t5").encode(huge, truncate=9) == [*generator("t5").encode("ban ber " * 4, truncate=9)[:8], 1]


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (" ".join(["ban"] * 64), "65 tokens, and the limit is 64.*truncate"),
        ([5] * 65, "65 tokens, and the limit is 64.*truncate"),
        ([], "no tokens"),
        ([5, 64], "the token 64"),
        ([-100, 5], "the token -100"),
        ([1.0], "token ids"),
        (None, "it is None"),
        (b"ban", "bytes"),
        ("ban \ud83d", "surrogate"),
    ],
    ids=["long text", "long ids", "empty", "large id", "negative id", "float", "None", "bytes", "surrogate"],
)
def test_a_bad_input_is_named_before_any_work(generator, item, message):
    before = generator("t5").timings
    with pytest.raises(InputError, match=f"Input 1: .*{message}") as caught:
        generator("t5").generate(["ban", item])
    assert pickle.loads(pickle.dumps(caught.value)).index == 1
    assert generator("t5").timings == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"texts": None}, "texts must be.*it is None"),
        ({"texts": b"ban"}, "texts must be"),
        ({"prefix": 50}, "prefix must be a string"),
        ({"truncate": True}, "truncate must be a whole number"),
        ({"truncate": 1}, "truncate must be a whole number of at least 2"),
        ({"truncate": 65}, "truncate is 65.* 64"),
    ],
)
def test_a_bad_argument_is_named(generator, arguments, message):
    with pytest.raises(OptionError, match=message):
        generator("t5").generate(**{"texts": "ban"} | arguments)


@pytest.mark.parametrize("ids", [[-100], [tiny.VOCABULARY], [[5]], "ban"])
def test_decode_refuses_what_is_not_an_outputs_ids(generator, ids):
    with pytest.raises(InputError):
        generator("t5").decode(ids)


def test_a_prefix_is_not_added_to_token_ids(generator):
    with pytest.raises(InputError, match="prefix"):
        generator("t5").generate([5, 1], prefix="ban ")


@pytest.mark.parametrize("mode", [{"trace": True}, {"num_beams": 2, "num_return_sequences": 2}, {"do_sample": True}])
def test_results_own_their_data(fresh, mode):
    results = fresh.generate(TEXTS, logprobs=True, **mode, **LIMIT)
    kept = copy.deepcopy(results)
    fresh.generate(TEXTS[::-1], "ban ", logprobs=True, **mode, **LIMIT)
    fresh.close()
    assert results == kept == pickle.loads(pickle.dumps(results))
    assert {type(token) for result in results for token in result.token_ids} == {int}
    assert {type(value) for result in results for value in result.logprobs} == {float}
