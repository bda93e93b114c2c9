"""Any drafter, search and rules, among rows that join late, give the tokens of the call alone and undrafted."""

import random
import time

import pytest

from seqdraft import Generator, OptionError
from seqdraft.generator import request_of, session_of
from tests import tiny
from tests.watching import RemoteEngine, StepClock, WatchedEngine, watched

DRAFTERS = ("auto", "input", "twin", "ar", "nar", "blockwise", "smaller")
SEARCHES = (
    {},
    {"logprobs": True},
    {"do_sample": True, "temperature": 3.0, "seed": 1},
    {"do_sample": True, "top_k": 0, "top_p": 0.9, "temperature": 2.0, "seed": 2},
    {"num_beams": 2},
    {"num_beams": 4, "num_return_sequences": 2},
    {"num_beams": 3, "length_penalty": 2.0, "renormalize_logits": True},
)
RULES = {
    "exponential_decay_length_penalty": (3, 1.05),
    "forced_eos_token_id": 1,
    "forced_bos_token_id": 7,
    "forced_decoder_ids": [[3, 11]],
    "min_new_tokens": 5,
    "no_repeat_ngram_size": 2,
    "encoder_no_repeat_ngram_size": 2,
    "repetition_penalty": 1.4,
    "bad_words_ids": [[9], [12, 13]],
    "sequence_bias": [[[20], 2.0]],
    "stop_strings": ["ber"],
    "logits_processor": [lambda _, scores: scores * 0.5],
}


@pytest.fixture(scope="module", params=[WatchedEngine, RemoteEngine], ids=["near", "remote"])
def ours(full, request):
    with watched(full, request.param, StepClock() if request.param is RemoteEngine else time.perf_counter) as generator:
        yield generator


def random_call(rng, drafter, smaller):
    """-> the texts, the options that decide the output, and those that must not"""
    texts = tiny.sentences(rng.randint(1, 5), seed=rng.random(), longest=rng.choice([6, 30]))
    options = rng.choice(SEARCHES) | {name: RULES[name] for name in rng.sample(list(RULES), rng.randint(0, 4))}
    options["max_new_tokens"] = rng.choice([2, 6, 12, 24])
    if rng.random() < 0.5:
        options["target_prefix"] = [rng.choice([None, "ban", "ben dan kor"]) for _ in texts]
    drafting = {"drafter": smaller if drafter == "smaller" else drafter, "block_size": rng.choice([None, 2, 8, 8, 16])}
    return texts, options, drafting | {"batch_size": rng.choice([1, 2, 2, 5])}


def tokens(results):
    return [tiny.ids(result.hypotheses or [result]) for result in results]


def run_staggered(generator, calls, rng, after_step=lambda: None):
    """Each call joins the loop a few steps after the one before. -> their results"""
    scheduler, requests = session_of(generator).scheduler, []
    for texts, options, drafting in calls:
        requests.append(request := request_of(generator, texts, options | drafting))
        scheduler.jobs.append(request.job)
        for _ in range(rng.randint(0, 4)):
            scheduler.step()
            after_step()
    while scheduler.jobs:
        scheduler.step()
        after_step()
    assert not any(request.job.error for request in requests)
    return [request.results() for request in requests]


def check(ours, plain, calls, rng, after_step=lambda: None):
    for (texts, options, drafting), results in zip(calls, run_staggered(ours, calls, rng, after_step), strict=True):
        expected = plain.generate(texts, drafter="none", **options)
        assert tokens(results) == tokens(expected), (texts, options, drafting)


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_any_mixture_of_calls_gives_each_its_own_output(ours, generator, bundle, drafter):
    for seed in range(10):
        rng = random.Random(f"{drafter} {seed}")
        names = [drafter, *rng.sample(DRAFTERS, rng.randint(0, 2))]
        names = ["none" if name == "twin" and name not in ours.drafters else name for name in names]
        check(ours, generator("t5"), [random_call(rng, name, bundle("t5-gated")) for name in names], rng)


@pytest.mark.parametrize("drafter", ["smaller", "twin"])
def test_a_forced_end_is_drafted_under_a_rule_that_needs_every_score(ours, bundle, drafter):
    options = {"exponential_decay_length_penalty": (8, 1.05), "forced_eos_token_id": 1, "min_new_tokens": 4}
    drafting = {"drafter": drafter if drafter in ours.drafters else bundle("t5"), "block_size": 8}
    drafted = ours.generate("ban kor", max_new_tokens=5, **options, **drafting)
    assert drafted.token_ids == ours.generate("ban kor", max_new_tokens=5, drafter="none", **options).token_ids
    assert drafted.steps < 5


def test_a_joining_row_leaves_room_for_a_drafters_tree_of_beams(ours):
    batch = session_of(ours).batch

    def holds_every_tree():
        assert all(row.slot.drafter_filled("ar") <= batch.pool.extents["capacity"] for row in batch.rows)

    for seed in range(12):
        rng, texts = random.Random(seed), tiny.sentences(5, seed, longest=6)
        options = {"num_beams": rng.choice([2, 3, 4]), "max_new_tokens": 12}
        options["target_prefix"] = [rng.choice([None, "ban", "ben dan kor"]) for _ in texts]
        check(
            ours, ours, [(texts, options, {"drafter": "ar", "block_size": 8, "batch_size": 2})], rng, holds_every_tree
        )


def least_bytes(bundle, cap, drafter):
    with (
        pytest.raises(OptionError, match="max_cache_bytes") as caught,
        Generator(bundle, "cpu", max_cache_bytes=cap) as ours,
    ):
        ours.generate("ban", drafter=drafter)
    return caught.value.limit


@pytest.mark.parametrize("rows", [1, 4])
def test_the_cache_limit_counts_every_drafters_caches(full, generator, bundle, rows):
    smaller = bundle("t5-gated")
    plain = least_bytes(full, 1, "none")
    each = {name: least_bytes(full, plain, name) for name in ("ar", smaller)}
    assert plain < each[smaller] == 2 * plain < each["ar"]
    cap, peaks = rows * each["ar"], []
    with Generator(full, "cpu", threads=1, max_cache_bytes=cap) as ours:
        session = session_of(ours)

        def allocated():
            pools = [batch.pool for batch in (session.batch, *session.batch.draft_models)]
            peaks.append(sum(buffer.nbytes for pool in pools for buffer in pool._buffers.values()))

        for seed in range(5):
            rng = random.Random(seed)
            calls = [random_call(rng, name, smaller) for name in rng.sample(["ar", "nar", "smaller", "input"], 3)]
            check(ours, generator("t5"), calls, rng, allocated)
    assert cap / 2 < max(peaks) <= cap


def test_auto_does_without_a_drafter_that_the_cache_limit_has_no_room_for(full, generator):
    with Generator(full, "cpu", threads=1, max_cache_bytes=least_bytes(full, 1, "none")) as ours:
        assert ours.generate("ban kor").token_ids == generator("t5").generate("ban kor").token_ids
