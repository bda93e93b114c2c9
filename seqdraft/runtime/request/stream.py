"""Waiting for a request from a thread or from asyncio, either for its results or for its output piece by piece."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from typing import Self

from seqdraft.errors import Option, OptionError
from seqdraft.runtime.dispatcher import Dispatcher
from seqdraft.runtime.request.text import TextRequest
from seqdraft.runtime.result import Result
from seqdraft.runtime.scheduler import Job

Collect = Callable[[], list[Result]]  # returns a finished request's results


class Piece(str):
    """Some of an output's text. With `logprobs=True`, it has the tokens written since the piece before."""

    token_ids: list[int] | None = None
    logprobs: list[float] | None = None


class PieceCutter:
    """Cuts one request's output into pieces of text, as it is written."""

    def __init__(self, request: TextRequest, collect: Collect) -> None:
        self.job, self.dispatcher, self._request = request.job, request.session.dispatcher, request
        self._collect = collect  # `collect` also keeps the Generator alive, which closes itself when it is dropped
        for name, group in (("num_beams", request.settings.beams), ("num_return_sequences", request.settings.report)):
            if getattr(group, name) > 1:
                raise OptionError("stream cannot be combined with ", Option(name), ", which ranks whole outputs.")
        self.result: Result | None = None
        self._search = next(iter(self.job.waiting), None)  # a blank text has no search
        self._seen = len(self._search.row.output) if self._search else 0
        self._characters = self._tokens = 0  # sent so far

    @property
    def open(self) -> bool:
        return self.result is None and not self.job.cancelled

    def has_new_tokens(self) -> bool:
        return self._search is not None and len(self._search.row.output) > self._seen

    def take(self) -> Piece | None:
        """The text generated since the last piece, or None if there is nothing to send yet."""
        if self.job.cancelled:
            return None
        detailed = self._request.settings.report.logprobs
        if self.job.unfinished:
            assert self._search is not None
            self._seen = len(output := self._search.row.output)
            text = self._request.text.settled(output, self._request.inputs[0].restorable)
            ids, logprobs = list(output), self._search.logprobs
            ids = ids[: len(logprobs)]  # a long forced prefix is scored a block at a time
        else:
            (self.result,) = self._collect()
            text, ids, logprobs = self.result.text, self.result.token_ids, self.result.logprobs or []
        piece = Piece(text[self._characters :])
        if not piece and not (detailed and self.result and ids[self._tokens :]):  # the end token has no text
            return None
        if detailed:
            piece.token_ids, piece.logprobs = ids[self._tokens :], logprobs[self._tokens : len(ids)]
        self._characters, self._tokens = self._characters + len(piece), len(ids)
        return piece


class BaseStream:
    """Pieces of text that join to the whole output. `result` is set once the last has been read.

    Closing a stream, or dropping it, frees its slot. `close` may be called from any thread.
    """

    _pieces: PieceCutter | None = None  # set once the call is prepared
    _closed = False

    @property
    def result(self) -> Result | None:
        return self._pieces.result if self._pieces else None

    def close(self) -> None:
        self._closed = True
        if self._pieces:
            self._pieces.job.cancelled = True

    def __del__(self) -> None:
        self.close()


class Stream(BaseStream, Iterator[Piece]):
    """The reader's thread steps the scheduler, so between reads the output advances only in other calls' steps."""

    _pieces: PieceCutter

    def __init__(self, pieces: PieceCutter) -> None:
        self._pieces, self._started = pieces, False

    def __next__(self) -> Piece:
        pieces = self._pieces
        if not self._started:
            self._started = True
            pieces.dispatcher.submit(pieces.job)
        while pieces.open:
            pieces.dispatcher.run(pieces.job, pieces.has_new_tokens)
            if (piece := pieces.take()) is not None:
                return piece
        raise StopIteration


class AsyncStream(BaseStream, AsyncIterator[Piece]):
    """The output is written in the background, so a slow reader gets longer pieces."""

    def __init__(self, pieces: PieceCutter | Callable[[], PieceCutter]) -> None:
        """A function for `pieces` is called on a thread at the first read, since it may have to open a drafter."""
        self._prepared = pieces

    async def __anext__(self) -> Piece:
        try:
            if self._pieces is None and not self._closed:
                self._pieces = await asyncio.to_thread(self._prepared) if callable(self._prepared) else self._prepared
                self._pieces.job.cancelled |= self._closed
                self._progress = _watch(self._pieces.dispatcher, self._pieces.job, every_step=True)
            while (pieces := self._pieces) and pieces.open:
                await self._progress.wait()
                self._progress.clear()
                if pieces.job.error is not None:
                    raise pieces.job.error
                if (piece := pieces.take()) is not None:
                    return piece
        except BaseException:  # cancelling the reader cancels the output
            self.close()
            raise
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


def finish(dispatcher: Dispatcher, job: Job) -> None:
    try:
        dispatcher.submit(job)
        dispatcher.run(job)
    finally:
        job.cancelled = True


async def finished(dispatcher: Dispatcher, job: Job) -> None:
    try:
        await _watch(dispatcher, job, every_step=False).wait()
        if job.error is not None:
            raise job.error
    finally:
        job.cancelled = True


def _watch(dispatcher: Dispatcher, job: Job, every_step: bool) -> asyncio.Event:
    """Start a job in the background. The event is set when the job is over, and after each step if `every_step`."""
    progress, loop = asyncio.Event(), asyncio.get_running_loop()

    def notify() -> None:
        if job.over or (every_step and job.active and not progress.is_set()):
            with suppress(RuntimeError):  # the event loop has closed, so nobody is waiting
                loop.call_soon_threadsafe(progress.set)

    dispatcher.submit(job, notify)
    return progress
