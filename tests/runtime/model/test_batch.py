"""Slots are refilled, grown and compacted, and no row notices its neighbours."""

import asyncio
import re

import pytest

from seqdraft import Generator, OptionError
from seqdraft.generator import session_of
from tests import tiny
from tests.runtime.support import STYLES, Scripted, Watcher
from tests.watching import record_runs


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_rows_of_very_different_lengths_do_not_affect_each_other(checkpoint, generator, name):
    texts = [*tiny.sentences(4, seed=5, longest=2), *tiny.sentences(5, seed=6, longest=60), " ".join(tiny.WORDS)]
    texts += texts[:2]
    expected = tiny.oracle(checkpoint(name), texts, max_new_tokens=48)
    for batch_size in (2, 3, 12):
        for order in (1, -1):
            drafter = Scripted(generator(name), texts, expected, STYLES, seed=batch_size)
            results = generator(name).generate(texts[::order], drafter=drafter, block_size=7, batch_size=batch_size)
            assert tiny.ids(results) == expected[::order]


def test_a_finished_rows_slot_is_refilled_at_once(fresh, greedy):
    watcher = Watcher()
    results = fresh.generate(list(greedy), drafter=watcher, batch_size=3)
    assert tiny.ids(results) == list(greedy.values())
    assert [result.steps for result in results] == [len(output) for output in greedy.values()]
    sizes = [len(step) for step in watcher.steps]
    assert sizes == sorted(sizes, reverse=True), "the batch should shrink only when nothing is waiting"
    assert sizes[0] == 3


@pytest.mark.parametrize("batch_size", [1, 6])
def test_waiting_sources_are_encoded_once_and_ahead_within_the_batch(fresh, batch_size):
    texts = [text for text in tiny.sentences(150, seed=8) if len(text.split()) > 11]
    expected = [fresh.generate(text, drafter="none").token_ids for text in texts]
    runs = record_runs(fresh)
    assert tiny.ids(fresh.generate(texts, drafter="none", batch_size=batch_size)) == expected
    chunks = [tensors["source"].shape[0] for name, tensors in runs if name == "encoder"]
    assert sum(chunks) == len(texts) > 24
    assert max(chunks) == batch_size
    assert len(chunks) <= len(texts) / batch_size + 2


def test_rows_in_flight_survive_the_pool_growing_and_shrinking(checkpoint, fresh):
    text, long = "ban", tiny.sentences(9, seed=7, longest=60)
    stream = fresh.stream(text, drafter="none", min_new_tokens=48)
    for count in (1, 3, 9, 2):  # each call adds slots or widens the source, and leaves the stream's row behind
        next(stream)
        results = fresh.generate(long[:count], max_new_tokens=4)
        assert tiny.ids(results) == tiny.oracle(checkpoint("t5"), long[:count], max_new_tokens=4)
    assert list(stream)
    assert [stream.result.token_ids] == tiny.oracle(checkpoint("t5"), [text], min_new_tokens=48, max_new_tokens=48)


def test_a_row_survives_moving_to_a_lower_slot(fresh, greedy):
    text = max(greedy, key=lambda text: len(greedy[text]))
    early = [fresh.stream(other, drafter="none", min_new_tokens=48) for other in tiny.sentences(3)]
    late = fresh.stream(text, drafter="none")
    for stream in (*early, late):
        next(stream)
    for stream in early:
        stream.close()
    assert list(late)
    assert late.result.token_ids == greedy[text]


def test_a_draft_reaches_the_capacity_beside_a_row_that_reads_a_whole_block(fresh):
    """The cache has to hold the furthest row's position plus the widest row's block."""
    options = {"min_new_tokens": 48, "suppress_tokens": [0, 2, 3]}  # so that every step brings a piece of text
    far, near = (fresh.stream(text, drafter="twin", block_size=16, **options) for text in ("ban", "ber"))
    next(far), next(near)
    fresh.generate("din", target_prefix=[7] * 40, drafter="none")
    assert list(far)
    assert far.result.token_ids == fresh.generate("ban", drafter="none", **options).token_ids


@pytest.mark.parametrize("batch_tokens", [1, 30])
def test_batch_tokens_bounds_the_padded_sources(fresh, greedy, batch_tokens):
    watcher = Watcher()
    assert tiny.ids(fresh.generate(list(greedy), drafter=watcher, batch_tokens=batch_tokens)) == list(greedy.values())
    shared = [step for step in watcher.steps if len(step) > 1]
    assert bool(shared) == (batch_tokens > 1)
    assert all(len(step) * max(map(len, step)) <= batch_tokens for step in shared)


def test_max_cache_bytes_bounds_the_batch(bundle, greedy, generator):
    with pytest.raises(OptionError, match="max_cache_bytes is 1,") as caught:
        Generator(bundle("t5"), "cpu", max_cache_bytes=1)
    each = int(re.search(r"take ([\d,]+) bytes", str(caught.value))[1].replace(",", ""))
    with Generator(bundle("t5"), "cpu", threads=1, max_cache_bytes=4 * each - 1) as ours:
        watcher = Watcher()
        assert tiny.ids(ours.generate(list(greedy), drafter=watcher, batch_size=12)) == list(greedy.values())
        assert max(map(len, watcher.steps)) == 3
        # Beams share a row, and where they outgrow it they take turns.
        beams = {"num_beams": 8, "min_new_tokens": 40, "max_new_tokens": 40}
        capped, free = (each.generate(list(greedy)[:3], drafter="none", **beams) for each in (ours, generator("t5")))
        assert tiny.ids(capped) == tiny.ids(free)
        assert sum(result.steps for result in capped) > sum(result.steps for result in free) == 3 * 40


@pytest.mark.parametrize("drafter", ["none", "twin"])
def test_beams_stay_within_the_cache_limit_while_other_rows_join(bundle, greedy, drafter):
    with pytest.raises(OptionError) as caught:
        Generator(bundle("t5"), "cpu", max_cache_bytes=1)
    each = int(re.search(r"take ([\d,]+) bytes", str(caught.value))[1].replace(",", ""))
    with Generator(bundle("t5"), "cpu", threads=1, max_cache_bytes=4 * each - 1) as ours:
        longest, room = session_of(ours).bundle.manifest.capacity.output, dict(session_of(ours).batch.pool.largest)
        options = {"num_beams": 9, "min_new_tokens": longest, "max_new_tokens": longest}

        async def side_by_side():
            await asyncio.gather(
                ours.agenerate(list(greedy)[:2], drafter=drafter, **options),
                ours.agenerate(list(greedy) * 12, drafter="twin", batch_size=1, max_new_tokens=2),
            )

        asyncio.run(side_by_side())
        assert session_of(ours).batch.pool.largest == room
