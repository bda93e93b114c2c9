"""Blocks follow the measured cost and the recent acceptance. The clock here is simulated."""

import random

import pytest

from seqdraft import Draft
from seqdraft.generator import session_of
from seqdraft.runtime.drafters.base import BaseDrafter, DrafterSet
from seqdraft.runtime.drafters.input import InputDrafter
from seqdraft.runtime.model.latency import LatencyModel
from tests import tiny
from tests.runtime.support import guided
from tests.watching import engine_of, record_runs, spied, watched

TEXTS = tiny.sentences(16, seed=3)
LONG = {"min_new_tokens": 40, "max_new_tokens": 40, "batch_size": 1, "trace": True}


@pytest.mark.parametrize("slope", [0.005, 0.05, 0.4])
def test_the_slope_is_found_through_noise_and_stalls(slope):
    rng, costs, load = random.Random(0), LatencyModel(0.06), 1.0
    for call in range(400):
        load = rng.uniform(1, 3) if call % 25 == 0 else load
        block = rng.choice([1, 2, 4, 8, 16, 32])
        stall = 10 if rng.random() < 0.03 else 1
        costs.observe(1, block, (1 + slope * (block - 1)) * load * stall * rng.uniform(0.95, 1.05))
    assert costs.slope(1) == pytest.approx(slope, rel=0.5)


@pytest.fixture
def machine(bundle):
    """Open a Generator whose verify calls take `1 + slope * (tokens - 1)` seconds, and twin calls `twin`."""

    class Clock:
        now = 0.0

        def __call__(self):
            return self.now

    def start(slope, twin=10.0):
        generator = watched(bundle("t5"), clock=(clock := Clock()))

        def timed(role, tensors):
            if role in ("body", "twin"):
                clock.now += (1 if role == "body" else twin) * (1 + slope * (tensors["tokens"].shape[1] - 1))

        engine_of(generator).hooks.append(timed)
        return generator, clock

    return start


class Noisy:
    """Drafts the true output, with each token wrong by chance."""

    def __init__(self, generator, accuracy):
        results = generator.generate(TEXTS, drafter="none", **LONG)
        self.truth = {tuple(generator.encode(text)): r.token_ids for text, r in zip(TEXTS, results, strict=True)}
        self.accuracy, self.rng = accuracy, random.Random(0)

    def draft(self, rows, block_size):
        rests = [self.truth[row.source][len(row.output) :] for row in rows]
        return [[t if self.rng.random() < self.accuracy else 4 + (t + 1) % 50 for t in rest] for rest in rests]


def mean_block(generator, drafter, **options):
    generator.generate(TEXTS, drafter=drafter, **LONG | options)
    steps = [step for result in generator.generate(TEXTS, drafter=drafter, **LONG | options) for step in result.trace]
    return sum(len(step.accepted + step.rejected) for step in steps) / len(steps)


def test_blocks_grow_with_acceptance_and_stop_without_it(machine):
    generator, _ = machine(0.05)
    never, often, always = (mean_block(generator, Noisy(generator, accuracy)) for accuracy in (0, 0.6, 1))
    assert never < 0.1
    assert 1.5 < often < 6
    assert always > 10


def test_blocks_shrink_as_tokens_cost_more_and_as_the_batch_grows(machine):
    sizes = []
    for slope, batch_size in ((0.01, 1), (0.3, 1), (0.01, 16)):
        generator, _ = machine(slope)
        sizes.append(mean_block(generator, Noisy(generator, 0.7), batch_size=batch_size))
    assert sizes[0] > 1.5 * max(sizes[1:])


@pytest.mark.parametrize(("twin", "most"), [(0.2, 0.6), (2.0, 1.03)], ids=["cheap twin", "dear twin"])
def test_auto_takes_the_twin_only_where_it_pays(machine, twin, most):
    generator, clock = machine(0.05, twin)
    generator.generate(TEXTS, **LONG)
    spent = {}
    for drafter in ("auto", "input", "none"):
        started = clock.now
        generator.generate(TEXTS * 3, drafter=drafter, **LONG)
        spent[drafter] = clock.now - started
    assert spent["auto"] <= most * spent["none"]
    assert spent["auto"] <= 1.03 * min(spent.values())


def test_an_unlucky_trial_does_not_shelve_a_drafter_that_pays(machine):
    generator, clock = machine(0.05)
    noisy, asked = Noisy(generator, 1), []

    class Unlucky(BaseDrafter):
        def draft(self, rows, block_size):
            clock.now += 7
            asked.append(rows)
            tokens = noisy.draft(rows, block_size)[0][: 4 if len(asked) <= 3 else 20]
            return [Draft(tokens, [0.99] * len(tokens))]

    verifier = session_of(generator).runner
    drafters = DrafterSet([InputDrafter(verifier, session_of(generator).text), Unlucky(verifier, None)])
    results = generator.generate(TEXTS[:6], drafter=drafters, **LONG)
    assert sum(result.steps for result in results) < 3 * 40


def test_a_stall_does_not_shelve_a_drafter_that_was_named(machine):
    generator, clock = machine(0.05)
    truth, asked = Noisy(generator, 1), []

    class Stalling(BaseDrafter):
        def draft(self, rows, block_size):
            asked.append(rows)
            clock.now += 500 if len(asked) <= 3 else 0.1
            return [Draft(tokens[:3], [0.99] * len(tokens[:3])) for tokens in truth.draft(rows, block_size)]

    result = generator.generate(TEXTS[0], drafter=DrafterSet([Stalling(session_of(generator).runner, None)]), **LONG)
    assert len(asked) == result.steps


def test_a_drafter_gets_no_credit_for_the_levels_of_beams_that_another_supplied(machine):
    generator, _ = machine(0.02, twin=0.1)
    options = LONG | {"num_beams": 3, "trace": False}
    generator.generate(TEXTS, **options)
    steps = {
        drafter: sum(result.steps for result in generator.generate(TEXTS, drafter=drafter, **options))
        for drafter in ("auto", "twin")
    }
    assert steps["twin"] < 20 * len(TEXTS)
    assert steps["auto"] < 1.1 * steps["twin"], "a random model does not copy, so copies must not displace the twin's"


def test_a_fit_that_noise_made_steep_does_not_end_drafting_for_good():
    costs = LatencyModel(0.06)
    for block in [1, 2] * 20:
        costs.observe(32, block, block)
    assert costs.slope(32) > 0.9
    for _ in range(500):
        costs.observe(32, 1, 1)
    assert costs.slope(32) < 0.65


@pytest.mark.parametrize(("seconds", "least", "most"), [(0.0001, 1, 1), (0.05, 0.05, 0.25)], ids=["free", "slow"])
def test_a_drafter_that_brings_nothing_is_asked_only_as_often_as_is_cheap(machine, seconds, least, most):
    (generator, clock), asked = machine(0.05), []

    class Nothing(BaseDrafter):
        def draft(self, rows, block_size):
            clock.now += seconds
            asked.append(rows)
            return [Draft((), ())] * len(rows)

    generator.generate(TEXTS[0], drafter="none")
    drafters = DrafterSet([Nothing(session_of(generator).runner, None)])
    generator.generate(TEXTS[:5], drafter=drafters, **LONG)  # its trial
    asked.clear()
    steps = sum(result.steps for result in generator.generate(TEXTS[:4], drafter=drafters, **LONG))
    assert least <= len(asked) / steps <= most


def test_copying_that_does_not_pay_costs_under_a_hundredth_and_resumes_where_it_does(machine):
    generator, clock = machine(0.2)

    def slowly(draft, rows, block_size):
        clock.now += 0.1
        return draft(rows, block_size)

    def spent(texts, drafter):
        started = clock.now
        generator.generate(texts, drafter=drafter, **LONG)
        return clock.now - started

    copying = spied(generator, "input", slowly)
    spent(TEXTS[:4], copying)
    assert spent(TEXTS, copying) < 1.01 * spent(TEXTS, "none")
    for text in TEXTS[:3]:
        output = generator.generate(text, drafter="none", **LONG).token_ids
        assert guided(generator, text, output, drafter=copying, **LONG).steps < 25


def test_the_twin_is_not_even_tried_where_tokens_are_dear(machine):
    generator, _ = machine(0.3, twin=0.9)
    runs = []
    engine_of(generator).hooks.append(lambda *run: runs.append(run))
    generator.generate(TEXTS * 2, **LONG | {"batch_size": 32})
    assert all(tensors["starts"].shape[0] < 32 for name, tensors in runs if name.endswith("twin"))
    assert sum(tensors["starts"].shape[0] == 32 for name, tensors in runs if name == "body") > 20


def test_a_drafter_that_lost_narrowly_is_tried_again_sooner(machine):
    generator, clock = machine(0.05)
    truth = Noisy(generator, 1)

    class Timed(BaseDrafter):
        def __init__(self, tokens, seconds):
            self.tokens, self.seconds, self.asked = tokens, seconds, 0

        def draft(self, rows, block_size):
            clock.now, self.asked = clock.now + self.seconds, self.asked + 1
            return [Draft(tokens[: self.tokens], [0.999] * self.tokens) for tokens in truth.draft(rows, block_size)]

    def spent(*rivals):
        drafters = [Timed(0, 0), Timed(4, 0.6), *rivals]
        started = clock.now
        generator.generate(TEXTS * 4, drafter=DrafterSet(drafters), **LONG)
        return clock.now - started

    alone, narrow, wide = spent(), Timed(4, 0.8), Timed(4, 3)
    assert max(spent(narrow), spent(wide)) < 1.03 * alone
    assert narrow.asked > 3 * wide.asked


@pytest.mark.parametrize(("wrong_at", "kept"), [(None, 6), (1, 2)], ids=["agreeing", "contradicting"])
def test_of_two_drafts_the_longer_is_verified_unless_it_contradicts_the_surer(machine, wrong_at, kept):
    generator, _ = machine(0.01)
    truth, spoil = Noisy(generator, 1), []

    class Short(BaseDrafter):
        def draft(self, rows, block_size):
            tokens = truth.draft(rows, block_size)[0][: 2 if spoil else 0]
            return [Draft(tokens, [1.0] * len(tokens))]

    class Long(BaseDrafter):
        def draft(self, rows, block_size):
            tokens = truth.draft(rows, block_size)[0][:6]
            if spoil and wrong_at is not None:
                tokens[wrong_at:] = [4 + (token + 1) % 50 for token in tokens[wrong_at:]]
            return [Draft(tokens, [0.8] * len(tokens))]

    runner = session_of(generator).runner
    drafters = DrafterSet([Short(runner, None), Long(runner, None)])
    generator.generate(TEXTS[0], drafter=drafters, **LONG)
    spoil.append(True)
    assert len(generator.generate(TEXTS[1], drafter=drafters, **LONG).trace[0].accepted) == kept


def test_a_row_does_not_pay_for_its_neighbours_draft(fresh):
    class Uneven:
        def draft(self, rows, block_size):
            return [[9] * (8 if row is rows[0] else 0) for row in rows]

    runs = record_runs(fresh)
    fresh.generate(TEXTS[:4], drafter=Uneven(), block_size=8, min_new_tokens=20, max_new_tokens=20)
    assert next(tensors["tokens"].shape for role, tensors in runs if role == "body") == (1, 4 + 8)


@pytest.mark.parametrize(("twin", "least", "most"), [(0.1, 0.2, 0.6), (2.0, 0.9, 1.04)], ids=["cheap", "dear"])
def test_auto_drafts_beams_only_where_that_pays(machine, twin, least, most):
    generator, clock = machine(0.02, twin)
    options, spent = LONG | {"num_beams": 3, "trace": False}, {}
    for drafter in ("auto", "auto", "none"):
        started = clock.now
        generator.generate(TEXTS, drafter=drafter, **options)
        spent[drafter] = clock.now - started
    assert least < spent["auto"] / spent["none"] < most
