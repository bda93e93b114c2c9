"""int8 bundles."""

from functools import cache, partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from seqdraft import Generator, OptionError, export_bundle
from seqdraft.bundle.int8 import per_channel
from seqdraft.export.quantize import int4_per_channel
from tests import tiny
from tests.runtime.support import Thicket
from tests.watching import WatchedEngine, watched

TEXTS = tiny.sentences(12, seed=5, longest=40)


@pytest.fixture(scope="module")
def on_graphs(bundle):
    """As on a processor that our kernels do not cover."""
    return cache(lambda name: watched(bundle(name, "int8"), partial(WatchedEngine, sets=())))


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("name", tiny.MODELS)
def test_int8_scores_are_the_same_bits_in_any_block_or_batch(name, kernels, generator, on_graphs):
    def run(**options):
        used = generator(name, "int8") if kernels else on_graphs(name)
        results = used.generate(TEXTS, max_new_tokens=40, logprobs=True, **options)
        return [(result.token_ids, result.logprobs) for result in results]

    alone = run(drafter="none", batch_size=1)
    half_right = [[token if place % 5 else 7 for place, token in enumerate(ids)] for ids, _ in alone]
    assert run(drafter="none", batch_size=12) == alone
    assert run(drafter="input", block_size=3, batch_size=5) == alone
    assert run(guess=half_right, block_size=16, batch_size=1) == alone


@pytest.mark.parametrize("name", tiny.MODELS)
def test_int8_scores_are_close_to_fp32(name, generator):
    targets = tiny.ids(generator(name).generate(TEXTS, max_new_tokens=20))
    exact, quantised = (
        np.concatenate([result.logprobs for result in generator(name, precision).score(TEXTS, targets)])
        for precision in ("fp32", "int8")
    )
    assert 0 < np.abs(exact - quantised).mean() < 0.15


@given(arrays(np.float32, st.tuples(st.just(3), st.integers(1, 9)), elements=st.integers(-1000, 1000)))
def test_no_pair_of_int8_products_can_saturate_without_vnni(weight):
    integers, scale = per_channel("w", weight).values()
    pairs = integers[0:-1:2].astype(int), integers[1::2].astype(int)
    assert 255 * np.abs(sum(pairs)).max(initial=0) <= 32767
    assert np.all(np.abs(integers * scale - weight.T) <= scale * 0.501)


def test_an_int8_bundle_is_written_again_without_quantising_twice(bundle, generator, tmp_path):
    with Generator(export_bundle(bundle("bart", "int8"), tmp_path / "again", max_block=4), threads=1) as again:
        assert (
            again.generate(TEXTS, logprobs=True)[0].logprobs
            == generator("bart", "int8").generate(TEXTS, logprobs=True)[0].logprobs
        )
    with pytest.raises(OptionError, match="holds int8 weights"):
        Generator(bundle("bart", "int8"), precision="fp32")


def test_four_bits_keep_all_but_the_largest_weights_within_half_a_step():
    weight = np.random.default_rng(0).normal(size=(5, 24)).astype(np.float32)
    packed, scale = int4_per_channel("w", weight).values()
    halves = np.stack([packed & 15, packed >> 4]).reshape(2, -1, 4, 5).swapaxes(0, 1).reshape(24, 5)
    assert np.abs(halves - 8.0 - (weight.T / scale).clip(-8, 7)).max() <= 0.501


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("name", ["t5", "bart"])
def test_int8_scores_are_the_same_bits_in_any_tree(name, beams, bundle, generator):
    int8, options = generator(name, "int8"), {"num_beams": beams, "max_new_tokens": 40, "logprobs": True}
    alone = int8.generate(TEXTS, drafter="none", batch_size=1, **options)
    outputs = {tuple(int8.encode(text)): [result.token_ids] for text, result in zip(TEXTS, alone, strict=True)}
    drafter, depth = (Thicket(outputs), 12) if beams == 1 else (bundle(name), 3)
    drafted = int8.generate(TEXTS, drafter=drafter, block_size=depth, batch_size=5, **options)
    assert [(each.token_ids, each.logprobs) for each in drafted] == [(each.token_ids, each.logprobs) for each in alone]
    assert sum(each.steps for each in drafted) < sum(each.steps for each in alone)


def test_int8_beams_on_graphs_do_not_depend_on_the_clock_or_the_batch(on_graphs):
    def run(**options):
        results = on_graphs("t5").generate(TEXTS, num_beams=3, max_new_tokens=40, **options)
        return [(result.token_ids, result.score, result.steps) for result in results]

    alone = run(drafter="none", batch_size=1)
    assert run(guess=[ids for ids, _, _ in alone], batch_size=5) == alone
