"""The rules against transformers' processors, and then at every position of a draft against its `generate`."""

import random
import time
import tracemalloc

import numpy as np
import pytest
import torch
import transformers as tf

from seqdraft import OptionError
from seqdraft.generator import request_of
from seqdraft.runtime.processors.history import History
from seqdraft.runtime.processors.logits import CHEAP_EDITS
from seqdraft.runtime.search.sampling import candidates
from seqdraft.runtime.settings.groups import Sampling
from tests import tiny
from tests.runtime.support import Scripted

TEXTS = tiny.sentences(5, seed=1)
LIMIT = {"max_new_tokens": 20}


def rules_for(generator, source, **options):
    return request_of(generator, [source], options).job.waiting[0].row.processors


def wandering(rng, tokens, steps, back=6):
    """Outputs that grow, branch and go back, as drafts and beams do."""
    output = ()
    for _ in range(steps):
        if rng.random() < 0.15:
            output = output[: max(0, len(output) - rng.randint(1, back))]
        yield (output := output + tuple(rng.choices(tokens, k=rng.choice((0, 1, 1, 3)))))


@pytest.mark.parametrize("size", [1, 2, 3, 5])
@pytest.mark.parametrize("back", [3, 12])
def test_history_is_that_of_each_branch_alone(size, back):
    rng, history = random.Random(size), History(0, size)
    for step, output in enumerate(wandering(rng, range(4), 500, back)):
        output = (3, *output[1:]) if step == 400 else output  # a branch that parts at the very start
        read = (0, *output)
        ending = read[len(read) - size + 1 :] if size > 1 else ()
        grams = [read[at : at + size] for at in range(len(read) - size + 1)]
        assert history.repeats(output) == {gram[-1] for gram in grams if gram[:-1] == ending}
        assert history.tokens(output) == set(read)


@pytest.mark.parametrize("seed", range(12))
def test_edits_and_process_are_transformers_processors(generator, seed):
    rng, few = random.Random(seed), range(9)
    source = [*rng.choices(few[2:], k=8), 1]

    def words(count):
        return [rng.choices(few, k=rng.randint(1, 3)) for _ in range(count)]

    biases = {tuple(word): rng.choice((-np.inf, -2.5, 0.5, 3.0)) for word in words(30)}
    every = {
        "sequence_bias": (biases, tf.SequenceBiasLogitsProcessor),
        "encoder_repetition_penalty": (
            1.6,
            lambda x: tf.EncoderRepetitionPenaltyLogitsProcessor(x, torch.tensor([source])),
        ),
        "repetition_penalty": (1.3, tf.RepetitionPenaltyLogitsProcessor),
        "no_repeat_ngram_size": (3, tf.NoRepeatNGramLogitsProcessor),
        "encoder_no_repeat_ngram_size": (
            2,
            lambda x: tf.EncoderNoRepeatNGramLogitsProcessor(x, torch.tensor([source])),
        ),
        "bad_words_ids": (words(6), lambda x: tf.NoBadWordsLogitsProcessor(x, 1)),
        "min_length": (6, lambda x: tf.MinLengthLogitsProcessor(x, 1)),
        "exponential_decay_length_penalty": ((3, 1.1), lambda x: tf.ExponentialDecayLengthPenalty(x, 1, 1)),
        "suppress_tokens": ([7, 30], tf.SuppressTokensLogitsProcessor),
        "begin_suppress_tokens": ([4], lambda x: tf.SuppressTokensAtBeginLogitsProcessor(x, 1)),
    }
    chosen = {name: entry for name, entry in every.items() if rng.random() < 0.6}
    rules = rules_for(generator("t5"), source, **{name: value for name, (value, _) in chosen.items()})
    theirs = tf.LogitsProcessorList(make(value) for value, make in chosen.values())
    assert rules.on_host == ("exponential_decay_length_penalty" in chosen)
    for output in wandering(rng, few, 70):
        scores = np.array([rng.gauss(0, 3) for _ in range(tiny.VOCABULARY)], np.float32)
        expected = theirs(torch.tensor([[0, *output]]), torch.tensor(scores[None]))[0].numpy()
        np.testing.assert_allclose(rules.process(output, scores), expected, rtol=1e-5, atol=1e-6)
        if not rules.on_host:
            banned, changed = rules.edits_after(output) or ((), {})
            assert len(banned) + len(changed) <= rules.most_edits()
            scores[list(banned)] = -np.inf
            for token, (bias, penalty) in changed.items():
                assert token not in banned
                scores[token] = (score := scores[token] + bias) * (penalty if score < 0 else 1 / penalty)
            np.testing.assert_allclose(scores, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_sampling_keeps_the_tokens_that_transformers_does(seed):
    rng = np.random.default_rng(seed)
    scores = np.where(rng.random(200) < 0.1, -np.inf, rng.normal(0, 2, 200))
    cuts = {
        "temperature": (1.4, tf.TemperatureLogitsWarper),
        "top_k": (60, tf.TopKLogitsWarper),
        "top_p": (0.9, tf.TopPLogitsWarper),
        "min_p": (0.03, tf.MinPLogitsWarper),
        "typical_p": (0.6, tf.TypicalLogitsWarper),
    }
    cuts = {name: entry for name, entry in cuts.items() if rng.random() < 0.6}
    expected = tf.LogitsProcessorList(make(value) for value, make in cuts.values())(None, torch.tensor(scores[None]))[0]
    options = Sampling(**{"top_k": 0} | {name: value for name, (value, _) in cuts.items()})
    ids, kept = candidates(options, np.arange(200), scores)
    ours = np.full(200, -np.inf)
    ours[ids] = kept
    np.testing.assert_allclose(ours, expected.numpy())


def only_near(index, ids):
    """Depends on the input's place in the call, and on all of the output so far."""
    return [1, *((sum(ids.tolist()) + index * 7 + step) % 60 + 4 for step in range(12))]


def favour_even(ids, scores):
    scores[:, int(ids[0, -1]) % 2 :: 2] += 1.5 if ids.shape[1] % 3 else -1.5
    return scores


class FavourEven(tf.LogitsProcessor):
    def __call__(self, ids, scores):
        return torch.cat([favour_even(row[None], own[None].clone()) for row, own in zip(ids, scores, strict=True)])


def ported(plain, tokenizer):
    """name -> our options, and transformers' where they differ"""
    long = max(plain, key=len)
    text, spelt = (tokenizer.decode(ids) for ids in (long[3:6], long[8:9]))
    stops = {"stop_strings": [text[2:-1], spelt], "tokenizer": tokenizer}
    own = [tf.MinLengthLogitsProcessor(3, 1), tf.NoRepeatNGramLogitsProcessor(2)]
    return {
        "sequence_bias": ({"sequence_bias": [[long[2:4], -9.0], [[1], 1.5], [[long[1], 9], 20.0]]}, None),
        "encoder_repetition_penalty": ({"encoder_repetition_penalty": 2.5, "repetition_penalty": 1.4}, None),
        "exponential_decay": ({"exponential_decay_length_penalty": (3, 1.6)}, None),
        "stop_strings": (stops, None),
        "max_time": ({"max_time": 0.0}, None),
        "prefix_allowed_tokens_fn": ({"prefix_allowed_tokens_fn": only_near, "no_repeat_ngram_size": 2}, None),
        "on arrays": ({"logits_processor": favour_even}, {"logits_processor": [FavourEven()]}),
        "transformers' own": (
            {"logits_processor": tf.LogitsProcessorList([*own, FavourEven()]), "min_length": 19},
            None,
        ),
    }


NAMES = ["sequence_bias", "encoder_repetition_penalty", "exponential_decay", "stop_strings", "max_time"]
NAMES += ["prefix_allowed_tokens_fn", "on arrays", "transformers' own"]


@pytest.mark.parametrize(("model", "beams"), [("t5", 1), ("bart", 1), ("t5", 3), ("bart", 2)])
@pytest.mark.parametrize("name", NAMES)
def test_each_option_at_every_position(checkpoint, generator, monkeypatch, name, model, beams):
    # transformers spells each token after a fixed word, which has to be one that the tiny tokenizer has.
    monkeypatch.setattr(tf.StopStringCriteria.clean_tokenizer_vocab, "__defaults__", ("ban", None))
    common = {"num_beams": beams, **LIMIT} | ({"forced_bos_token_id": 0} if model == "bart" else {})
    plain, ours = tiny.oracle(checkpoint(model), TEXTS, **common), generator(model)
    options, theirs = ported(plain, tiny.load(str(checkpoint(model)))[1])[name]
    expected = []
    for index, text in enumerate(TEXTS):
        alone = dict(theirs or options)
        if "prefix_allowed_tokens_fn" in alone:
            alone["prefix_allowed_tokens_fn"] = lambda _, ids, index=index: only_near(index, ids)
        expected += tiny.oracle(checkpoint(model), [text], **alone, **common)
    assert expected != plain, "the option should change the output"
    assert tiny.ids(ours.generate(TEXTS, drafter="none", **options, **common)) == expected
    # One drafter tempts the loop with the output that the option forbids; the other fills every block.
    for script, block_size in ((plain, 3), (plain, 16), (expected, 2), (expected, 16)):
        drafter = Scripted(ours, TEXTS, script)
        assert tiny.ids(ours.generate(TEXTS, drafter=drafter, block_size=block_size, **options, **common)) == expected


def test_a_stop_string_is_a_stop_and_running_out_of_time_is_not(generator, greedy):
    text, output = max(greedy.items(), key=lambda pair: len(pair[1]))
    stopped = generator("t5").generate(text, stop_strings=(word := generator("t5").decode(output[4:5])))
    assert (stopped.finish_reason, stopped.text.endswith(word)) == ("stop", True)

    def slow(ids, scores):
        time.sleep(0.3 * (ids.shape[1] == 5))
        return scores

    late = generator("t5").generate(text, max_time=0.3, logits_processor=slow, drafter="none")
    assert (late.finish_reason, late.token_ids) == ("length", output[: len(late.token_ids)])
    assert len(late.token_ids) <= 5


@pytest.mark.parametrize("beams", [1, 3])
def test_forced_decoder_ids_are_forced_at_their_places(checkpoint, generator, beams):
    """transformers 5 has dropped the option, so its old processor is written out here."""
    forced = {1: 9, 2: None, 3: 11, 7: 30}

    class Force(tf.LogitsProcessor):
        def __call__(self, ids, scores):
            if (token := forced.get(ids.shape[1])) is not None:
                scores = torch.full_like(scores, -torch.inf)
                scores[:, token] = 0
            return scores

    expected = tiny.oracle(checkpoint("t5"), TEXTS, logits_processor=[Force()], num_beams=beams, **LIMIT)
    for drafter in ("none", "auto", Scripted(generator("t5"), TEXTS, expected, ("right", "spoilt"))):
        options = {"forced_decoder_ids": list(forced.items()), "num_beams": beams, **LIMIT}
        assert tiny.ids(generator("t5").generate(TEXTS, drafter=drafter, **options)) == expected


@pytest.mark.parametrize("top_k", [0, 12])
def test_samples_under_the_new_rules_are_the_same_drafted_plain_and_on_the_host(generator, top_k):
    ours, bare = generator("t5"), {"do_sample": True, "seed": 3, "temperature": 2.0, "top_k": top_k, **LIMIT}
    options = bare | {"min_p": 0.2, "typical_p": 0.7, "sequence_bias": {(9,): 3.0}, "encoder_repetition_penalty": 1.5}
    expected = tiny.ids(ours.generate(TEXTS, drafter="none", logits_processor=lambda _, scores: scores, **options))
    assert expected != tiny.ids(ours.generate(TEXTS, **bare))
    for drafter in ("none", Scripted(ours, TEXTS, expected, ("right", "spoilt"))):
        assert tiny.ids(ours.generate(TEXTS, drafter=drafter, **options)) == expected


@pytest.mark.parametrize("rule", [{"accept_min_block": 4}, {"accept_distance": 60}, {"accept_top": 32}])
def test_a_relaxed_rule_never_keeps_a_token_that_a_callback_bans(generator, rule):
    ours, options = generator("t5"), {"prefix_allowed_tokens_fn": lambda *_: range(20, 30), **rule, **LIMIT}
    results = ours.generate(TEXTS, drafter=Scripted(ours, TEXTS, [[21, 9, 22, 31] * 6] * len(TEXTS)), **options)
    assert {token for output in tiny.ids(results) for token in output} <= set(range(20, 30))


def test_too_many_edits_for_the_device_move_to_the_host(checkpoint, generator):
    words = [[token] for token in range(20, 50)]
    # Words of every length may each ban as many tokens as follow the most crowded start.
    words += [[7, token] for token in range(4, 64)] + [[7] * length for length in range(3, 3 + CHEAP_EDITS // 60)]
    options = {"bad_words_ids": words, "sequence_bias": {(9,): 2.0}, **LIMIT}
    assert rules_for(generator("t5"), "ban", **options).on_host
    assert tiny.ids(generator("t5").generate(TEXTS, **options)) == tiny.oracle(checkpoint("t5"), TEXTS, **options)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"logits_processor": lambda ids, scores: 1 / 0}, ZeroDivisionError),
        ({"logits_processor": lambda ids, scores: None}, OptionError),
        ({"logits_processor": lambda ids, scores: scores * np.nan}, OptionError),
        ({"prefix_allowed_tokens_fn": lambda index, ids: []}, OptionError),
        ({"prefix_allowed_tokens_fn": lambda index, ids: [64], "num_beams": 2}, OptionError),
    ],
)
def test_a_faulty_callback_fails_only_its_own_call(fresh, greedy, options, error):
    text = max(greedy, key=lambda text: len(greedy[text]))
    next(bystander := fresh.stream(text, drafter="none"))
    with pytest.raises(error):
        fresh.generate(TEXTS, **options)
    assert list(bystander)
    assert bystander.result.token_ids == greedy[text]


def test_a_calls_tables_are_not_built_for_each_input(generator):
    rng, peaks = random.Random(0), []
    options = {"bad_words_ids": [rng.choices(range(4, 64), k=4) for _ in range(3000)], "drafter": "none"}
    for count in (1, 50):
        tracemalloc.start()
        request_of(generator("t5"), ["ban"] * count, options)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0]
