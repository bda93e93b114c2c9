"""The real command on a real Ray instance. Starting one is slow, so these tests share it, and the last stops it."""

import http.client
import json
import math
import os
import runpy
import secrets
import signal
import socket
import sys
import tempfile
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from scripts.check_serving import (
    REPLICA,
    beyond_loopback,
    dataset_with_kill,
    load,
    load_with_kill,
    running,
    started,
    titled,
    wait_until,
)
from seqdraft import SeqdraftError
from seqdraft.serving import generate_dataset
from seqdraft.serving.instance import ENVIRONMENT, existing_ray, sigterm_restored
from tests import tiny
from tests.serving.clients import Site

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")

KEY = "sesame"
TEXTS = tiny.sentences(96, seed=7)


@pytest.fixture(scope="module")
def expected(generator):
    texts = [result.text for result in generator("t5").generate(TEXTS, batch_size=1)]
    assert len(set(texts)) > len(texts) / 2
    return texts


@pytest.fixture(scope="module")
def server(bundle):
    # Ray's socket paths would be too long under pytest's own folder.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))  # a company's proxy, which Ray's own traffic must not go through
        patch.setenv("http_proxy", f"http://127.0.0.1:{dead.getsockname()[1]}")
        patch.delenv("no_proxy", raising=False)
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(16))  # or Ray would keep one in the home folder
        patch.setenv("SEQDRAFT_API_KEY", KEY)
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
        with started(bundle("t5"), "--name", "tiny", "--replicas", "2", "--device", "cpu", "--threads", "1") as server:
            patch.delenv("http_proxy")
            for name, value in ENVIRONMENT.items():  # for this process, when it joins; the server set its own
                patch.setenv(name, value)
            yield server


@pytest.fixture(scope="module")
def address(server):
    (store,) = [process for process in server.process.children() if process.name() == "gcs_server"]
    (port,) = {each.laddr.port for each in store.net_connections() if each.status == psutil.CONN_LISTEN}
    return f"127.0.0.1:{port}"


@pytest.fixture(autouse=True)
def _no_handler_is_left():
    before = signal.getsignal(signal.SIGTERM)
    yield
    assert signal.signal(signal.SIGTERM, before) is before


@pytest.fixture
def client(server):
    with Site(server.port, KEY) as site:
        yield site


def test_the_openai_client_works_through_the_proxy(client, expected):
    assert client.text(TEXTS[0]) == expected[0]
    assert "".join(chunk.choices[0].text for chunk in client.complete(TEXTS[1], stream=True)) == expected[1]
    assert client.ask("/v1/models", headers={})[0] == 401
    assert client.ask("/v1/completions", {"prompt": "ban " * 300_000})[0] == 413


def test_concurrent_answers_are_right_and_one_scrape_counts_every_replicas(server, client, expected):
    assert load(server.url, TEXTS, 16, key=KEY) == expected
    wait_until(lambda: client.metric("seqdraft_requests_total", status="200") >= len(TEXTS))
    assert {sample.labels["replica"] for sample in client.samples("seqdraft_queued")} == {"0", "1"}


def test_a_disconnect_reaches_the_replica(client):
    def leave():
        """The tiny model may finish before a scrape sees it at work, so this is repeated until one is counted."""
        with closing(client.send("/v1/completions", {"prompt": TEXTS[0], "n": 256, "temperature": 1})):
            time.sleep(0.05)
        return client.metric("seqdraft_requests_total", status="499")

    wait_until(leave)
    wait_until(lambda: client.metric("seqdraft_queued") + client.metric("seqdraft_running") == 0)


def test_every_socket_is_on_loopback_and_the_process_that_probes_clouds_never_starts(server):
    assert len(titled(server.process, REPLICA)) == 2
    assert beyond_loopback(server.process) == []
    assert not [process for process in server.process.children() if "dashboard.py" in " ".join(process.cmdline())]


def test_a_killed_replica_comes_back_and_no_request_hangs(server, client, expected):
    answers = load_with_kill(server, TEXTS, 16, KEY)
    wrong = [answer for answer, right in zip(answers, expected, strict=True) if answer != right]
    assert set(wrong) <= {500, 503}
    assert len(wrong) < len(TEXTS) / 2
    # Each replica counts from zero, so both have served once a scrape shows work under both labels.
    wait_until(lambda: min(s.value for s in client.samples("seqdraft_output_tokens_total")) == 0)
    wait_until(
        lambda: (
            load(server.url, TEXTS[:8], 8, key=KEY) == expected[:8]
            and min(s.value for s in client.samples("seqdraft_output_tokens_total")) > 0
        )
    )


def test_ray_data_with_a_worker_killed_gives_the_output_of_one_process(server, address, bundle, expected):
    with existing_ray(address):
        assert dataset_with_kill(server.process, bundle("t5"), TEXTS, device="cpu") == expected


def test_one_block_is_shared_among_the_workers_and_a_batch_that_kills_them_ends_the_job(address, bundle, tmp_path):
    import ray.data

    def die_once_both_work(ids, scores):
        (tmp_path / str(os.getpid())).touch()
        wait_until(lambda: len(list(tmp_path.iterdir())) > 1)
        os._exit(1)

    with existing_ray(address):
        rows = ray.data.from_items([{"text": text} for text in TEXTS], override_num_blocks=1)
        options = {"retries": 0, "do_sample": True, "logits_processor": die_once_both_work}
        with pytest.raises(ray.exceptions.RayActorError):
            generate_dataset(rows, bundle("t5"), workers=2, rows_per_task=8, device="cpu", **options).take_all()


def test_the_ray_data_example_keeps_each_output_with_its_id(address, bundle, expected, tmp_path, monkeypatch):
    rows = [{"id": f"row-{index}", "text": text} for index, text in enumerate(TEXTS[:8])]
    (corpus := tmp_path / "corpus.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    arguments = [bundle("t5"), corpus, tmp_path / "out", "--workers", 1, "--address", address]
    monkeypatch.setattr(sys, "argv", ["ray_data.py", *map(str, arguments)])
    with sigterm_restored():  # the example calls Ray itself
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / "ray_data.py"))
    written = [json.loads(line) for path in (tmp_path / "out").iterdir() for line in path.read_text().splitlines()]
    assert sorted(written, key=lambda row: row["id"]) == [row | {"output": expected[i]} for i, row in enumerate(rows)]


def test_a_cluster_that_cannot_serve_as_asked_is_refused_and_left_alone(server, address, client, bundle, expected):
    from seqdraft.serving.app import ServerConfig
    from seqdraft.serving.deployment import deployed
    from seqdraft.serving.workers import ModelToOpen

    usual = {"host": "127.0.0.1", "port": server.port, "replicas": 1, "gpus": 0}
    refusals = [({"port": 1}, f"--port {server.port}"), ({}, "already serves"), ({"gpus": 1, "replicas": 99}, "GPUs")]
    with existing_ray(address):
        for changes, cause in refusals:
            attempt = deployed(
                ModelToOpen(str(bundle("t5"))), ServerConfig("second", 1, 1, timeout=300), **usual | changes
            )
            with pytest.raises(SeqdraftError, match=cause), attempt:
                pass
    assert client.text(TEXTS[0]) == expected[0]


def test_sigterm_to_every_process_drains_and_leaves_none_behind(server, client):
    def ask(body):
        with suppress(OSError, http.client.HTTPException):
            return client.ask("/v1/completions", {"prompt": TEXTS[0]} | body)[0]

    def signal_all():
        """As systemd does. `timeout` signals the command first, so that hears it twice."""
        for process in (server.process, *server.process.children(recursive=True), server.process):
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        while running(server.process):
            late.add(ask({"max_tokens": 1}))

    # About two seconds' work on this machine: under way at the signal, and well inside the time allowed to drain.
    late, long = set(), {"temperature": 1, "min_new_tokens": 48}
    each = min(timeit.repeat(lambda: ask(long | {"n": 16}), number=1, repeat=3)) / 16
    outputs = min(200, math.ceil(2 / each))
    wait_until(lambda: not client.metric("seqdraft_running"))  # the other replica's figure can be a second old
    with ThreadPoolExecutor(1) as pool:
        under_way = pool.submit(ask, long | {"n": outputs})
        wait_until(lambda: under_way.done() or client.metric("seqdraft_running"))
        assert server.stop(signal_all) == []
    assert (server.process.returncode, under_way.result()) == (0, 200)
    assert {503} <= late <= {200, 503, None}
    assert "Traceback" not in server.log.read_text()
