"""One Generator under threads, failing drafters, interrupts and `close`."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from seqdraft import Generator, SeqdraftError, export_bundle
from tests import tiny
from tests.runtime.support import STYLES, Scripted, Watcher
from tests.watching import WatchedEngine, watched


def works(generator, greedy):
    return tiny.ids(generator.generate(list(greedy))) == list(greedy.values())


def raising(error, at=3):
    def hook(step):
        if step == at:
            raise error

    return Watcher(hook)


def test_threads_with_different_options_get_what_they_would_alone(fresh, greedy):
    texts = list(greedy)
    calls = [
        {},
        {"drafter": "none", "batch_size": 2},
        {"drafter": Scripted(fresh, texts, greedy.values(), STYLES), "block_size": 5},
        {"block_size": 16, "no_repeat_ngram_size": 2, "logprobs": True},
        {"num_beams": 3, "repetition_penalty": 1.5, "max_new_tokens": 12},
        {"do_sample": True, "seed": 4, "suppress_tokens": [9, 10]},
        {"drafter": "input", "accept_top": 3, "repetition_penalty": 1.2, "target_prefix": [7] * 20},
    ]
    alone = [tiny.ids(fresh.generate(texts, **options)) for options in calls]
    assert alone[0] == list(greedy.values())
    with ThreadPoolExecutor(2 * len(calls) + 4) as pool:
        streams = [pool.submit(lambda text: "".join(fresh.stream(text)), text) for text in texts[:4]]
        futures = [pool.submit(fresh.generate, texts, **options) for options in calls * 2]
        assert [tiny.ids(future.result(60)) for future in futures] == alone * 2
        assert [stream.result(60) for stream in streams] == [fresh.decode(output) for output in alone[0][:4]]


def test_a_short_call_does_not_wait_for_a_long_one(fresh):
    started, finished = threading.Event(), threading.Event()
    slow = Watcher(lambda step: (started.set(), finished.wait(0.02)))
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(fresh.generate, tiny.sentences(40), drafter=slow, min_new_tokens=48)
        assert started.wait(30)
        fresh.generate("ban", max_new_tokens=2)
        overtook = not long.done()
        finished.set()
        assert len(long.result(60)) == 40
    assert overtook


def test_a_drafter_that_raises_fails_only_its_own_call(fresh, greedy):
    text = max(greedy, key=lambda text: len(greedy[text]))
    bystander = fresh.stream(text, drafter="none")
    next(bystander)
    with pytest.raises(ZeroDivisionError):
        fresh.generate(list(greedy), drafter=raising(ZeroDivisionError()))
    assert list(bystander)
    assert bystander.result.token_ids == greedy[text]
    assert works(fresh, greedy)


@pytest.mark.parametrize(
    "call_back",
    [lambda ours: ours.generate("ban"), lambda ours: list(ours.stream("ban")), Generator.close, Generator.warmup],
    ids=["generate", "stream", "close", "warmup"],
)
def test_a_drafter_that_calls_back_gets_an_error_and_no_deadlock(fresh, greedy, call_back):
    with pytest.raises(SeqdraftError, match="A drafter cannot call the Generator"):
        fresh.generate("ban", drafter=Watcher(lambda step: call_back(fresh)))
    assert works(fresh, greedy)


def test_a_drafter_may_tokenise_and_use_another_generator(fresh, generator, greedy):
    text, expected = next(iter(greedy.items()))
    drafter = Watcher(lambda step: generator("bart").generate(fresh.decode(fresh.encode(text)), max_new_tokens=1))
    assert fresh.generate(text, drafter=drafter).token_ids == expected


def test_closing_ends_a_call_after_its_current_step(fresh):
    started = threading.Event()
    slow = Watcher(lambda step: (started.set(), time.sleep(0.05)))
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(fresh.generate, "ban", drafter=slow, min_new_tokens=48)
        assert started.wait(30)
        fresh.close()
        with pytest.raises(SeqdraftError, match="closed"):
            call.result(60)
    assert len(slow.steps) < 24


def test_a_closed_generator_says_so(fresh):
    stream = fresh.stream("ban", drafter="none", min_new_tokens=20)
    next(stream)
    fresh.close()
    fresh.close()
    for use in (lambda: fresh.generate("ban"), lambda: fresh.score("ban", "ban"), fresh.warmup, lambda: list(stream)):
        with pytest.raises(SeqdraftError, match="closed"):
            use()


def test_an_interrupt_reaches_the_caller_and_is_explained_to_others(fresh, greedy):
    bystander = fresh.stream("ban", drafter="none", min_new_tokens=40)
    next(bystander)
    with pytest.raises(KeyboardInterrupt):
        fresh.generate(list(greedy), drafter=raising(KeyboardInterrupt()))
    with pytest.raises(SeqdraftError, match="interrupted in another call"):
        list(bystander)
    assert works(fresh, greedy)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize(("method", "at"), [("allocate", 3), ("prepare", 2), ("_perform", 2), ("_perform", 30)])
def test_recovery_from_a_failure_inside_the_engine(bundle, greedy, error, method, at):
    calls, original = iter(range(1, 1 << 30)), getattr(WatchedEngine, method)

    def failing(*arguments, **options):
        if next(calls) == at:
            raise error
        return original(*arguments, **options)

    with watched(bundle("t5"), type("Failing", (WatchedEngine,), {method: failing})) as ours:
        with pytest.raises(error):
            ours.generate(list(greedy), batch_size=3)
        assert works(ours, greedy)


def test_scores_that_are_not_finite_give_no_text_and_poison_nothing(tmp_path, greedy):
    model, tokenizer = tiny.build("t5-gated")
    model.lm_head.weight = type(model.lm_head.weight)(model.lm_head.weight.detach().clone())
    # Only a source with this token goes wrong, so the same Generator can be tried on others afterwards.
    poison = 3
    model.shared.weight.data[poison] = np.nan
    model.save_pretrained(tmp_path / "checkpoint")
    tokenizer.save_pretrained(tmp_path / "checkpoint")
    options = {"suppress_tokens": [poison], "max_new_tokens": 10}
    with Generator(export_bundle(tmp_path / "checkpoint", tmp_path / "bundle"), "cpu", threads=1) as ours:
        expected = tiny.ids(ours.generate(list(greedy), **options))
        for mode in ({}, {"num_beams": 2}, {"do_sample": True}):
            with pytest.raises(SeqdraftError, match="not finite"):
                ours.generate([[poison] * 30 + [1]] * 12, **mode, **options)
            assert tiny.ids(ours.generate(list(greedy), **options)) == expected
