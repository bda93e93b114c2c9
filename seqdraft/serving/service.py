"""One Generator as a server sees it: a bounded queue, a health check and an orderly stop."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from seqdraft.errors import OptionError
from seqdraft.extras import require
from seqdraft.generator import Generator, request_of, session_of, speech_request_of
from seqdraft.runtime.model.batch import BATCH_SIZE
from seqdraft.runtime.request.stream import finished
from seqdraft.runtime.scheduler import Job
from seqdraft.runtime.settings.options import FIELDS, resolve
from seqdraft.serving.refusal import Refusal, stopping
from seqdraft.speech.options import RECORDINGS
from seqdraft.speech.recording import RATE

log = logging.getLogger("seqdraft")

PREPARING = 2  # threads that check and tokenise one model's requests

Prepared = TypeVar("Prepared")


class Service(ABC):
    def __init__(self, generator: Generator, options: Mapping[str, Any], max_queue: int) -> None:
        self.generator, self.session = generator, session_of(generator)
        self._options, self._max_queue = options, max_queue
        self._held = 0  # outputs of all the requests that were let in and are not yet answered
        self.jobs: set[Job] = set()
        self.suspect = False  # a request has failed, and nothing has shown since whether the model still works
        self.stopping = False
        self._deadlines: set[asyncio.Future[None]] = set()  # one for each request, which ends it at a stop
        self.task = self.session.bundle.manifest.architecture.task
        # A recording or a document is read and cut up on a thread of its own. The pieces share the loop's batch.
        self.threads = ThreadPoolExecutor(max(BATCH_SIZE, options.get("batch_size") or 0), "seqdraft-reader")
        self._tokenising = ThreadPoolExecutor(PREPARING, "seqdraft-prepare")

    @abstractmethod
    def running(self) -> int: ...

    @abstractmethod
    def queued(self) -> int: ...

    @abstractmethod
    def warm_up(self) -> None:
        """Run every batch size that requests can make. A flag that would fail every request fails here."""

    @abstractmethod
    async def _trial(self) -> None:
        """The least that runs the whole model."""

    def description(self) -> dict[str, Any]:
        """What runs the model, and how it searches unless a request says. `bench --url` reports this."""
        engine, manifest = self.session.engine, self.session.bundle.manifest
        settings = {name: value for name, value in self._options.items() if name in FIELDS and name != "temperature"}
        return {
            "device": engine.device,
            "hardware": engine.hardware,
            "driver": engine.driver_version,
            "kernels": engine.kernels,
            "precision": manifest.precision,
            "num_beams": resolve(manifest, settings).beams.num_beams,
            "speech": self.task == "speech",
        }

    async def prepare(self, function: Callable[..., Prepared], *arguments: Any) -> Prepared:
        """Run on this model's own threads, so that another model's requests never wait behind this one's."""
        return await asyncio.wrap_future(self._tokenising.submit(function, *arguments))

    async def works(self) -> bool:
        """A failure may be one input's or the device's. Only a short trial can tell."""
        if self.suspect:
            try:
                await self._trial()
            except Exception as error:
                log.error("The model has stopped working: %s", error)
                return False
            self.suspect = False
        return True

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, and give those under way this long."""
        self.stopping = True
        asyncio.get_running_loop().call_later(seconds, self._give_up)
        while self._held:
            await asyncio.sleep(0.05)

    @contextmanager
    def place_for(self, outputs: int) -> Iterator[asyncio.Future[None]]:
        """Hold a request's place in the queue. The future is done if the server stops, and will wait no longer."""
        most = self._max_queue
        if self.stopping:
            raise stopping()
        if outputs > most:
            message = f"This request asks for {outputs:,} outputs, and the queue holds {most:,}. Split it."
            raise Refusal(400, "too_many_outputs", message, "prompt")
        if self._held + outputs > most:
            raise Refusal(429, "queue_full", f"The queue is full: it holds {most:,} outputs. Try again shortly.")
        self._held += outputs
        self._deadlines.add(deadline := asyncio.get_running_loop().create_future())
        try:
            yield deadline
        finally:
            self._deadlines.remove(deadline)
            self._held -= outputs

    @contextmanager
    def counting(self, job: Job) -> Iterator[None]:
        """The job is in the metrics for the length of the block, and is then given up if it has not finished."""
        self.jobs.add(job)
        try:
            yield
        finally:
            job.cancelled = True
            self.jobs.remove(job)

    def _give_up(self) -> None:
        for deadline in self._deadlines:
            deadline.cancel()

    def _warm_up(self, usual_rows: int) -> None:
        # Each request is a call of its own, so they are capped together. The loop's own cap is left alone, since an
        # app that mounts the server may give the same Generator larger batches.
        rows = self._options.get("batch_size") or usual_rows
        if rows != BATCH_SIZE or self._options.get("batch_tokens"):
            self.session.limit_rows(rows)
        self.generator.warmup(min(rows, self.session.batch.max_rows), self._options.get("drafter", "auto"))


class TextService(Service):
    def running(self) -> int:
        return sum(len(job.active) for job in self.jobs)

    def queued(self) -> int:
        return sum(len(job.waiting) for job in self.jobs)

    def warm_up(self) -> None:
        self._trial_options()
        self._warm_up(BATCH_SIZE)

    async def _trial(self) -> None:
        options = await asyncio.to_thread(self._trial_options)
        await finished(self.session.dispatcher, request_of(self.generator, ["0"], options | {"max_new_tokens": 1}).job)

    def _trial_options(self) -> dict[str, Any]:
        """The server's, with any language in place of those that are left for each request to name."""
        options, languages = dict(self._options), self.session.text.format.languages
        while True:
            try:
                request_of(self.generator, ["0"], options)
                return options
            except OptionError as error:
                if error.option not in ("src_lang", "tgt_lang") or options.get(error.option) or not languages:
                    raise
                options[error.option] = next(iter(languages))


class SpeechService(Service):
    def running(self) -> int:
        return sum(len(job.active) for job in self.session.scheduler.jobs if not job.over)

    def queued(self) -> int:
        return max(0, self._held - self.running())

    def warm_up(self) -> None:
        require("audio", "Serving speech", "av")
        require("serve", "Serving speech", "python_multipart")
        self._warm_up(RECORDINGS)
        self._trial_window()

    async def _trial(self) -> None:
        await asyncio.to_thread(self._trial_window)

    def _trial_window(self) -> None:
        """Without the silence test, which would spare the model. It loads what the encoder loads on first use."""
        speech_request_of(self.generator, self._options)
        plain = {"temperature": 0, "no_speech_threshold": None, "vad_filter": False, "timestamps": False}
        self.generator.transcribe(np.zeros(RATE, np.float32), **{**self._options, **plain, "max_new_tokens": 1})


def service_for(generator: Generator, options: Mapping[str, Any], max_queue: int) -> Service:
    task = session_of(generator).bundle.manifest.architecture.task
    return (SpeechService if task == "speech" else TextService)(generator, options, max_queue)


async def first_of(*futures: asyncio.Future[Any], timeout: float | None = None) -> None:
    await asyncio.wait(futures, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
