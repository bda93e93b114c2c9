"""Timing a running server through OpenAI's API, as its clients see it."""

import json
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from seqdraft.errors import OptionError, SeqdraftError
from seqdraft.evaluation.bench import WARM_UP, Entry
from seqdraft.evaluation.systems import Machine, SystemOutput, Timing, first_arrival, passes_for, send_all
from seqdraft.evaluation.workers import Turn

TIMEOUT = 600  # seconds without a byte from the server


class Overloaded(SeqdraftError):
    """The server turned a request away, or ran out of time for it."""


class Server:
    """Opening one asks it for its model. It is contacted directly: a proxy would be timed too."""

    def __init__(self, url: str, key: str | None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._kind = {"http": HTTPConnection, "https": HTTPSConnection}[parts.scheme]
            self._host, self._port = parts.hostname or "", parts.port
        except (KeyError, ValueError):
            self._host = ""
        if not self._host:
            raise OptionError(f"--url cannot be {url!r}. Give the server's address, as http://localhost:8000/v1.")
        self._base = parts.path.rstrip("/").removesuffix("/v1") + "/v1"
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{self._base}"
        self._headers = {"authorization": f"Bearer {key}"} if key else {}
        with self._request("/models") as response:
            self._cards = {card["id"]: card for card in json.load(response)["data"]}
            self.model: str = next(iter(self._cards), "")

    @property
    def about(self) -> dict[str, Any]:
        """How the chosen model runs. Other servers do not say."""
        return dict(self._cards.get(self.model, {}).get("seqdraft", {}))

    def serves(self, model: str) -> bool:
        return not self._cards.keys().isdisjoint({model, Path(model).resolve().name})

    def choose(self, model: str | None) -> None:
        """By its name, or by the folder that it was named after. A server with one model needs neither."""
        wanted = self._cards if model is None else {model, Path(model).resolve().name}
        if len(names := [name for name in wanted if name in self._cards]) != 1:
            raise OptionError(f"{self.url} serves {', '.join(self._cards) or 'nothing'}. Name one of its models.")
        self.model = names[0]

    def complete(self, text: str, options: Mapping[str, Any], stream: bool) -> SystemOutput:
        body = {"model": self.model, "prompt": text, **options}
        body |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        answers: list[dict[str, Any]] = []

        def pieces(response: HTTPResponse) -> Iterator[str]:
            for answer in _events(response) if stream else [json.load(response)]:
                answers.append(answer)
                yield from (choice["text"] for choice in answer["choices"])

        started = time.perf_counter()
        with self._request("/completions", json.dumps(body).encode(), "application/json") as response:
            first = first_arrival(pieces(response), started)
            tokens = (answers[-1].get("usage") or {}).get("completion_tokens")
        written = "".join(choice["text"] for answer in answers for choice in answer["choices"])
        return SystemOutput(
            written, [], timing=Timing(time.perf_counter() - started, first if stream else None, tokens)
        )

    def transcribe(self, path: str, options: Mapping[str, Any]) -> SystemOutput:
        boundary, fields = uuid.uuid4().hex, {"model": self.model, **options}
        route = "/audio/translations" if fields.pop("task", None) == "translate" else "/audio/transcriptions"
        parts = [(f'name="{name}"', str(value).encode()) for name, value in fields.items()]
        parts.append(('name="file"; filename="audio"', Path(path).read_bytes()))
        body = b"".join(
            f"--{boundary}\r\nContent-Disposition: form-data; {head}\r\n\r\n".encode() + data + b"\r\n"
            for head, data in parts
        )
        kind, started = f"multipart/form-data; boundary={boundary}", time.perf_counter()
        with self._request(route, body + f"--{boundary}--\r\n".encode(), kind) as response:
            text = json.load(response)["text"]
        return SystemOutput(text, [], timing=Timing(time.perf_counter() - started, None, None))

    @contextmanager
    def _request(self, path: str, body: bytes | None = None, kind: str | None = None) -> Iterator[HTTPResponse]:
        headers = self._headers | ({"content-type": kind} if kind else {})
        try:
            with closing(self._kind(self._host, self._port, timeout=TIMEOUT)) as connection:
                connection.request("GET" if body is None else "POST", self._base + path, body, headers)
                if (response := connection.getresponse()).status != 200:
                    advice = " bench reads it from SEQDRAFT_API_KEY." * (response.status == 401)
                    message = f"{self.url} answered {response.status}: {_reason(response.read())}{advice}"
                    raise (Overloaded if response.status in (408, 429, 503) else SeqdraftError)(message)
                yield response
        except (OSError, HTTPException) as error:
            raise SeqdraftError(f"Could not get an answer from {self.url}: {error}. Check that it runs.") from error
        except (ValueError, LookupError, TypeError) as error:
            raise SeqdraftError(f"{self.url}{path} does not answer as OpenAI's API does. Check --url.") from error


def measure(
    server: Server,
    texts: Sequence[str],
    options: Mapping[str, Any],
    counts: Sequence[int],
    repeats: int | None,
    advance: Callable[[], None] = lambda: None,
) -> list[Entry]:
    """A row for each number of clients. Text is streamed, unless that would take away the server's beams."""
    about = server.about
    beams = about.get("num_beams", 1) if (asked := options.get("num_beams")) in (None, "checkpoint") else asked

    def request(text: str) -> SystemOutput:
        return server.transcribe(text, options) if about.get("speech") else server.complete(text, options, beams == 1)

    machine = Machine(about.get("device", server.url), 0, None, about.get("hardware"), about.get("driver"))
    entries: list[Entry] = []
    for clients in counts:
        entry = Entry("server", "server", about.get("precision", ""), machine, None, clients, beams=beams)
        entry.kernels = about.get("kernels")
        try:
            send_all(request, list(islice(cycle(texts), max(WARM_UP, clients))), clients)
            started = time.perf_counter()
            outputs = send_all(request, list(texts) * (repeats or passes_for(clients, len(texts))), clients)
            entry.turns = [Turn(time.perf_counter() - started, outputs, {}, None, True)]
        except Overloaded as error:
            if not entries:
                raise
            entry.error = str(error)
        entries.append(entry)
        advance()
    return entries


def _events(response: HTTPResponse) -> Iterator[dict[str, Any]]:
    for line in (line.removeprefix(b"data:").strip() for line in response if line.startswith(b"data:")):
        if line == b"[DONE]":
            return
        if "error" in (event := json.loads(line)):
            late = event["error"].get("code") == "timeout"
            raise (Overloaded if late else SeqdraftError)(f"A stream failed: {_reason(line)}")
        yield event
    raise Overloaded("A stream was cut off before its end. Look at the server's log and its --timeout.")


def _reason(body: bytes) -> str:
    """A proxy may answer in plain text."""
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return " ".join(body.decode(errors="replace").split())[:200]
