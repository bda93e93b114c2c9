"""Texts and token ids as callers have them, and the results that they get back."""

import copy
import pickle

import numpy as np
import pytest

from seqdraft import InputError, OptionError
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
    with pytest.raises(OptionError, match="input_ids"):
        ours.generate(tokenizer(TEXTS))


def test_a_pad_token_that_is_not_padding_is_read(checkpoint, generator):
    sources = [[9, 0, 12, 1], [9, 12, 0], [0]]
    assert tiny.ids(generator("t5").generate(sources, **LIMIT)) == tiny.oracle(checkpoint("t5"), sources, **LIMIT)


def test_no_texts_an_empty_text_and_a_prefix(checkpoint, generator):
    assert generator("t5").generate([]) == []
    for prefix in ("", "ban ber "):
        expected = tiny.oracle(checkpoint("t5"), ["", TEXTS[0]], prefix, **LIMIT)
        assert tiny.ids(generator("t5").generate(["", TEXTS[0]], prefix, **LIMIT)) == expected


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
    huge = "ban ber " * 2_000_000
    with pytest.raises(InputError, match=r"16,000,000 characters.*limit is 64"):
        generator("t5").generate(huge)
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
        (None, "NoneType"),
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
        ({"texts": None}, "texts must be"),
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
