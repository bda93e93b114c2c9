"""Calls to a Generator that an event loop can wait for and cancel.

This is the only part of serving that reaches inside the Generator. Its public calls each block a thread, and
every such thread wakes at every step, on the cores that the model needs. Here one thread steps for all.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from seqdraft.errors import OptionError
from seqdraft.generator import Generator, request_of, session_of
from seqdraft.runtime.request.inputs import Item
from seqdraft.runtime.result import Result


class Work:
    """One request's inputs. Making it checks and tokenises them, which any thread may do."""

    def __init__(
        self, generator: Generator, prompts: Sequence[Item], options: Mapping[str, Any], streamed: bool = False
    ) -> None:
        self._call = request_of(generator, prompts, options)
        self.job = self._call.job
        self._text = session_of(generator).text
        searches = self.job.waiting
        if streamed and (len(searches) > 1 or self._call.settings.beams.num_beams > 1):
            raise OptionError("stream takes one prompt, and cannot be combined with n or num_beams.")
        # Sampling has a search for each of a prompt's outputs, and the prompt counts once.
        self.prompt_tokens = sum(len(search.rows[0].source) for search in searches) * len(prompts) // len(searches)
        self._row = searches[0].rows[0] if streamed else None
        self._news = asyncio.Event()
        self._told, self._over = 0, False

    async def pieces(self) -> AsyncIterator[str]:
        """Yield a stream's text as it settles, and return when the work is over. A slow reader gets longer pieces."""
        sent = 0
        while True:
            await self._news.wait()
            self._news.clear()
            if self._over or self.job.cancelled:
                break
            if self._row and (piece := self._text.settled(self._row.output)[sent:]):
                sent += len(piece)
                yield piece
        if self.job.error is not None:
            raise self.job.error

    def results(self) -> list[Result]:
        """Every output, prompt by prompt."""
        return [each for result in self._call.results() for each in result.hypotheses or (result,)]

    def cancel(self) -> None:
        """Give up the slots before the next step. Call it on the event loop."""
        self.job.cancelled = True
        self._news.set()

    def has_news(self) -> bool:
        return not self._over and (self.job.over or (self._row is not None and len(self._row.output) > self._told))

    def announce(self, loop: asyncio.AbstractEventLoop) -> None:
        """Wake the reader. Call it between steps, when the job holds still."""
        self._told, self._over = len(self._row.output) if self._row else 0, self.job.over
        with suppress(RuntimeError):  # the event loop has closed, so nobody is waiting
            loop.call_soon_threadsafe(self._news.set)


class Stepper:
    """The thread that runs the Generator's loop. Which rows go into each step is still the loop's choice."""

    def __init__(self, generator: Generator) -> None:
        self._turns = session_of(generator).turns
        self._thread = ThreadPoolExecutor(1, "seqdraft-step")
        self.works: tuple[Work, ...] = ()  # only the event loop replaces it, so the thread reads it without a lock

    def start(self, work: Work) -> None:
        self.works += (work,)
        self._turns.submit(work.job)
        self._thread.submit(self._finish, work, asyncio.get_running_loop())

    def drop(self, work: Work) -> None:
        work.cancel()
        self.works = tuple(other for other in self.works if other is not work)

    def _finish(self, work: Work, loop: asyncio.AbstractEventLoop) -> None:
        """Step until this work is over. All the others advance in the same steps."""
        while not work.job.over:
            try:
                self._turns.run(work.job, lambda: any(other.has_news() for other in self.works))
            except Exception as error:
                work.job.error = error
            for other in self.works:
                if other.has_news():
                    other.announce(loop)
        if work.has_news():
            work.announce(loop)
