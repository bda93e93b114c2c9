"""Several models behind one application, and that application inside another."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import jsonschema
import openai
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from scripts.check_serving import wait_until
from seqdraft import Generator, OptionError
from seqdraft.serving import asgi_app, audio, listener, parameters
from seqdraft.serving.app import for_named_origins
from seqdraft.serving.config import ServerConfig
from tests import tiny
from tests.serving.test_service import Gate
from tests.speech import whispers
from tests.speech.conftest import whisper, whisper_bundle  # noqa: F401

TEXT = tiny.sentences(1, seed=3)[0]


@pytest.fixture(scope="module")
def models(request, bundle):
    paths = {"tiny": bundle("t5"), "team/bart": bundle("bart"), "ears": request.getfixturevalue("whisper_bundle")()}
    opened = {name: Generator(path, "cpu", threads=1) for name, path in paths.items()}
    yield opened
    for generator in opened.values():
        generator.close()


@pytest.fixture
def talk(tmp_path):
    return whispers.write(tmp_path / "talk.flac", whispers.sound(1.5))


def test_a_request_chooses_its_model_and_each_keeps_its_settings(hosted, models, talk):
    server = hosted(asgi_app(models, defaults={"tiny": {"prefix": "ban "}, "ears": {"temperature": 0}}))
    assert [model.id for model in server.client.models.list()] == list(models)
    assert server.text(TEXT) == models["tiny"].generate(TEXT, "ban ").text
    answer = server.complete(TEXT, model="team/bart")
    assert (answer.model, answer.choices[0].text) == ("team/bart", models["team/bart"].generate(TEXT).text)
    heard = server.client.audio.transcriptions.create(model="", file=talk).text  # only one model hears
    assert heard == models["ears"].transcribe(talk, temperature=0).text
    for model, status, cause in ((None, 400, "'tiny', 'team/bart'"), ("ears", 400, "reads speech"), ("x", 404, "'x'")):
        code, text = server.ask("/v1/completions", {"prompt": TEXT, "model": model})
        assert (code, cause in text) == (status, True)
    with pytest.raises(openai.BadRequestError, match="tiny reads text"):
        server.client.audio.transcriptions.create(model="tiny", file=talk)
    assert server.ask("/v1/completions", {"prompt": "ban " * 300_000, "model": "tiny"})[0] == 413  # not speech's limit
    counted = {(each.labels["model"], each.labels["status"]) for each in server.samples("seqdraft_requests_total")}
    refused = {("", "400"), ("", "404"), ("", "413"), ("ears", "400"), ("tiny", "400")}
    assert counted == {(name, "200") for name in models} | refused


def test_a_model_that_is_busy_and_full_does_not_hold_up_another(hosted, models):
    gate = Gate()
    server = hosted(asgi_app(models, defaults={"tiny": {"drafter": gate, "block_size": 1}}, max_queue=12))
    with ThreadPoolExecutor(12) as pool:
        answers = [pool.submit(server.text, TEXT) for _ in range(12)]
        try:
            wait_until(lambda: server.metric("seqdraft_running") + server.metric("seqdraft_queued") == 12)
            assert server.ask("/v1/completions", {"prompt": TEXT, "model": "tiny"})[0] == 429
            assert server.text(TEXT, model="team/bart") == models["team/bart"].generate(TEXT).text
        finally:
            gate.allow()
    assert len({answer.result() for answer in answers}) == 1


def test_it_can_be_mounted_and_run_under_one_event_loop_after_another(hosted, models):
    outer = Starlette(routes=[Mount("/ai", asgi_app({"tiny": models["tiny"]}, api_key="sesame"))])
    for server in (hosted(outer, "sesame"), hosted(outer, "sesame")):
        _, text = server.ask("/ai/v1/completions", {"prompt": TEXT})
        assert json.loads(text)["choices"][0]["text"] == models["tiny"].generate(TEXT).text
    assert [server.ask(f"/ai/{path}", headers={})[0] for path in ("health", "metrics")] == [200, 401]
    assert json.loads(server.ask("/ai/openapi.json")[1])["servers"] == [{"url": "/ai"}]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"models": {}}, "open Generator"),
        ({"models": {"tiny": "a/path"}}, "open Generator"),
        ({"defaults": {"prefix": "ban "}}, "by model"),
        ({"defaults": {"tiny": {"num_beams": 0}}}, "num_beams"),
        ({"api_key": ""}, "API key"),
        ({"timeout": float("nan")}, "timeout"),
        ({"cors_origins": ["example.com"]}, "scheme and a host"),
        ({"cors_origins": "https://example.com/page"}, "scheme and a host"),
    ],
)
def test_a_wrong_argument_is_named(models, arguments, cause):
    with pytest.raises(OptionError, match=cause):
        asgi_app(**{"models": {"tiny": models["tiny"]}} | arguments)


@pytest.mark.parametrize("origins", [(), ["HTTPS://Example.com:443/, http://other.example"]])
def test_only_the_origins_that_are_named_may_read_answers(hosted, models, origins):
    server = hosted(asgi_app(models["tiny"], api_key="sesame", cors_origins=origins))
    preflight = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-more"}
    for origin in ("https://example.com", "https://example.org"):
        allowed = origin if origins and origin.endswith(".com") else None
        for method, headers in (("OPTIONS", preflight), ("POST", {})):
            connection = server.send("/v1/completions", None, {"origin": origin, **headers}, method)
            response = connection.getresponse()
            assert response.getheader("access-control-allow-origin") == allowed
            assert (response.status == 200) == (method == "OPTIONS" and bool(allowed))
            connection.close()


def test_without_a_key_only_the_origins_that_are_named_may_send_requests(hosted, models):
    server = hosted(for_named_origins(asgi_app(models["tiny"]), ServerConfig(cors_origins="https://example.com")))
    for headers, status in (
        ({}, 200),
        ({"origin": "https://example.com"}, 200),
        ({"origin": "https://a.example"}, 403),
    ):
        assert server.ask("/v1/completions", {"prompt": "ban", "max_tokens": 2}, headers)[0] == status


def test_a_connection_that_sends_no_whole_request_is_closed(hosted, models, monkeypatch):
    monkeypatch.setattr(listener, "FIRST_REQUEST_SECONDS", 0.5)
    server = hosted(asgi_app(models["tiny"]), http=listener.HttpProtocol)
    with closing(server.send("/health")) as used, socket.create_connection(("127.0.0.1", server.port), 20) as silent:
        used.getresponse().read()
        silent.sendall(b"GET /health HTTP/1.1\r\n")
        assert silent.recv(1) == b""
        used.request("GET", "/health")
        assert used.getresponse().status == 200


def test_the_openapi_document_describes_requests_as_they_are_checked(hosted, models):
    server = hosted(asgi_app(models))
    document = json.loads(server.ask("/openapi.json")[1])
    schemas = document["components"]["schemas"]

    def fits(value, content):
        return jsonschema.Draft202012Validator(document | content["application/json"]["schema"]).is_valid(value)

    assert schemas["CompletionRequest"]["properties"].keys() == {*parameters.COMMON, *parameters.COMPLETION}
    assert schemas["AudioRequest"]["properties"].keys() == {"file", *audio.PARAMETERS}
    sources = {"completions": {"prompt": TEXT}, "chat/completions": {"messages": [{"role": "user", "content": TEXT}]}}
    for route, source in sources.items():
        operation = document["paths"][f"/v1/{route}"]["post"]
        for extra in ({}, {"max_tokens": 0}, {"num_beams": 2}, {"num_beams": "2"}, {"stop": None}, {"truncate": 0}):
            status, text = server.ask(f"/v1/{route}", body := {"model": "tiny"} | source | extra)
            assert fits(body, operation["requestBody"]["content"]) == (status == 200)
            assert fits(json.loads(text), operation["responses"]["200" if status == 200 else "default"]["content"])
    assert fits(json.loads(server.ask("/v1/models")[1]), {"application/json": {"schema": schemas["ModelList"]}})


def test_atranscribe_gives_the_same_transcripts_and_stops_when_it_is_cancelled(models, talk):
    ears, sounds = models["ears"], [talk, whispers.sound(3, 1)]
    reached, go_on, steps = threading.Event(), threading.Event(), []

    def hold(ids, scores):
        steps.append(len(ids[0]))
        reached.set()
        go_on.wait(60)
        return scores

    async def main():
        long = asyncio.create_task(ears.atranscribe(whispers.sound(20), "de", logits_processor=hold, drafter="none"))
        await asyncio.to_thread(reached.wait)
        long.cancel()
        await asyncio.wait([long])
        go_on.set()
        return await asyncio.gather(*(ears.atranscribe(sound, "de") for sound in sounds))

    assert [each.text for each in asyncio.run(main())] == [each.text for each in ears.transcribe(sounds, "de")]
    assert len(steps) < 5
