"""bench over devices, batch sizes and numbers of clients, in this process and against a server."""

import json
import re
import shlex
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from seqdraft import Generator, export_bundle
from seqdraft.bundle.folder import Bundle
from seqdraft.evaluation.original import find_checkpoint
from seqdraft.evaluation.peer_ctranslate2 import CTranslate2, converted
from seqdraft.evaluation.peer_transformers import Transformers
from seqdraft.evaluation.report import choose
from seqdraft.evaluation.speech.peer_faster_whisper import FasterWhisper
from seqdraft.evaluation.systems import Machine, send_all
from seqdraft.evaluation.workload import Workload
from tests import tiny
from tests.cli.running import run as plainly
from tests.engines.null_gpu.conftest import on_null_gpu  # noqa: F401
from tests.serving.conftest import hosted, site  # noqa: F401
from tests.speech import whispers
from tests.speech.conftest import whisper, whisper_bundle  # noqa: F401

TEXTS = tiny.sentences(5)


@pytest.fixture
def serve(request):
    return request.getfixturevalue("site")


def test_batch_sizes_trade_latency_for_throughput_within_a_limit(measure, turns, bundle, generator, tmp_path):
    def seconds(_, texts, options):
        """A batch takes 0.3 s and 0.1 s for each input, and drafting halves that."""
        batches = -(-len(texts) // options["batch_size"])
        return (0.3 * batches + 0.1 * len(texts)) * (2 if options["drafter"] == "none" else 1)

    turns.seconds = seconds
    flags = (bundle("t5"), "--peers", "none", "--batch-size", "4,1", "--batch-size", 2)
    out, report, systems = measure(*flags, "--plot", tmp_path / "plot.svg")
    assert list(systems) == [f"{name} (batch {size})" for size in (1, 2, 4) for name in ("greedy", "input")]
    rows = [systems[f"input (batch {size})"] for size in (1, 2, 4)]
    assert [row["latency_ms"]["p99"] for row in rows] == pytest.approx([400, 500, 700])
    assert [row["requests_per_second"] for row in rows] == pytest.approx([5 / 2, 5 / 1.4, 5 / 1.1])
    assert [row["speed_over_greedy"] for row in rows] == pytest.approx([2, 4 / 1.4, 4 / 1.1])
    assert {len(ids) for ids in tiny.ids(generator("t5").generate(TEXTS, max_new_tokens=10))} >= {10}
    assert (rows[2]["first_token_ms"]["p50"], rows[2]["between_tokens_ms"]["p50"]) == pytest.approx((250, 450 / 9))
    assert re.search(r"batch 4 greedy .* input 700 700 700 250 50.0 4.5 ", out)
    assert report["choices"][-1]["name"] == "input (batch 4)"
    assert "Milliseconds at p99" in (tmp_path / "plot.svg").read_text()

    out, report, _ = measure(*flags, "--max-latency", "0.6s")
    assert "Fastest within 600 ms at p99: input (batch 2)" in out
    assert "--batch-size 2" in shlex.join(report["choices"][-1]["command"])
    out, report, _ = measure(*flags, "--max-latency", 100)
    assert "Nothing was within 100 ms at p99. The nearest: input (batch 1)" in out


def test_as_many_requests_are_under_way_as_there_are_clients():
    together, threads = threading.Barrier(3, timeout=30), set()

    def request(text):
        threads.add(threading.get_ident())
        together.wait()
        return text.upper()

    assert send_all(request, "abcdef", 3) == list("ABCDEF")
    assert len(threads) == 3


@pytest.mark.usefixtures("turns")
def test_clients_in_this_process_share_batches_and_the_advice_is_a_server(measure, bundle, generator):
    out, report, systems = measure(bundle("t5"), "--concurrency", "1,4", "--batch-size", 2)
    assert list(systems) == [f"{name} ({setup})" for setup in ("1 client", "4 clients") for name in ("greedy", "input")]
    expected = [result.text for result in generator("t5").generate(TEXTS, max_new_tokens=10)]
    for system in systems.values():
        assert [item["text"] for item in system["outputs"]] == expected
        assert system["requests"] == {1: 5, 4: 20}[system["clients"]]
        assert 0 < system["first_token_ms"]["p50"] < system["latency_ms"]["p99"]
    assert re.match(r"seqdraft serve \S+ --device cpu .*--batch-size 2", shlex.join(report["choices"][-1]["command"]))
    assert "4 clients" in out


def at(server, tmp_path, *flags):
    ran = plainly("bench", "--url", f"127.0.0.1:{server.port}", *flags, "--json", tmp_path / "out.json")
    assert ran.status == 0, ran.err
    assert max(map(len, ran.out.splitlines())) <= 80
    return " ".join(ran.out.split()), json.loads((tmp_path / "out.json").read_text())


def test_a_running_server_is_timed_as_it_is(serve, generator, inputs, tmp_path, monkeypatch):
    monkeypatch.setenv("SEQDRAFT_API_KEY", "sesame")
    server = serve(api_key="sesame")
    flags = ("-i", inputs, "--concurrency", "1,2", "--max-new-tokens", 6, "--prefix", "ban ")
    out, report = at(server, tmp_path, *flags, "--max-latency", "60s", "--plot", tmp_path / "plot.png")
    tokens = sum(map(len, tiny.ids(generator("t5").generate(TEXTS, "ban ", max_new_tokens=6))))
    assert [(row["requests"], row["tokens"]) for row in report["systems"]] == [(5, tokens), (10, 2 * tokens)]
    assert server.metric("seqdraft_requests_total", status="200") == 3 + 5 + 3 + 10  # with those that warm up
    assert all(0 < row["first_token_ms"]["p50"] <= row["latency_ms"]["p50"] for row in report["systems"])
    assert re.search("cpu: .* fp32 on cpu used .* Fastest within 60000 ms at p99: server", out)

    # A stream would be greedy, and so not what this server's clients get.
    (row,) = at(serve({"num_beams": 2}, api_key="sesame"), tmp_path, "tiny", "-i", inputs, "--limit", 4)[1]["systems"]
    assert (row["beams"], row["first_token_ms"]) == (2, None)
    assert row["tokens"] == sum(map(len, tiny.ids(generator("t5").generate(TEXTS[:4], num_beams=2))))


def test_too_many_clients_lose_only_their_own_row(serve, inputs, tmp_path):
    server = serve({"min_new_tokens": 40, "drafter": "none"}, max_queue=2)
    out, report = at(server, tmp_path, "-i", inputs, "--concurrency", "1,8")
    assert re.search(r"server \(8 clients\) did not run. .* 429: The queue is full", out)
    assert report["choices"][0]["name"] == "server (1 client)"


def test_a_speech_server_is_sent_recordings(serve, request, tmp_path):
    talk = whispers.write(tmp_path / "talk.flac", whispers.sound(2, 2))
    with Generator(request.getfixturevalue("whisper_bundle")(), "cpu", threads=1) as model:
        server = serve({"temperature": 0, "max_new_tokens": 6}, model, max_body_bytes=None)
        (row,) = at(server, tmp_path, talk, "--language", "de")[1]["systems"]
        assert (row["requests"], row["tokens"]) == (4, None)
        assert server.metric("seqdraft_requests_total", status="200") == 3 + 4


def test_what_is_wrong_with_a_url_is_named(serve, inputs, monkeypatch):
    monkeypatch.delenv("SEQDRAFT_API_KEY", raising=False)
    url = f"http://127.0.0.1:{serve().port}/v1"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for flags, message in [
            ([], "Name the model"),
            (["--url", "ftp://127.0.0.1"], "--url cannot be"),
            (["--url", f"http://127.0.0.1:{deaf.getsockname()[1]}"], "Check that it runs"),
            (["--url", f"http://127.0.0.1:{serve(api_key='k').port}"], "SEQDRAFT_API_KEY"),
            (["--url", url, "other"], "serves tiny"),
            (["--url", url, "--batch-size", 8], "--batch-size does not apply"),
            (["--url", url, "--drafter", "input"], "--drafter does not apply"),
            (["--url", url, "--prefix", "ban " * 70], "400: Prompt 0"),
        ]:
            ran = plainly("bench", "-i", inputs, *flags)
            assert ran.status
            assert message in ran.err


def test_the_help_lists_only_flags_that_are_taken():
    bench, verify, generate = (plainly(command, "--help").out for command in ("bench", "verify", "generate"))
    for name in ("--do-sample", "--top-k", "--seed", "--target-prefix ", "--stop-strings", "--max-time"):
        assert (name in bench, name in verify, name in generate) == (False, False, True)
    assert ("--accept-top" in bench, "--accept-top" in verify, "--concurrency" in bench) == (True, False, True)


@pytest.mark.null_gpu
@pytest.mark.parametrize("load", [("--batch-size", "1,2", "--peers", "none"), ("--concurrency", "2")])
def test_a_card_is_named_with_its_driver_kernels_and_memory(request, bundle, inputs, tmp_path, load):
    command = [*request.getfixturevalue("on_null_gpu"), "-m", "seqdraft", "bench", bundle("t5"), "-i", inputs, *load]
    command += ["--device", "cuda", "--drafter", "none", "--max-new-tokens", 4, "--json", tmp_path / "out.json"]
    ran = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    report, out = json.loads((tmp_path / "out.json").read_text()), " ".join(ran.stdout.split())
    (card,) = report["devices"]
    assert f"cuda:0: {card['hardware']}, driver {card['driver']}" in out
    for row in (row for row in report["systems"] if row["library"] == "seqdraft"):
        assert f"fp32 on cuda:0 used {row['kernels']}" in out
        assert row["peak_gpu_memory_bytes"] > 0
    assert "--device cuda" in shlex.join(report["choices"][0]["command"])


def test_the_peers_are_put_on_the_same_card_at_the_same_precision(checkpoint, tmp_path, monkeypatch):
    import ctranslate2
    import torch

    path = export_bundle(checkpoint("t5"), tmp_path / "bundle", precision="fp16", max_source=64, max_output=8)
    workload, machine, opened = Workload(Bundle.open(path), TEXTS, {"batch_size": 2}), Machine("cuda:1", 1, 1), []
    source = find_checkpoint(workload.bundle.manifest, None)
    folder = converted(workload, source)

    def note(*arguments, **settings):
        opened.append((*arguments[1:], settings))
        return SimpleNamespace(encode=None, generate_with_fallback=None)

    monkeypatch.setattr(ctranslate2, "Translator", note)
    CTranslate2(workload, machine, folder)
    device, settings = opened.pop()
    assert (device, settings["device_index"], settings["compute_type"]) == ("cuda", 1, "float16")

    monkeypatch.setitem(
        sys.modules, "faster_whisper", SimpleNamespace(WhisperModel=note, BatchedInferencePipeline=None)
    )
    FasterWhisper(folder, "fp16", machine, {}, 8, [])
    assert opened.pop()[:3] == ("cuda", 1, "float16")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.nn.Module, "to", lambda model, device: opened.append((model.dtype, device)) or model)
    Transformers(workload, machine, source)
    assert opened.pop() == (torch.float16, "cuda:1")


def test_a_device_whose_fp32_output_differs_is_not_said_to_keep_it():
    def row(name, speed, same):
        usual = {"library": "seqdraft", "peer": False, "error": None, "beams": 1, "precision": "fp32", "lossy": False}
        return SimpleNamespace(name=name, requests_per_second=speed, identical_to_fp32=same, **usual)

    choices = choose([row("cpu", 1, 1), row("ties", 2, 0.98), row("faulty", 3, 0.5)], 1, lambda _: [])
    assert [(choice.goal, choice.name) for choice in choices] == [("keeps_fp32", "ties"), ("fastest", "faulty")]
