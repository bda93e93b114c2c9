"""The lossy acceptance rules keep exactly the drafted tokens that they are defined to keep."""

import random

import pytest

from tests import tiny
from tests.runtime.support import teacher_forced

TEXTS = tiny.sentences(6, seed=1)
LENGTH = {"min_new_tokens": 24, "max_new_tokens": 24}


class Arbitrary:
    """Its drafts depend only on the row, so that calls can be compared."""

    def draft(self, rows, block_size):
        rngs = [random.Random(repr((row.source, row.output))) for row in rows]
        return [rng.choices(range(4, tiny.VOCABULARY), k=block_size) for rng in rngs]


def generate(generator, **options):
    return generator("t5").generate(TEXTS, drafter=Arbitrary(), trace=True, **LENGTH | options)


# Each rule, and its definition in terms of a token, the scores at its place and its place in the draft.
RULES = {
    "top": ({"accept_top": 20}, lambda token, scores, place: (scores > scores[token]).sum() < 20),
    "top and tolerance": (
        {"accept_top": 20, "accept_tolerance": 1.5},
        lambda token, scores, place: (scores > scores[token]).sum() < 20 and scores.max() - scores[token] <= 1.5,
    ),
    "distance": ({"accept_distance": 9}, lambda token, scores, place: abs(token - scores.argmax()) <= 9),
    "minimum block": ({"accept_min_block": 3}, lambda token, scores, place: place < 2 or token == scores.argmax()),
}


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_keeps_what_its_definition_allows_and_no_more(checkpoint, generator, rule):
    options, allows = RULES[rule]
    results, exact = generate(generator, **options), generate(generator, block_size=8)
    assert sum(result.steps for result in results) < sum(result.steps for result in exact)
    assert tiny.ids(results) != tiny.ids(exact)
    assert {result.lossy for result in results} == {True}
    assert tiny.ids(generate(generator, batch_size=1, **options)) == tiny.ids(results)
    for text, result in zip(TEXTS, results, strict=True):
        scores, done = teacher_forced(checkpoint("t5"), text, result.token_ids), 0
        scores[:, 1] = -float("inf")  # the minimum length bans the end token
        for step in result.trace:
            for place, token in enumerate((*step.accepted, *step.rejected[:1])):
                assert bool(allows(token, scores[done + place], place)) == (place < len(step.accepted))
            done += len(step.accepted) + 1
            assert step.token == scores[done - 1].argmax()


def test_at_their_lowest_the_rules_are_greedy(checkpoint, generator):
    results = generate(generator, accept_top=1, accept_tolerance=9.0, accept_distance=0, accept_min_block=1)
    assert tiny.ids(results) == tiny.oracle(checkpoint("t5"), TEXTS, **LENGTH)
    assert {result.lossy for result in results} == {False}
    assert tiny.ids(generate(generator, accept_top=32, accept_tolerance=0.0)) == tiny.ids(results)


@pytest.mark.parametrize("options", [{"accept_top": 32}, {"accept_distance": 64}, {"accept_min_block": 9}])
def test_no_rule_keeps_a_banned_token(generator, options):
    settings = {"suppress_tokens": range(4, 30), "no_repeat_ngram_size": 1, "forced_bos_token_id": 40}
    results = generate(generator, forced_eos_token_id=1, **settings, **options)
    assert any(step.accepted for result in results for step in result.trace[1:])
    for ids in tiny.ids(results):
        assert (ids[0], ids[-1], len(set(ids))) == (40, 1, 24)
        assert set(ids).isdisjoint(settings["suppress_tokens"])
