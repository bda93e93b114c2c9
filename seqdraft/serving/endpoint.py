"""One model's answers to the requests that were routed to it."""

import asyncio
import ctypes
import platform
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect

from seqdraft.errors import InputError, OptionError
from seqdraft.generator import Generator, request_of, session_of
from seqdraft.runtime.request.stream import AsyncStream, PieceCutter, finished
from seqdraft.runtime.request.text import TextRequest
from seqdraft.serving.answers import DocumentAnswer, TextAnswer, outputs
from seqdraft.serving.audio import AudioQuestion
from seqdraft.serving.audio_answers import AudioAnswer
from seqdraft.serving.config import ModelToOpen, ServerConfig
from seqdraft.serving.documents import Rewriting
from seqdraft.serving.logprobs import Logprobs
from seqdraft.serving.metrics import Metrics
from seqdraft.serving.protocol import Question
from seqdraft.serving.refusal import stopping, too_late
from seqdraft.serving.reply import Reply
from seqdraft.serving.service import first_of, service_for
from seqdraft.speech.options import FOR_EACH, SpeechOptions
from seqdraft.speech.transcript import Segment

M_ARENA_MAX = -8  # from glibc's malloc.h
# Of the server's flags, those that a model passes over if another model that is served can use them.
ONLY_FOR = {
    "text": {"prefix", "truncate", "src_lang", "tgt_lang", "forced_decoder_ids", "decoder_start_token_id"},
    "speech": {*SpeechOptions.__struct_fields__, *FOR_EACH} - {"temperature", "target_prefix", "guess"},
}


class Endpoint:
    """`name` is what clients call the model. `options` are for `generate`, unless a request says otherwise."""

    def __init__(self, name: str, generator: Generator, options: Mapping[str, Any], config: ServerConfig) -> None:
        self.name, self._options, self._timeout = name, options, config.timeout
        self.service = service = service_for(generator, options, config.max_queue)
        self.card: dict[str, Any] = {"id": name, "object": "model", "created": int(time.time())}
        self.card |= {"owned_by": "seqdraft", "seqdraft": service.description()}
        self.metrics = Metrics(service.running, service.queued)

    async def complete(self, question: Question, reply: Reply) -> None:
        await self._attend(question.outputs, partial(self._answer, question), reply)

    async def transcribe(self, question: AudioQuestion, reply: Reply) -> None:
        await self._attend(1, partial(self._transcribe, question), reply)

    async def _attend(self, outputs: int, answer: Callable[[Reply], Awaitable[None]], reply: Reply) -> None:
        """Answer, unless the queue is full, or the client leaves, or time runs out."""
        with self.service.place_for(outputs) as stopped:
            # The body has been read, so the only message still to come is that the client has left.
            answered, left = asyncio.ensure_future(answer(reply)), asyncio.ensure_future(reply.request.receive())
            try:
                await first_of(answered, left, stopped, timeout=reply.seconds_left())
                if left.done() and reply.ending:  # the end of the response also ends the connection's messages
                    await first_of(answered, stopped, timeout=reply.seconds_left())
                if not answered.done():
                    raise (
                        ClientDisconnect() if left.done() else stopping() if stopped.done() else too_late(self._timeout)
                    )
                answered.result()
                if self.service.stopping:  # the answer has left a proxy only once its connection is done with
                    await first_of(left, stopped, timeout=1)
            finally:
                answered.cancel()
                left.cancel()

    async def _transcribe(self, question: AudioQuestion, reply: Reply) -> None:
        answer = AudioAnswer(question, self.service.session)

        async def tell(segment: Segment) -> None:
            if not reply.streaming:
                self.metrics.first_piece.observe(time.perf_counter() - reply.arrived)
            await reply.events(answer.delta(segment))

        result = await question.transcript(self.service, self._options, tell)
        self.metrics.completed(0, [result], time.perf_counter() - reply.arrived)
        if question.stream:
            await reply.events(answer.done(result), last=True)
        else:
            await reply.whole(*answer.whole(result), headers=answer.headers(result))

    async def _answer(self, question: Question, reply: Reply) -> None:
        session, wanted = self.service.session, question.alternatives
        options = question.options(self._options, session.bundle.manifest)
        if question.document:
            await self._rewrite(question, options, reply)
            return
        logprobs = None if wanted is None else Logprobs(session.text, wanted, question.chat)
        observer = logprobs.observe if logprobs and wanted else None
        try:
            request = await self.service.prepare(
                request_of, self.service.generator, question.prompts, options, observer
            )
            stream = AsyncStream(PieceCutter(request, request.results)) if question.stream else None
        except (InputError, OptionError) as error:
            raise question.refusal(error) from error
        answer = TextAnswer(self.name, question, request, logprobs)
        with self.service.counting(request.job):
            await (self._stream(stream, answer, reply) if stream else self._whole(request, answer, reply))

    async def _rewrite(self, question: Question, options: Mapping[str, Any], reply: Reply) -> None:
        rewrites = await (work := Rewriting(self.service, question, options)).run()
        answer = DocumentAnswer(self.name, question, rewrites, work.ignored)
        self.metrics.completed(answer.prompt_tokens, answer.results, time.perf_counter() - reply.arrived)
        await reply.json(answer.whole())

    async def _whole(self, request: TextRequest, answer: TextAnswer, reply: Reply) -> None:
        await finished(self.service.session.dispatcher, request.job)
        results = request.results()
        self.metrics.completed(answer.prompt_tokens, outputs(results), time.perf_counter() - reply.arrived)
        await reply.json(answer.whole(results))

    async def _stream(self, stream: AsyncStream, answer: TextAnswer, reply: Reply) -> None:
        if opening := answer.opening():
            await reply.events(opening)
        async for piece in stream:
            if chunk := answer.chunk(piece):
                if not reply.streaming:
                    self.metrics.first_piece.observe(time.perf_counter() - reply.arrived)
                await reply.events(chunk)
        assert stream.result is not None
        self.metrics.completed(answer.prompt_tokens, [stream.result], time.perf_counter() - reply.arrived)
        await reply.events(*answer.last_chunks(stream.result), last=True)


def open_endpoints(
    models: Mapping[str, ModelToOpen], options: Mapping[str, Any], config: ServerConfig
) -> list[Endpoint]:
    """Open and warm up each model, in a process that is the server's own. `options` are the server's flags."""
    if platform.libc_ver()[0] == "glibc":  # each reader thread's own arena would keep about 15 MB after a recording
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
    generators = {name: model.open() for name, model in models.items()}
    tasks = {name: session_of(each).bundle.manifest.architecture.task for name, each in generators.items()}
    endpoints = []
    for name, generator in generators.items():
        others = {option for task in set(tasks.values()) - {tasks[name]} for option in ONLY_FOR[task]}
        if others and tasks[name] == "text" and not options.get("do_sample"):
            others.add("temperature")  # it is then meant for Whisper's fallback
        try:
            own = {option: value for option, value in options.items() if option not in others}
            endpoints.append(Endpoint(name, generator, own, config))
            endpoints[-1].service.warm_up()
        except OptionError as error:
            raise OptionError(*[f"For {name}: "] * (len(models) > 1), *error.parts) from error
    return endpoints
