"""What is settled before a server listens or Ray starts, and the parts of Ray's adapters that need no cluster."""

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
from seqdraft.serving import placement
from seqdraft.serving.cluster import instance
from seqdraft.serving.cluster.data import Generate
from seqdraft.serving.cluster.workers import place
from seqdraft.serving.config import ModelToOpen


class Reached(Exception):
    """Every check passed, and the server would now start."""


@pytest.fixture
def run(monkeypatch, bundle):
    def stop(*_, **__):
        raise Reached

    monkeypatch.delenv(serve.KEY_VARIABLE, raising=False)
    monkeypatch.setattr(serve, "existing_ray", stop)
    monkeypatch.setattr("seqdraft.serving.listener.listen", stop)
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


def test_wrong_flags_fail_before_the_server_listens(run, bundle):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen" in str(run("--port", str(taken.getsockname()[1])))
    assert "CUDA_VISIBLE_DEVICES" in str(run("--device", "cuda:1", "--replicas", "2"))
    assert "a name of its own" in str(run(str(bundle("t5"))))
    assert "one --name for each" in str(run(str(bundle("bart")), "--name", "one"))
    assert "--revision belongs to one" in str(run(str(bundle("bart")), "--revision", "main"))
    assert re.match("For t5.*language", str(run(str(bundle("bart")), "--language", "de")))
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
    assert isinstance(run(), Reached)
    assert "[ray]" in str(run("--address", "unused"))
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "[serve]" in str(run())


def test_neither_the_library_nor_the_command_line_imports_an_extra():
    code = "import sys, seqdraft.cli, seqdraft.serving; seqdraft.cli.application()"
    code += "; sys.exit(bool({'ray', 'starlette', 'uvicorn', 'prometheus_client'} & sys.modules.keys()))"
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
    (model,), resources = place([ModelToOpen(str(bundle("t5")), device)], 2, share)
    assert ((model.device, model.threads), (resources["num_cpus"], resources["num_gpus"])) == (opened, reserved)


@pytest.mark.parametrize(
    ("precision", "device", "share", "opened", "gpus"),
    [
        ("fp32", "auto", None, "auto", ["4", "6"]),
        ("fp32", "cuda", 0.5, "cuda", ["4", "4"]),
        ("fp32", "auto", 0, "cpu", [None, None]),
        ("int8", "auto", None, "cpu", [None, None]),
    ],
)
def test_two_replicas_share_what_this_machine_has(monkeypatch, bundle, precision, device, share, opened, gpus):
    pretend_driver(monkeypatch, True)
    monkeypatch.setattr(placement, "visible_gpus", lambda: ["4", "6"])
    monkeypatch.setattr(placement, "available_cores", lambda: 9)
    models = {"tiny": ModelToOpen(str(bundle("t5", precision)), device)}
    placed = placement.place_replicas(models, 2, share)
    assert [(each.models["tiny"].device, each.models["tiny"].threads) for each in placed] == [(opened, 4)] * 2
    assert [each.gpu for each in placed] == gpus
    with pytest.raises(SeqdraftError, match="2 GPUs, too few"):
        placement.place_replicas(models, 3, 1)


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
    (model,), resources = place([ModelToOpen(str(bundle("t5", precision)))], 2, None)
    assert (model.device, resources["num_gpus"]) == ("cpu", 0)


def test_one_flipped_bit_in_the_weights_stops_the_start(run, bundle, tmp_path):
    weights = shutil.copytree(bundle("t5"), tmp_path / "bundle") / "weights.safetensors"
    weights.write_bytes((data := weights.read_bytes())[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    error = CliRunner().invoke(application(), ["serve", str(weights.parent), "--port", str(port)]).exception
    assert "weights.safetensors does not match its checksum" in str(error)
