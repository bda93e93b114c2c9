"""Requests that are under way together."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest

from scripts.check_serving import load, wait_until
from seqdraft import Generator, OptionError, SeqdraftError
from seqdraft.generator import session_of
from seqdraft.serving.service import service_for
from tests import tiny
from tests.watching import WatchedEngine, record_runs, watched

TEXTS = tiny.sentences(40, seed=5)
LONG = {"min_new_tokens": 40}


class Gate:
    """A drafter that drafts nothing, and holds each step until the test lets it through."""

    def __init__(self):
        self.batches, self.error = [], None
        self._permits = threading.Semaphore(0)

    def draft(self, rows, block_size):
        self.batches.append(len(rows))
        assert self._permits.acquire(timeout=60)
        if self.error:
            raise self.error
        return [[] for _ in rows]

    def allow(self, steps=100_000):
        self._permits.release(steps)


@pytest.fixture
def gated(site):
    gate = Gate()
    yield gate, lambda **settings: site({"drafter": gate, "block_size": 1, **LONG}, **settings)
    gate.allow()


def held(server):
    return server.metric("seqdraft_running") + server.metric("seqdraft_queued")


def test_relaxed_acceptance_is_marked_in_the_answer(site):
    assert site({"accept_top": 3}).complete(TEXTS[0]).lossy is True
    assert not hasattr(site().complete(TEXTS[0]), "lossy")


def test_sixteen_clients_each_get_the_text_that_they_would_get_alone(site, generator):
    texts = tiny.sentences(100, seed=6)
    alone = [result.text for result in generator("t5").generate(texts, batch_size=1, max_new_tokens=12)]
    assert len(set(alone)) > 50
    assert load(f"http://127.0.0.1:{site({'max_new_tokens': 12}).port}", texts, 16) == alone


def test_requests_share_steps_and_a_full_queue_refuses_only_the_newcomer(gated, generator):
    gate, start = gated
    server = start(max_queue=len(TEXTS))

    def streamed(text):
        return "".join(chunk.choices[0].text for chunk in server.complete(text, stream=True))

    with ThreadPoolExecutor(len(TEXTS)) as pool:
        answers = [pool.submit(streamed if index % 2 else server.text, text) for index, text in enumerate(TEXTS)]
        wait_until(lambda: held(server) == len(TEXTS))
        gate.allow(1)
        wait_until(lambda: len(gate.batches) == 2)
        assert (gate.batches[1], server.metric("seqdraft_running"), server.metric("seqdraft_queued")) == (32, 32, 8)
        with pytest.raises(openai.RateLimitError, match="queue is full") as refused:
            server.complete("ban")
        assert refused.value.response.headers["retry-after"] == "1"
        gate.allow()
    assert [answer.result() for answer in answers] == [r.text for r in generator("t5").generate(TEXTS, **LONG)]
    assert server.complete("ban").choices


def test_a_stream_sends_text_before_the_output_is_over(gated, generator):
    gate, start = gated
    gate.allow(10)
    with start().complete(TEXTS[0], stream=True) as stream:
        first = next(stream).choices[0]
    gate.allow()
    assert first.text
    assert first.finish_reason is None
    assert generator("t5").generate(TEXTS[0], **LONG).text.startswith(first.text)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_its_place_in_the_queue_and_its_slot(gated, generator, stream):
    gate, start = gated
    server = start(max_queue=1)
    leaving = server.send("/v1/completions", {"prompt": TEXTS[0], "stream": stream})
    gate.allow(5)
    wait_until(lambda: len(gate.batches) == 6)
    leaving.close()
    wait_until(lambda: server.metric("seqdraft_requests_total", status="499") == 1)
    gate.allow()
    assert server.text(TEXTS[1]) == (result := generator("t5").generate(TEXTS[1], drafter="none", **LONG)).text
    assert set(gate.batches) == {1}
    assert len(gate.batches) <= 6 + result.steps


def test_a_failure_is_reported_even_within_a_stream_and_the_server_carries_on(gated):
    gate, start = gated
    server = start()
    gate.allow(10)
    stream = server.complete(TEXTS[0], stream=True)
    gate.error = RuntimeError("a detail for the log")
    gate.allow()
    with pytest.raises(openai.APIError, match="Generation failed"):
        list(stream)
    with pytest.raises(openai.InternalServerError) as failed:
        server.complete(TEXTS[0])
    assert "a detail" not in str(failed.value)
    gate.error = None
    assert server.text(TEXTS[0])


def test_health_fails_after_a_fault_only_for_as_long_as_that_lasts(gated):
    gate, start = gated
    gate.allow()
    server, gate.error = start(), RuntimeError("the device has gone")
    assert server.ask("/v1/completions", {"prompt": "ban"})[0] == 500
    assert server.ask("/health")[0] == 503
    gate.error = None
    assert server.ask("/health")[0] == 200


def test_a_body_that_never_ends_runs_out_of_time(site):
    with closing(site(timeout=0.2).send("/v1/completions", b"{", {"content-length": "9"})) as connection:
        assert connection.getresponse().status == 408


def test_a_request_runs_out_of_time_and_is_not_retried(gated):
    server = gated[1](timeout=0.2)
    assert server.ask("/v1/completions", {"prompt": "ban"}, {"x-request-timeout-seconds": "0"})[0] == 408
    assert held(server) == 0
    with pytest.raises(openai.APIStatusError, match="408"):
        server.client.with_options(max_retries=2).completions.create(model="tiny", prompt="ban")
    assert server.metric("seqdraft_requests_total", status="408") == 2, "the client should not have tried again"


def test_a_document_that_runs_out_of_time_frees_its_rows_and_a_failure_is_not_its_fault(gated):
    gate, start = gated
    page = {"prompt": "\n\n".join(TEXTS), "format": "text"}
    server = start(timeout=2)
    assert server.ask("/v1/completions", page)[0] == 408
    wait_until(lambda: gate.batches and not held(server))
    gate.allow()
    assert server.text(TEXTS[0])
    assert max(gate.batches[1:]) == 1 < gate.batches[0]
    gate.error = SeqdraftError("The device is lost.")
    assert server.ask("/v1/completions", page)[0] == 500


@pytest.mark.parametrize("in_time", [True, False])
def test_a_drain_answers_what_is_under_way_and_tells_the_rest_to_retry(gated, in_time):
    gate, start = gated
    server = start()
    service, loops = server.service, []

    async def note_loop(reply):
        loops.append(asyncio.get_running_loop())
        await reply.json({})

    server.application._routes["/loop"] = ("GET", note_loop)
    server.ask("/loop")
    with ThreadPoolExecutor(1) as pool:
        under_way = pool.submit(server.ask, "/v1/completions", {"prompt": "ban"})
        wait_until(lambda: gate.batches)
        drain = asyncio.run_coroutine_threadsafe(service.drain(60 if in_time else 0.1), loops[0])
        wait_until(lambda: service.stopping)
        assert server.ask("/v1/completions", {"prompt": "ber"})[0] == server.ask("/health")[0] == 503
        if in_time:
            assert not drain.done()
            gate.allow()
        assert under_way.result()[0] == (200 if in_time else 503)
        drain.result(60)


@pytest.mark.parametrize(
    ("options", "rows"), [({}, 32), ({"batch_size": 4}, 4), ({"batch_size": 2, "num_beams": 3}, 2)]
)
def test_the_warm_up_covers_every_batch_that_requests_can_make(bundle, options, rows):
    class Bucketed(WatchedEngine):
        """As on a GPU, each size of batch is to be run ahead of time."""

        def buckets(self, axis, most):
            return list(range(1, most + 1)) if axis == "batch" else super().buckets(axis, most)

    with watched(bundle("t5"), Bucketed) as ours:
        runs = record_runs(ours)
        service_for(ours, options, 64).warm_up()
        sizes = [tensors["starts"].shape[0] for _, tensors in runs if "starts" in tensors]
        assert max(sizes) == rows == min(32, session_of(ours).batch.max_rows)


def test_only_the_languages_may_be_left_to_each_request(bundle):
    with Generator(bundle("m2m100"), "cpu", threads=1) as ours:
        service_for(ours, {}, 1).warm_up()
        for wrong in ({"tgt_lang": "Klingon"}, {"max_new_tokens": 49}):
            with pytest.raises(OptionError, match=next(iter(wrong))):
                service_for(ours, wrong, 1).warm_up()
