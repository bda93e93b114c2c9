"""The whole loop on each GPU engine gives the CPU's tokens."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from seqdraft import Generator
from tests import tiny
from tests.watching import RemoteEngine, engine_of, spied, watched

TEXTS = tiny.sentences(7, seed=3) + tiny.sentences(4, seed=5, longest=55)  # in two buckets of source length


class Spoiler:
    """Drafts the right output with every fourth token wrong, so that rows advance by different amounts."""

    def __init__(self, generator, texts):
        results = generator.generate(texts, drafter="none", max_new_tokens=20)
        self.outputs = {tuple(generator.encode(text)): ids for text, ids in zip(texts, tiny.ids(results), strict=True)}

    def draft(self, rows, block_size):
        drafts = []
        for row in rows:
            ahead = list(enumerate(self.outputs[tuple(row.source)]))[len(row.output) :][:block_size]
            drafts.append([token if (place + len(row.source)) % 4 else 4 + token % 2 for place, token in ahead])
        return drafts


@pytest.mark.parametrize("name", tiny.MODELS)
def test_every_family_gives_the_cpus_tokens(name, bundle, generator, on_gpu):
    options = {"drafter": Spoiler(generator(name), TEXTS), "block_size": 6, "max_new_tokens": 20}
    expected = generator(name).generate(TEXTS, **options)
    assert len({tuple(ids) for ids in tiny.ids(expected)}) > 2
    assert sum(result.steps for result in expected) < sum(map(len, tiny.ids(expected)))
    with on_gpu(bundle(name)) as gpu:
        # Five rows pad to eight, and slots are refilled as rows finish.
        assert tiny.ids(gpu.generate(TEXTS, batch_size=5, **options)) == tiny.ids(expected)


@pytest.mark.parametrize(
    "options",
    [
        {"drafter": "none", "batch_size": 3, "max_new_tokens": 48},
        {"drafter": "input", "block_size": 16, "min_new_tokens": 48, "max_new_tokens": 48},
        {"drafter": "auto", "batch_size": 1},
        {"no_repeat_ngram_size": 2, "repetition_penalty": 1.3, "suppress_tokens": list(range(10, 30))},
        {"num_beams": 3, "batch_size": 6},
        {"do_sample": True, "seed": 1, "top_k": 10, "drafter": "none"},
        {"do_sample": True, "seed": 1, "top_k": 0, "drafter": "input", "block_size": 3},
    ],
    ids=["greedy", "full-cache", "adaptive", "rules", "beams", "top-k", "whole-vocabulary"],
)
def test_options(options, bundle, generator, on_gpu):
    options = {"max_new_tokens": 12} | options
    with on_gpu(bundle("bart")) as gpu:
        assert tiny.ids(gpu.generate(TEXTS, **options)) == tiny.ids(generator("bart").generate(TEXTS, **options))


def test_logprobs(bundle, generator, on_gpu):
    options = {"logprobs": True, "max_new_tokens": 12}
    with on_gpu(bundle("t5")) as gpu:
        for ours, cpu in zip(gpu.generate(TEXTS, **options), generator("t5").generate(TEXTS, **options), strict=True):
            assert ours.logprobs == pytest.approx(cpu.logprobs, abs=1e-3)


@pytest.mark.parametrize("kind", ["blockwise", "nar", "ar"])
def test_drafts_made_in_the_verifiers_launch_keep_the_cpus_tokens(kind, with_drafters, on_gpu):
    searches = [
        {"block_size": 3},
        {"block_size": 16},  # more than it learnt to draft, so a tree
        {"block_size": 3, "no_repeat_ngram_size": 2},
        {"block_size": 16, "no_repeat_ngram_size": 2, "repetition_penalty": 1.3},
        {"block_size": 16, "do_sample": True, "seed": 1, "top_k": 3},
        {"block_size": 2, "num_beams": 3},
        {},
        {"drafter": "auto", "no_repeat_ngram_size": 3},
    ]
    # The CPU's kernels quantise a drafter, so only the ONNX graphs make the same drafts as a GPU does.
    with Generator(with_drafters(), "cpu-onnx", threads=1) as cpu, on_gpu(with_drafters()) as gpu:
        for search in searches:
            options = {"drafter": kind, "batch_size": 5, "max_new_tokens": 16} | search
            expected, results = cpu.generate(TEXTS, **options), gpu.generate(TEXTS, **options)
            assert tiny.ids(results) == tiny.ids(expected), search
            # Bad drafts would leave the tokens right, and show only in the steps.
            steps = [result.steps for result in results]
            if search == {"block_size": 3}:
                assert steps == [result.steps for result in expected]
                chains = sum(steps)
                assert chains < sum(map(len, tiny.ids(results)))
            if search == {"block_size": 16}:
                assert sum(steps) < chains


def test_a_smaller_model_drafts_on_the_same_gpu(bundle, generator, on_gpu):
    options = {"block_size": 4, "max_new_tokens": 12}
    with on_gpu(bundle("mt5")) as small, on_gpu(bundle("t5")) as gpu:
        results = gpu.generate(TEXTS, drafter=small, **options)
    assert tiny.ids(results) == tiny.ids(generator("t5").generate(TEXTS, **options))


def test_calls_from_several_threads_after_warmup(bundle, generator, on_gpu):
    with on_gpu(bundle("t5")) as gpu, ThreadPoolExecutor(3) as threads:
        gpu.warmup(2)
        results = list(threads.map(lambda text: gpu.generate(text, max_new_tokens=12), TEXTS))
    assert tiny.ids(results) == tiny.ids(generator("t5").generate(TEXTS, max_new_tokens=12))


def test_fp16_stays_close_to_fp32(bundle, generator, on_gpu):
    targets = tiny.ids(generator("t5-gated").generate(TEXTS, max_new_tokens=12))
    with on_gpu(bundle("t5-gated", "fp16")) as gpu:
        for ours, full in zip(gpu.score(TEXTS, targets), generator("t5-gated").score(TEXTS, targets), strict=True):
            assert ours.logprobs == pytest.approx(full.logprobs, abs=0.2)


@pytest.mark.parametrize("block_size", [6, 16], ids=["chain", "tree"])
def test_ar_drafts_alike_however_many_steps_share_a_launch(with_drafters, block_size):
    class OneStep(RemoteEngine):
        synchronises = False

    def drafts(engine):
        made = []
        with watched(with_drafters(), engine) as generator:
            ar = spied(generator, "ar", lambda draft, *asked: made.extend(new := draft(*asked)) or new)
            ar.members[0].can_defer = False  # as when another call's drafter has the verifier's launch
            generator.generate(TEXTS[:5], "", ar, block_size, 3, max_new_tokens=16)
            return [(draft.tokens, draft.parents) for draft in made], engine_of(generator).launches

    (singly, many), (together, few) = drafts(OneStep), drafts(RemoteEngine)
    assert together == singly
    assert any(parents for _, parents in singly) == (block_size == 16)
    assert few < 0.6 * many
