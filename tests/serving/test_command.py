"""The real command, as one process and with replicas."""

import http.client
import select
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest

from scripts.check_serving import beyond_loopback, listening, load, replicas_of, running, started, wait_until
from tests import tiny
from tests.serving.clients import Site
from tests.speech import whispers
from tests.speech.conftest import listener, whisper, whisper_bundle  # noqa: F401

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="They stop the server with POSIX signals.")

KEY = "sesame"
TEXTS = tiny.sentences(48, seed=7)
LONG = {"prompt": TEXTS[0], "temperature": 1, "min_new_tokens": 48, "n": 256, "frequency_penalty": 1}
FLAGS = ("--device", "cpu", "--threads", "1", "--api-key", KEY)


@pytest.fixture(scope="module", autouse=True)
def _this_checkout():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
        yield


def stop_with_work_under_way(server, site):
    """Signal every process, as systemd does. `timeout` signals the command first, so that hears it twice."""

    def ask(body):
        with suppress(OSError, http.client.HTTPException):
            return site.ask("/v1/completions", body)[0]

    def signal_all():
        for process in (server.process, *server.process.children(recursive=True), server.process):
            process.terminate()
        while running(server.process):
            late.add(ask({"prompt": "ban", "max_tokens": 1}))

    late = set()
    with ThreadPoolExecutor(1) as pool:
        under_way = pool.submit(ask, LONG | {"n": 128})
        wait_until(lambda: under_way.done() or site.metric("seqdraft_running"), pause=0)
        assert server.stop(signal_all) == []
    assert (server.process.returncode, under_way.result()) == (0, 200)
    assert {503} <= late <= {200, 503, None}
    assert "Traceback" not in server.log.read_text()


def test_one_process_serves_text_and_speech_each_with_the_flags_that_suit_it(request, bundle, generator, tmp_path):
    speech, talk = request.getfixturevalue("whisper_bundle")(), whispers.write(tmp_path / "a.flac", whispers.sound(1.5))
    flags = ("--name", "tiny", "--name", "ears", "--prefix", "ban ", "--language", "de", "--temperature", "0")
    with started(bundle("t5"), speech, *flags, *FLAGS) as server, Site(server.port, KEY) as site:
        assert (server.process.children(), listening(server.process)) == ([], [server.port])
        assert load(server.url, TEXTS, 16, key=KEY) == [each.text for each in generator("t5").generate(TEXTS, "ban ")]
        heard = request.getfixturevalue("listener")().transcribe(talk, "de", temperature=0).text
        assert site.client.audio.transcriptions.create(model="ears", file=talk).text == heard
        stop_with_work_under_way(server, site)


def test_one_process_exits_when_its_model_stops_working(bundle, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "from seqdraft.runtime.scheduler import Scheduler\n"
        "def step(self): raise RuntimeError('device lost')\nScheduler.step = step\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with started(bundle("t5"), "--name", "tiny", *FLAGS) as server, Site(server.port, KEY) as site:
        assert site.ask("/v1/completions", {"prompt": "ban"})[0] == 500
        assert server.process.wait(60) == 1
        assert "seqdraft: tiny has stopped working" in server.log.read_text()


def test_replicas_share_the_work_and_one_that_dies_is_replaced(bundle, generator):
    expected = [result.text for result in generator("t5").generate(TEXTS)]

    def written():
        return {each.labels["replica"]: each.value for each in site.samples("seqdraft_output_tokens_total")}

    flags = ("--name", "tiny", "--replicas", "2", *FLAGS)
    with started(bundle("t5"), *flags) as server, Site(server.port, KEY) as site:
        assert (listening(server.process), beyond_loopback(server.process)) == ([server.port], [])
        assert load(server.url, TEXTS, 16, key=KEY) == expected
        assert min(written()["0"], written()["1"]) > 0
        assert "".join(chunk.choices[0].text for chunk in site.complete(TEXTS[1], stream=True)) == expected[1]
        assert site.ask("/v1/models", headers={})[0] == 401
        assert site.ask("/v1/completions", {"prompt": "ban " * 300_000})[0] == 413

        with closing(site.send("/v1/completions", LONG)):
            wait_until(lambda: site.metric("seqdraft_running"), pause=0)
        wait_until(lambda: site.metric("seqdraft_requests_total", status="499") == 1)

        first, second = replicas_of(server.process)
        first.send_signal(signal.SIGSTOP)  # so that the requests that it is given are certain to be lost
        requests = [site.send("/v1/completions", {"prompt": TEXTS[0], "n": 16, "temperature": 1}) for _ in range(2)]
        wait_until(lambda: select.select([each.sock for each in requests], [], [], 0)[0])
        first.kill()
        assert sorted(each.getresponse().status for each in requests) == [200, 500]
        assert load(server.url, TEXTS[:8], 4, key=KEY) == expected[:8]
        wait_until(lambda: len(written()) == 2)
        assert second in replicas_of(server.process)
        stop_with_work_under_way(server, site)
