import inspect
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import openai
import pytest

from scripts.check_serving import wait_until
from seqdraft.cues import read_cues
from seqdraft.generator import session_of
from seqdraft.serving.audio import PARAMETERS, SPEAKERS
from tests.speech import whispers
from tests.speech.conftest import whisper, whisper_bundle  # noqa: F401
from tests.watching import engine_of, watched

ROUTE = "/v1/audio/transcriptions"


@pytest.fixture
def model(request):
    with watched(request.getfixturevalue("whisper_bundle")()) as generator:
        yield generator


@pytest.fixture
def server(model, site):
    server = site({"temperature": 0}, model, max_body_bytes=None)
    server.service.warm_up()
    return server


@pytest.fixture
def talk(tmp_path):
    return whispers.write(tmp_path / "talk.flac", whispers.sound(5, 2))


def ask(server, file, **parameters):
    return server.client.audio.transcriptions.create(**{"model": "tiny", "file": file} | parameters)


def test_every_format_has_the_library_transcript(server, model, talk):
    expected = model.transcribe(talk, temperature=0, word_timestamps=True)
    assert ask(server, talk).text == ask(server, talk, response_format="text").strip() == expected.text != ""
    for name in ("srt", "vtt"):
        subtitles = ask(server, talk, response_format=name)
        assert subtitles.startswith("WEBVTT") == (name == "vtt")
        assert " ".join(text for *_, text in read_cues(subtitles)).split() == expected.text.split()
        narrow = ask(server, talk, response_format=name, extra_body={"max_line_width": 4, "max_line_count": 1})
        assert [text.strip() for *_, text in read_cues(narrow)] == expected.text.split()
    full = ask(server, talk, response_format="verbose_json", timestamp_granularities=["word", "segment"])
    assert [(each.start, each.end, each.tokens) for each in full.segments] == whispers.timed(expected)
    words = [(word.text.strip(), word.start, word.end) for each in expected.segments for word in each.words]
    assert [(word.word, word.start, word.end) for word in full.words] == words != []
    assert full.duration == 5
    assert server.metric("seqdraft_requests_total", status="200") == 7


def test_parameters_reach_the_model(server, model, talk):
    texts = [ask(server, talk, language="de", prompt="ban kin").text, ask(server, talk, language="de").text]
    texts.append(server.client.audio.translations.create(model="tiny", file=talk).text)
    options = {"language": "de", "prompt": "ban kin"}, {"language": "de"}, {"task": "translate"}
    assert texts == [model.transcribe(talk, temperature=0, **each).text for each in options]
    assert len(set(texts)) == 3
    sampled = ask(server, talk, temperature=0.5, response_format="verbose_json")
    assert {each.temperature for each in sampled.segments} == {0.5}


def test_a_stream_has_each_segment_and_then_the_whole_text(server, model, talk):
    expected = model.transcribe(talk, temperature=0, logprobs=True)
    *deltas, done = ask(server, talk, stream=True, include=["logprobs"])
    assert len(deltas) == len(expected.segments)
    assert "".join(event.delta for event in deltas).strip() == done.text == expected.text
    for entries in (done.logprobs, ask(server, talk, include=["logprobs"]).logprobs):
        assert "".join(entry.token for entry in entries).strip() == expected.text
        every = [value for each in expected.segments for value in each.logprobs]
        assert all(pytest.approx(entry.logprob, abs=1e-4) in every for entry in entries)


def test_every_parameter_of_the_client_is_known_and_silence_can_be_filtered(server, model, talk, tmp_path):
    for route in (server.client.audio.transcriptions, server.client.audio.translations):
        names = inspect.signature(route.create).parameters.keys()
        assert {name for name in names if not name.startswith("extra_")} <= {"file", "timeout", *PARAMETERS, *SPEAKERS}
    idle = {"metadata": {"team": "a"}, "service_tier": "auto", "user": "u"}
    assert ask(server, talk, languages=["de"], extra_body=idle).text == ask(server, talk, language="de").text
    swell = 1 + np.sin(np.arange(32000) / 1000) / 3  # more than steady noise does, and less than a voice
    hiss = np.random.default_rng(0).normal(0, 1e-3, 32000)
    quiet = whispers.write(tmp_path / "quiet.flac", (swell * hiss).astype(np.float32))
    assert ask(server, quiet).text != "" == model.transcribe(quiet, vad_filter=True).text
    for create in (server.client.audio.transcriptions.create, server.client.audio.translations.create):
        assert create(model="tiny", file=quiet, extra_body={"vad_filter": True}).text == ""
    for strategy in ("auto", {"type": "server_vad"}):
        assert ask(server, quiet, chunking_strategy=strategy).text == ""


def test_keywords_are_hotwords_and_each_segment_has_its_language(server, model, talk):
    expected = model.transcribe(talk, temperature=0, hotwords="ban, kin")
    full = ask(server, talk, keywords=["ban", "kin"], response_format="verbose_json")
    assert full.text == expected.text != ask(server, talk).text
    assert [each.language for each in full.segments] == [each.language for each in expected.segments]


def test_a_damaged_upload_is_transcribed_and_its_loss_is_named_in_every_format(server, model, tmp_path):
    half = whispers.write(tmp_path / "half.wav", whispers.sound(5, 2))
    half.write_bytes((data := half.read_bytes())[: len(data) // 2])
    expected, answer = model.transcribe(half, temperature=0), ask(server, half)
    assert answer.text == expected.text != ""
    assert answer.lost == [stretch._asdict() for stretch in expected.lost] != []
    raw = server.client.audio.transcriptions.with_raw_response.create(model="tiny", file=half, response_format="srt")
    assert [raw.headers["x-seqdraft-warning"]] == answer.warnings


def test_requests_share_batches_and_a_timeout_frees_its_row(server, site, model, talk, request):
    expected, batch, sizes = ask(server, talk).text, session_of(model).batch, []

    def slow_steps(seconds):
        engine_of(model).hooks = [lambda role, _: role in ("verify", "body") and slow_step(seconds)]

    def slow_step(seconds):
        sizes.append(len(batch.rows))
        time.sleep(seconds)

    request.addfinalizer(lambda: engine_of(model).hooks.clear())
    slow_steps(0.004)
    with ThreadPoolExecutor(3) as pool:
        assert [each.text for each in pool.map(lambda _: ask(server, talk), range(3))] == [expected] * 3
    assert max(sizes) > 1

    slow_steps(0.1)
    hasty = site({"drafter": "none"}, model, max_body_bytes=None, timeout=0.3)
    with pytest.raises(openai.APIStatusError, match="408"):
        ask(hasty, talk)
    sizes.clear()
    wait_until(lambda: not hasty.service.running())
    assert len(sizes) <= 2


def test_bad_requests_are_named(server, talk):
    for file, parameters, name in (
        (("notes.mp3", b"not audio"), {}, "file"),
        (("empty.wav", b""), {}, "file"),
        (talk, {"language": "klingon"}, "language"),
        (talk, {"temperature": 7}, "temperature"),
        (talk, {"response_format": "pdf"}, "response_format"),
        (talk, {"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        (talk, {"known_speaker_names": ["Ann"]}, "known_speaker_names"),
        (talk, {"chunking_strategy": {"type": "server_vad", "threshold": 0.9}}, "chunking_strategy"),
        (talk, {"languages": ["de", "klingon"]}, "languages"),
        (talk, {"stream": True, "response_format": "srt"}, "stream"),
        (talk, {"extra_body": {"colour": "red"}}, "colour"),
    ):
        with pytest.raises(openai.BadRequestError) as caught:
            ask(server, file, **parameters)
        assert caught.value.param == name
    for kind in ("application/json", "multipart/form-data", "multipart/form-data; boundary=x"):
        assert server.ask(ROUTE, b"{}", {"content-type": kind})[0] == 400
    assert not server.service.suspect
    server.service.suspect = True
    assert server.ask("/health")[0] == 200


def test_a_large_upload_is_refused_before_it_is_sent(server):
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=20)) as connection:
        headers = {"content-type": "multipart/form-data; boundary=x", "content-length": str((25 << 20) + 1)}
        connection.request("POST", ROUTE, None, headers)
        response = connection.getresponse()
        assert (response.status, b"26,214,400" in response.read()) == (413, True)


def test_each_kind_of_model_refuses_the_other_routes(server, site, talk):
    with pytest.raises(openai.BadRequestError, match="reads speech, not text"):
        server.complete("ban")
    with pytest.raises(openai.BadRequestError, match="reads text, not speech"):
        ask(site(), talk)
