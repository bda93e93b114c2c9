"""A request's paragraphs or pages, whose sentences share the batch with every other request's."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from seqdraft.errors import InputError, OptionError, SeqdraftError
from seqdraft.generator import request_of
from seqdraft.rewriting import Rewrite, rewrite
from seqdraft.runtime.request.stream import finished
from seqdraft.runtime.result import Result
from seqdraft.runtime.scheduler import Job
from seqdraft.runtime.settings.groups import Notice
from seqdraft.serving.protocol import Question
from seqdraft.serving.service import Service


class Rewriting:
    """Parsing runs on a thread, which hands each call of the model back to the event loop."""

    def __init__(self, service: Service, question: Question, options: Mapping[str, Any]) -> None:
        self._service, self._question, self._options = service, question, options
        self._loop, self._over = asyncio.get_running_loop(), False
        self._calls: set[asyncio.Task[Any]] = set()
        self._failure: Exception | None = None  # of the model, which is no fault of the document's
        self.ignored: Sequence[Notice] = ()

    async def run(self) -> list[Rewrite]:
        """Cancelling this frees its rows within a step."""
        try:
            each = range(len(self._question.prompts))
            return await asyncio.gather(
                *(self._loop.run_in_executor(self._service.threads, self._one, i) for i in each)
            )
        finally:
            self._over = True
            for call in self._calls:
                call.cancel()

    def _one(self, index: int) -> Rewrite:
        question, generator = self._question, self._service.generator
        try:
            text = str(question.prompts[index])
            return rewrite(generator, text, **question.document, generate=self._generate, **self._options)
        except OptionError as error:
            raise question.refusal(error) from error
        except SeqdraftError as error:
            raise self._failure or question.refusal(InputError(error.parts, index)) from error

    def _generate(self, texts: Sequence[str], **options: Any) -> list[Result]:
        request = request_of(self._service.generator, texts, options)
        self.ignored = request.settings.ignored
        asyncio.run_coroutine_threadsafe(self._decode(request.job), self._loop).result()
        return request.results()

    async def _decode(self, job: Job) -> None:
        if self._over or (task := asyncio.current_task()) is None:
            raise asyncio.CancelledError
        self._calls.add(task)
        try:
            with self._service.counting(job):
                await finished(self._service.session.dispatcher, job)
        except Exception as error:
            self._failure = error
            raise
