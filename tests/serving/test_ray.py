"""What needs a real Ray instance. Starting one is slow, so these tests share it."""

import json
import os
import runpy
import secrets
import socket
import tempfile
from contextlib import nullcontext
from pathlib import Path

import huggingface_hub
import psutil
import pytest

from scripts.check_serving import beyond_loopback, dataset_with_kill, load, started, wait_until
from seqdraft import SeqdraftError
from seqdraft.serving import generate_dataset, private_ray
from seqdraft.serving.config import ModelToOpen, ServerConfig
from tests import tiny
from tests.serving.clients import Site

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")

KEY = "sesame"
TEXTS = tiny.sentences(96, seed=7)


@pytest.fixture(scope="module")
def expected(generator):
    texts = [result.text for result in generator("t5").generate(TEXTS, batch_size=1)]
    assert len(set(texts)) > len(texts) / 2
    return texts


@pytest.fixture(scope="module", autouse=True)
def address():
    # Ray's socket paths would be too long under pytest's own folder.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))  # a company's proxy, which Ray's own traffic must not go through
        patch.setenv("http_proxy", f"http://127.0.0.1:{dead.getsockname()[1]}")
        patch.delenv("no_proxy", raising=False)
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(16))  # or Ray would keep one in the home folder
        patch.setenv("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "60")  # or a busy machine's proxy is killed as it loads
        patch.setenv("PYTHONPATH", str(ROOT))
        with private_ray():
            import ray

            yield ray.get_runtime_context().gcs_address


def test_a_worker_that_is_killed_changes_no_output(bundle, expected):
    assert dataset_with_kill(psutil.Process(), bundle("t5"), TEXTS, device="cpu") == expected


def test_one_block_is_shared_among_the_workers_and_a_batch_that_kills_them_ends_the_job(bundle, tmp_path):
    import ray.data

    def die_once_both_work(ids, scores):
        (tmp_path / str(os.getpid())).touch()
        wait_until(lambda: len(list(tmp_path.iterdir())) > 1)
        os._exit(1)

    rows = ray.data.from_items([{"text": text} for text in TEXTS], override_num_blocks=1)
    options = {"retries": 0, "do_sample": True, "logits_processor": die_once_both_work}
    with pytest.raises(ray.exceptions.RayActorError):
        generate_dataset(rows, bundle("t5"), workers=2, rows_per_task=8, device="cpu", **options).take_all()


def test_the_example_keeps_each_output_with_its_id(bundle, expected, tmp_path, monkeypatch):
    rows = [{"id": f"row-{index}", "text": text} for index, text in enumerate(TEXTS[:8])]
    (corpus := tmp_path / "corpus.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    monkeypatch.setattr(
        "sys.argv", ["ray_data.py", *map(str, (bundle("t5"), corpus, tmp_path / "out", "--workers", 1))]
    )
    monkeypatch.setattr("seqdraft.serving.private_ray", nullcontext)  # this one runs already
    runpy.run_path(str(ROOT / "examples" / "ray_data.py"))
    written = [json.loads(line) for path in (tmp_path / "out").iterdir() for line in path.read_text().splitlines()]
    assert sorted(written, key=lambda row: row["id"]) == [row | {"output": expected[i]} for i, row in enumerate(rows)]


def test_the_command_serves_on_a_cluster_that_stays_private(address, bundle, generator, expected):
    from seqdraft.serving.cluster.deployment import deployed

    flags = ("--name", "tiny", "--name", "other", "--replicas", "2", "--device", "cpu", "--api-key", KEY)
    with started(bundle("t5"), bundle("bart"), *flags, "--address", address) as server, Site(server.port, KEY) as site:
        assert load(server.url, TEXTS, 16, key=KEY, model="tiny") == expected
        assert "".join(chunk.choices[0].text for chunk in site.complete(TEXTS[1], stream=True)) == expected[1]
        assert site.text(TEXTS[0], model="other") == generator("bart").generate(TEXTS[0]).text
        wait_until(lambda: site.metric("seqdraft_requests_total", status="200", model="tiny") > len(TEXTS))
        assert {sample.labels["replica"] for sample in site.samples("seqdraft_queued")} == {"0", "1"}

        huggingface_hub.close_session()  # an earlier test in this process may have downloaded a model
        assert beyond_loopback(psutil.Process()) == []
        assert not [each for each in psutil.Process().children() if "dashboard.py" in " ".join(each.cmdline())]

        usual = {"host": "127.0.0.1", "port": server.port, "replicas": 1, "gpus": 0}
        wrong = [({"port": 1}, f"--port {server.port}"), ({}, "already serves"), ({"gpus": 1, "replicas": 99}, "GPUs")]
        for changes, cause in wrong:
            attempt = deployed({"second": ModelToOpen(str(bundle("t5")))}, {}, ServerConfig(), **usual | changes)
            with pytest.raises(SeqdraftError, match=cause), attempt:
                pass
        assert site.text(TEXTS[0]) == expected[0]
        assert (server.stop(), server.process.returncode) == ([], 0)
