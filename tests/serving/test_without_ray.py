"""What is settled before Ray starts, and the parts of the adapters that need none."""

import asyncio
import ctypes
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pyarrow
import pytest
from typer.testing import CliRunner

from seqdraft import SeqdraftError
from seqdraft.cli import application, serve
from seqdraft.serving import instance, proxy
from seqdraft.serving.data import Generate
from seqdraft.serving.workers import ModelToOpen, place


class Reached(Exception):
    """Every check passed, and Ray would now start."""


@pytest.fixture
def run(monkeypatch, bundle):
    def stop(*_, **__):
        raise Reached

    monkeypatch.delenv(serve.KEY_VARIABLE, raising=False)
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Ray reads it on import, and later tests join one
    monkeypatch.setattr("ray.init", stop)
    return lambda *flags: CliRunner().invoke(application(), ["serve", str(bundle("t5")), *flags]).exception


def pretend_driver(monkeypatch, installed):
    """NVIDIA's driver loads or does not, whatever this machine has."""
    load = ctypes.CDLL

    def library(name, *arguments, **options):
        if name not in ("libcuda.so.1", "nvcuda.dll"):
            return load(name, *arguments, **options)
        if not installed:
            raise OSError(name)

    monkeypatch.setattr(ctypes, "CDLL", library)


def test_wrong_flags_fail_before_ray_starts(run):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        assert "Cannot listen" in str(run("--port", str(taken.getsockname()[1])))
    assert "CUDA_VISIBLE_DEVICES" in str(run("--device", "cuda:1"))
    assert "API key" in str(run("--api-key", ""))


@pytest.fixture
def unbound(monkeypatch):
    """Whatever the command decides, it stops before it opens a socket."""

    def stop(*_, **__):
        raise Reached

    monkeypatch.setattr(socket, "create_server", stop)


@pytest.mark.usefixtures("unbound")
@pytest.mark.parametrize("cluster", [[], ["--address", "unused"]])
def test_listening_beyond_loopback_needs_a_key_or_a_flag(run, monkeypatch, cluster):
    for host in ("127.0.0.1", "::1", "localhost"):
        assert isinstance(run("--host", host, *cluster), Reached)
    for host in ("0.0.0.0", "::", "", "192.0.2.1", "server.invalid"):
        assert re.search("SEQDRAFT_API_KEY.*--allow-no-key", str(run("--host", host, *cluster)))
        for consent in (["--api-key", "k"], ["--allow-no-key"]):
            assert isinstance(run("--host", host, *cluster, *consent), Reached)
    monkeypatch.setenv(serve.KEY_VARIABLE, "k")
    assert isinstance(run("--host", "0.0.0.0", *cluster), Reached)


@pytest.mark.usefixtures("unbound")
@pytest.mark.parametrize("image", ["cpu", "gpu"])
def test_a_container_does_not_start_without_a_key(run, image):
    recipe = (Path(__file__).parents[2] / f"docker/{image}.Dockerfile").read_text()
    _, _, *flags = json.loads(recipe.rpartition("ENTRYPOINT")[2])
    assert serve.KEY_VARIABLE in str(run(*flags))


def test_a_missing_extra_is_named(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "[serve]" in str(run())


def test_neither_the_library_nor_the_command_line_imports_ray():
    code = "import sys, seqdraft.cli, seqdraft.serving; seqdraft.cli.application(); sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("cluster", "device", "share", "opened", "reserved"),
    [
        ({"CPU": 8, instance.PRIVATE: 1}, "auto", None, ("cpu", 4), (0, 0)),
        ({"CPU": 8, "GPU": 2, instance.PRIVATE: 1}, "auto", None, ("auto", 4), (0, 1)),
        ({"CPU": 8, "GPU": 1}, "tensorrt", 0.5, ("tensorrt", 1), (1, 0.5)),
        ({"CPU": 8, "GPU": 2}, "cpu", None, ("cpu", 1), (1, 0)),
    ],
)
def test_two_workers_share_what_ray_has(monkeypatch, bundle, cluster, device, share, opened, reserved):
    monkeypatch.setitem(sys.modules, "ray", type("Ray", (), {"cluster_resources": lambda: cluster}))
    pretend_driver(monkeypatch, True)
    model, resources = place(ModelToOpen(str(bundle("t5")), device), 2, share)
    assert ((model.device, model.threads), (resources["num_cpus"], resources["num_gpus"])) == (opened, reserved)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"id": ["a", "b"], "text": ["ban", " ".join(["ban"] * 99)]}, "row with id 'b': it has 100 tokens"),
        ({"id": [7, 8], "text": ["ban", None]}, "row with id 8: its text is None"),
        ({"text": [5, 6]}, "row with text 5"),
        ({"body": ["ban"]}, "no column 'text'.*body"),
        ({"text": ["ban"], "output": ["kept"]}, "already has a column 'output'"),
    ],
)
def test_a_worker_names_the_row_or_column_that_it_cannot_use(bundle, columns, cause):
    worker = Generate(ModelToOpen(str(bundle("t5")), "cpu", threads=1), "text", "output", {})
    with pytest.raises(SeqdraftError, match=cause):
        worker(pyarrow.table(columns))


def test_a_ray_that_cannot_start_is_one_message_and_leaves_no_handler(monkeypatch):
    def fail(*_, **__):
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        raise Exception("The current node timed out during startup.")

    before = signal.getsignal(signal.SIGTERM)
    with monkeypatch.context() as patch:
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Ray reads it on import, and later tests join one
        patch.setattr("ray.init", fail)
        with pytest.raises(SeqdraftError, match="could not start: The current node"), instance.private_ray():
            pass
    assert signal.getsignal(signal.SIGTERM) is before


@pytest.mark.parametrize(("precision", "nvidia"), [("fp32", False), ("int8", True)])
def test_a_gpu_that_the_model_cannot_use_is_not_asked_for(monkeypatch, bundle, precision, nvidia):
    cluster = {"CPU": 8, "GPU": 1, instance.PRIVATE: 1}
    monkeypatch.setitem(sys.modules, "ray", type("Ray", (), {"cluster_resources": lambda: cluster}))
    pretend_driver(monkeypatch, nvidia)
    model, resources = place(ModelToOpen(str(bundle("t5", precision))), 2, None)
    assert (model.device, resources["num_gpus"]) == ("cpu", 0)


def test_one_flipped_bit_in_the_weights_stops_the_start(run, bundle, tmp_path):
    weights = shutil.copytree(bundle("t5"), tmp_path / "bundle") / "weights.safetensors"
    weights.write_bytes((data := weights.read_bytes())[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    error = CliRunner().invoke(application(), ["serve", str(weights.parent), "--port", str(port)]).exception
    assert "weights.safetensors does not match its checksum" in str(error)


def test_the_proxy_keeps_little_of_a_large_body_and_no_header_that_lifts_a_limit():
    messages = [{"type": "http.request", "body": b"x" * 60, "more_body": True}] * 9 + [{"type": "http.disconnect"}]
    seen = []

    async def receive():
        return messages.pop(0)

    async def buffer(scope, receive, send):
        seen.append(scope["headers"])
        while (message := await receive())["type"] == "http.request":
            seen.append(len(message["body"]))

    headers = [(b"host", b"here"), (b"x-request-timeout-seconds", b"0")]
    asyncio.run(proxy.Limits(buffer, 100)({"type": "http", "headers": headers}, receive, None))
    assert seen == [headers[:1], 60, 60]


def test_the_proxys_own_timeout_is_not_to_be_retried():
    sent = []

    async def send(message):
        sent.append(message)

    async def late(scope, receive, send):
        await send({"type": "http.response.start", "status": 408, "headers": [[b"content-type", b"text/plain"]]})

    asyncio.run(proxy.Limits(late, 100)({"type": "http"}, None, send))
    assert (b"x-should-retry", b"false") in sent[0]["headers"]
