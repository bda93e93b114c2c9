"""What a caller knows of the output: a forced prefix, a guess, or all of it, to be scored."""

import pytest
import torch

from seqdraft import InputError, OptionError
from tests import tiny
from tests.runtime.support import STYLES, Scripted, logprobs

TEXTS = tiny.sentences(4, seed=1)


def continuation(checkpoint, text, prefix, **options):
    start = tiny.load(str(checkpoint))[0].generation_config.decoder_start_token_id
    return tiny.oracle(checkpoint, [text], decoder_input_ids=torch.tensor([[start, *prefix]]), **options)[0]


@pytest.mark.parametrize("name", ["t5", "bart"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"min_new_tokens": 5, "no_repeat_ngram_size": 2, "repetition_penalty": 1.4, "begin_suppress_tokens": [9]}],
    ids=["plain", "settings"],
)
def test_a_prefix_of_any_length_is_continued(checkpoint, generator, name, settings):
    """The bundle's block is 16, so the longer prefixes take several calls."""
    prefixes = [[5 + 7 * place % 11 for place in range(length)] for length in (0, 1, 15, 16, 17, 33, 34, 39)]
    texts, options = tiny.sentences(len(prefixes), seed=2), {"max_new_tokens": 8, **settings}
    expected = [continuation(checkpoint(name), *pair, **options) for pair in zip(texts, prefixes, strict=True)]
    for drafter in ("none", "auto", Scripted(generator(name), texts, expected)):
        results = generator(name).generate(texts, "", drafter, batch_size=3, target_prefix=prefixes, **options)
        assert tiny.ids(results) == expected


@pytest.mark.parametrize(("length", "steps"), [(1, 1), (16, 1), (17, 2), (33, 2), (34, 3)])
def test_a_prefix_is_read_a_block_at_a_time(generator, length, steps):
    result = generator("t5").generate("ban", drafter="none", target_prefix=[9] * length, max_new_tokens=1)
    assert (len(result.token_ids), result.steps) == (length + 1, steps)


def test_a_prefix_as_text_follows_the_forced_first_token(checkpoint, generator):
    options, ours = {"forced_bos_token_id": 0, "max_new_tokens": 6}, generator("bart")
    ids = ours.encode("ban ber")[:-1]
    expected = continuation(checkpoint("bart"), TEXTS[0], ids, **options)
    for prefix in ("ban ber", ids, ids[1:]):
        assert ours.generate(TEXTS[0], target_prefix=prefix, **options).token_ids == expected
    for nothing in (None, "", []):
        assert ours.generate(TEXTS[0], target_prefix=nothing).token_ids == ours.generate(TEXTS[0]).token_ids


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_prefix": [9] * 49}, "49 tokens.* at most 48"),
        ({"target_prefix": [9, 1, 9]}, "end token before its end"),
        ({"target_prefix": [9] * 5, "max_length": 6}, "no room within max_length"),
        ({"guess": [99]}, "the token 99"),
    ],
)
def test_a_target_that_cannot_be_used_is_refused(generator, options, message):
    with pytest.raises(InputError, match=message):
        generator("t5").generate("ban", **options)


def test_a_guess_saves_steps_and_changes_nothing(generator):
    ours, options = generator("t5"), {"no_repeat_ngram_size": 2, "min_new_tokens": 30, "max_new_tokens": 30}
    options["suppress_tokens"] = [0, 2, 3]  # special tokens would be missing from a guess that is text
    plain = ours.generate(TEXTS, drafter="none", **options)
    edited = [[*result.token_ids[:12], 9, 9, *result.token_ids[13:]] for result in plain]
    for guesses, most in ((tiny.ids(plain), 2), ([result.text for result in plain], 2), (edited, 8), ("ban", 30)):
        results = ours.generate(TEXTS, guess=guesses, block_size=16, **options)
        assert tiny.ids(results) == tiny.ids(plain)
        assert max(result.steps for result in results) <= most
    some = ours.generate(TEXTS[:2], drafter="input", guess=[plain[0].text, None], **options)
    assert some[0].steps < 10 < some[1].steps


@pytest.mark.parametrize("name", ["t5", "bart"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 2.0, "no_repeat_ngram_size": 2, "forced_bos_token_id": 9, "min_new_tokens": 12},
        {"target_prefix": list(range(5, 25))},
        {"do_sample": True, "seed": 1, "temperature": 2.0, "top_k": 5, "target_prefix": list(range(5, 25))},
        {"accept_top": 4, "accept_min_block": 2},
    ],
    ids=["greedy", "settings", "prefix", "sampled", "relaxed"],
)
def test_logprobs_are_the_models_own(checkpoint, generator, name, options):
    ours, options = generator(name), {"max_new_tokens": 12, **options}
    plain = ours.generate(TEXTS, **options)
    assert plain[0].logprobs is None
    for drafter in ("auto", Scripted(ours, TEXTS, tiny.ids(plain), STYLES)):
        for text, result in zip(TEXTS, ours.generate(TEXTS, "", drafter, 4, logprobs=True, **options), strict=True):
            assert result.logprobs == pytest.approx(logprobs(checkpoint(name), text, result.token_ids), abs=1e-3)


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_score_is_teacher_forcing(checkpoint, generator, name):
    ours = generator(name)
    targets = ["", "ban ban ban", " ".join(tiny.WORDS[:20]), " ".join(tiny.WORDS[:47])]
    results = ours.score(TEXTS, targets, "kor ", batch_size=3)
    for text, target, result in zip(TEXTS, targets, results, strict=True):
        assert (result.text, result.finish_reason) == (target, "stop")
        assert len(result.token_ids) == len(target.split()) + 1
        assert result.logprobs == pytest.approx(logprobs(checkpoint(name), "kor " + text, result.token_ids), abs=1e-3)
    assert results[1].steps == 1
    single = ours.score("kor " + TEXTS[1], results[1].token_ids)
    assert single.logprobs == pytest.approx(results[1].logprobs, abs=1e-3)


def test_score_refuses_what_it_cannot_use(generator):
    with pytest.raises(OptionError, match="2 sources and 1 targets"):
        generator("t5").score(TEXTS[:2], ["ban"])
    with pytest.raises(OptionError, match="score does not take num_beams"):
        generator("t5").score("ban", "ban", num_beams=2)
    with pytest.raises(InputError, match="Input 1: its target has 49 tokens"):
        generator("t5").score(TEXTS[:2], ["ban", "ban " * 47 + "ban"])
