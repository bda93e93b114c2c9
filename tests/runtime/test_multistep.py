"""Several greedy steps in one launch give the tokens of one step at a time, under any logits processors."""

import pytest

from seqdraft.engines.base import Run
from seqdraft.generator import session_of
from seqdraft.runtime.model.multistep import LONGEST_LAUNCH, MultiStep
from tests import tiny
from tests.runtime.support import Watcher
from tests.watching import RemoteEngine, StepClock, engine_of, watched

TEXTS = tiny.sentences(7, seed=4)


@pytest.fixture
def remote(bundle):
    with watched(bundle("t5"), RemoteEngine, StepClock()) as generator:
        yield generator


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize(
    "constraints",
    [
        {},
        {"max_new_tokens": 7},
        {"min_new_tokens": 48},
        {"no_repeat_ngram_size": 2},
        {"repetition_penalty": 1.3, "suppress_tokens": list(range(10, 25))},
        {"sequence_bias": [[[20], 2.0]], "forced_bos_token_id": 7, "forced_eos_token_id": 1, "max_new_tokens": 11},
        {"stop_strings": ["ber", "kin"], "target_prefix": "ban dor"},
    ],
    ids=lambda constraints: next(iter(constraints), "none"),
)
def test_the_output_is_that_of_single_steps(remote, generator, constraints, batch_size):
    expected = generator("t5").generate(TEXTS, drafter="none", **constraints)
    results = remote.generate(TEXTS, drafter="none", batch_size=batch_size, **constraints)
    assert [(each.token_ids, each.steps, each.finish_reason) for each in results] == [
        (each.token_ids, each.steps, each.finish_reason) for each in expected
    ]
    if batch_size == 1:
        assert engine_of(remote).launches < sum(result.steps for result in results)


class Overflowing(RemoteEngine):
    """Marks every step after the second of a launch as not finite."""

    def prepare(self, operations, send=None, receive=None):
        launch = super().prepare(operations, send, receive)
        runs = [each for each in operations if isinstance(each, Run) and each.graph.role == "verify"]
        marks = [run.tensors[len(run.graph.inputs) + run.graph.outputs.index("not_finite")] for run in runs[2:]]

        def overflowing():
            launch()
            for mark in marks:
                self.mirror(mark)[:] = True
            self.overflows = getattr(self, "overflows", 0) + len(marks)

        return overflowing


def test_an_overflow_in_a_later_step_only_ends_the_launch(bundle, generator):
    with watched(bundle("t5"), Overflowing, StepClock()) as ours:
        results = ours.generate(TEXTS, drafter="none", batch_size=3)
        assert engine_of(ours).overflows
    assert tiny.ids(results) == tiny.ids(generator("t5").generate(TEXTS, drafter="none"))


def test_a_stream_gets_its_turn_and_a_users_drafter_every_step(remote, generator):
    options = {"eos_token_id": None, "suppress_tokens": [0, 1, 2, 3]}
    assert 3 <= len(list(stream := remote.stream("ban", drafter="none", **options))) < 24
    assert stream.result.token_ids == generator("t5").generate("ban", **options).token_ids
    remote.generate("ban", drafter=(watcher := Watcher()), **options)
    assert len(watcher.steps) == 48


def test_auto_leaves_out_drafts_that_bring_less_than_sharing_a_launch(remote):
    remote.generate(TEXTS, batch_size=1)
    engine_of(remote).launches = 0
    tokens = sum(len(result.token_ids) for result in remote.generate(TEXTS, batch_size=1))
    assert engine_of(remote).launches < tokens / 3


def test_a_smaller_model_runs_ahead_in_one_launch(remote, generator, bundle):
    results = remote.generate(TEXTS, drafter=bundle("t5"), block_size=16, batch_size=1)
    assert tiny.ids(results) == tiny.ids(generator("t5").generate(TEXTS))
    (small,) = session_of(remote).batch.draft_models
    assert small.engine.launches < sum(len(result.token_ids) for result in results) / 3


def measured(step, turn, run=32):
    multistep = MultiStep(16)
    for _ in range(200):
        multistep.observe(1, 1, step, step + turn)
        multistep.observe_rows(run, 1)
    return multistep


@pytest.mark.parametrize(
    ("step", "turn", "run", "count"),
    [
        (150e-6, 80e-6, 32, 4),
        (150e-6, 80e-6, 150, 16),
        (150e-6, 80e-6, 1, 1),
        (150e-6, 1e-6, 32, 1),
        (1e-6, 80e-6, 32, 16),
    ],
    ids=["sentences", "long outputs", "a rule at every token", "a quick host", "a quick device"],
)
def test_the_count_follows_the_costs(step, turn, run, count):
    assert measured(step, turn, run).best(1, 100)[0] == count


def test_a_launch_stays_short_and_within_the_limit():
    assert measured(LONGEST_LAUNCH / 5, 1.0, 1000).best(1, 100)[0] == 4
    assert measured(100e-6, 80e-6, 1000).best(1, 4)[0] == 4
    assert measured(100e-6, 80e-6, 1000).best(1, 1)[0] == 1


def test_a_slow_first_launch_is_forgotten():
    multistep = measured(100e-6, 80e-6, 150)
    multistep.observe(1, 16, 0.05, 0.06)  # it was being captured
    assert multistep.best(1, 100)[0] == 16
