"""A stream's pieces join to the whole text, and a stream can be abandoned."""

import asyncio
import gc
import threading
from itertools import pairwise

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from seqdraft import Generator, OptionError, SeqdraftError, export_bundle
from tests import tiny
from tests.runtime.support import Watcher
from tests.watching import WatchedEngine, watched


@pytest.fixture(scope="module")
def bytewise(tmp_path_factory):
    """A model with one token for each byte, whose tokenizer tidies spaces."""
    folder = tmp_path_factory.mktemp("bytes")
    pieces = ["<pad>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", clean_up_tokenization_spaces=True
    ).save_pretrained(folder)
    tiny.build("t5", vocab_size=len(pieces))[0].save_pretrained(folder)
    with Generator(export_bundle(folder, folder / "bundle", max_output=48), "cpu", threads=1) as generator:
        yield generator


@pytest.mark.parametrize(
    "options",
    [{"drafter": "none"}, {"block_size": 4}, {"do_sample": True, "seed": 1}, {"target_prefix": [9] * 20}],
    ids=["plain", "drafted", "sampled", "prefix"],
)
def test_pieces_join_to_the_text(generator, greedy, options):
    counts = []
    for text in list(greedy)[:6]:
        stream, whole = generator("t5").stream(text, **options), generator("t5").generate(text, **options)
        assert stream.result is None
        pieces = list(stream)
        assert all(pieces)
        assert ("".join(pieces), stream.result.token_ids) == (whole.text, whole.token_ids)
        assert list(stream) == []
        counts.append(len(pieces))
    assert max(counts) > 5


def spelling(ids):
    """Settings that leave the model no choice but to write these distinct tokens, one a step."""
    path = [0, *ids, 1]
    assert len(set(path)) == len(path)
    banned = [[token, other] for token, after in pairwise(path) for other in range(258) if other != after]
    return {"bad_words_ids": banned, "drafter": "none"}


def test_a_character_is_never_split(bytewise):
    text = "añb本c🙂d"
    ids = bytewise.encode(text)[:-1]
    pieces = list(bytewise.stream("x", **spelling(ids)))
    assert "".join(pieces) == text
    assert len(pieces) > 3
    cut = bytewise.stream("x", **spelling(ids), max_new_tokens=5)  # the limit falls inside a character
    assert "".join(cut) == cut.result.text == "añb\N{REPLACEMENT CHARACTER}"


@pytest.mark.parametrize("text", ["abc n't", "abcd 's", "abc .de", "abc def"])
def test_a_space_that_is_tidied_away_is_never_sent(bytewise, text):
    stream = bytewise.stream("x", **spelling(bytewise.encode(text)[:-1]))
    assert "".join(stream) == stream.result.text == bytewise.decode(bytewise.encode(text))


def test_arbitrary_bytes_join_to_the_text(bytewise):
    for seed in range(8):
        stream = bytewise.stream("x", do_sample=True, temperature=50.0, top_k=0, seed=seed)
        assert "".join(stream) == stream.result.text


@pytest.mark.parametrize("how", ["close", "drop"])
def test_an_abandoned_stream_frees_its_slot(fresh, greedy, how):
    watcher = Watcher()
    stream = fresh.stream("ban", drafter=watcher, min_new_tokens=48)
    next(stream)
    steps = len(watcher.steps)
    assert steps < 10, "a stream should not run ahead of its reader"
    if how == "close":
        stream.close()
        assert (list(stream), stream.result) == ([], None)
    else:
        del stream
    assert tiny.ids(fresh.generate(list(greedy))) == list(greedy.values())
    assert len(watcher.steps) == steps


def test_a_stream_keeps_its_generator_open(bundle, greedy):
    text, expected = next(iter(greedy.items()))
    stream = Generator(bundle("t5"), "cpu", threads=1).stream(text)
    gc.collect()
    assert "".join(stream) == stream.result.text
    assert stream.result.token_ids == expected


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (["ban", "ber"], {}, "one text"),
        ("ban", {"num_beams": 2}, "num_beams"),
        ("ban", {"do_sample": True, "num_return_sequences": 2}, "num_return_sequences"),
    ],
)
def test_what_cannot_stream_is_refused_before_the_first_piece(generator, text, options, message):
    with pytest.raises(OptionError, match=message):
        generator("t5").stream(text, **options)


@pytest.mark.parametrize("options", [{"drafter": "none"}, {"block_size": 4}, {"target_prefix": [9] * 20}])
def test_pieces_carry_every_token_and_its_log_probability(generator, greedy, options):
    async def collect(text):
        return [piece async for piece in generator("t5").astream(text, logprobs=True, **options)]

    for text in list(greedy)[:4]:
        whole = generator("t5").generate(text, logprobs=True, **options)
        for pieces in (list(generator("t5").stream(text, logprobs=True, **options)), asyncio.run(collect(text))):
            assert "".join(pieces) == whole.text
            assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids
            assert [value for piece in pieces for value in piece.logprobs] == pytest.approx(whole.logprobs, abs=1e-4)


def test_tasks_share_batches_and_get_what_they_would_alone(fresh, greedy):
    async def streamed(text):
        async with fresh.astream(text, drafter=watcher) as stream:
            assert "".join([piece async for piece in stream]) == stream.result.text
        return stream.result

    async def main():
        ways = (streamed, lambda text: fresh.agenerate(text, drafter=watcher))
        together = asyncio.gather(*(ways[index % 2](text) for index, text in enumerate(greedy)))
        await asyncio.sleep(0.2)  # the event loop runs while a step is held
        go.set()
        return await together, await fresh.agenerate(["", *greedy]), await streamed("")

    go = threading.Event()
    watcher = Watcher(lambda _: go.wait(30))
    singly, listed, blank = asyncio.run(main())
    assert tiny.ids(singly) == tiny.ids(listed[1:]) == list(greedy.values())
    assert blank.text == listed[0].text == ""
    assert max(map(len, watcher.steps)) > len(greedy) / 2


@pytest.mark.parametrize("how", ["agenerate", "astream", "break"])
def test_cancelling_frees_the_rows_within_a_step(fresh, how):
    reached, go = threading.Event(), threading.Event()
    watcher = Watcher(lambda step: step == 6 and (reached.set(), go.wait(30)))
    options = {"drafter": watcher, "block_size": 1, "min_new_tokens": 40}

    async def read():
        async for _ in fresh.astream("ban", **options):
            if how == "break":
                await asyncio.to_thread(reached.wait, 30)
                break

    async def main():
        task = asyncio.create_task(fresh.agenerate("ban", **options) if how == "agenerate" else read())
        await asyncio.to_thread(reached.wait, 30)
        if how != "break":
            task.cancel()
        await asyncio.wait([task])
        go.set()
        return await fresh.agenerate("ber", **options)

    assert len(asyncio.run(main()).token_ids) >= 40
    assert sum(tuple(fresh.encode("ban")) in sources for sources in watcher.steps) == 6


def test_a_failure_and_a_close_reach_the_tasks_that_wait(fresh):
    async def main():
        with pytest.raises(ZeroDivisionError):
            await fresh.agenerate("ban", drafter=Watcher(lambda _: 1 / 0))
        with pytest.raises(ZeroDivisionError):
            await anext(fresh.astream("ban", drafter=Watcher(lambda _: 1 / 0)))
        started = threading.Event()
        slow = Watcher(lambda _: (started.set(), threading.Event().wait(0.05)))
        task = asyncio.create_task(fresh.agenerate("ban", drafter=slow, min_new_tokens=48))
        await asyncio.to_thread(started.wait, 30)
        fresh.close()
        with pytest.raises(SeqdraftError, match="closed"):
            await asyncio.wait_for(task, 30)

    asyncio.run(main())


def test_opening_a_drafter_does_not_hold_up_the_event_loop(bundle, greedy):
    ticked, opened = threading.Event(), []

    class Slow(WatchedEngine):
        def __init__(self, bundle):
            if opened:  # the drafter's
                opened.append(ticked.wait(10))
            super().__init__(bundle)

    async def main():
        asyncio.get_running_loop().call_later(0.05, ticked.set)
        closed, stream = (generator.astream(text, drafter=bundle("t5")) for _ in range(2))
        closed.close()
        assert [piece async for piece in closed] == []
        assert "".join([piece async for piece in stream]) == stream.result.text
        with pytest.raises(OptionError, match="num_beams"):
            await anext(generator.astream(text, num_beams=2))
        return stream.result.token_ids

    text, expected = next(iter(greedy.items()))
    with watched(bundle("t5"), Slow) as generator:
        opened.append(True)
        assert asyncio.run(main()) == expected
    assert opened == [True, True]
