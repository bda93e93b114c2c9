"""One call to transcribe: the windows of several recordings, sharing the loop."""

import asyncio
import logging
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from numbers import Number
from typing import Any
from weakref import WeakKeyDictionary

from seqdraft.errors import InputError, Option, OptionError, SeqdraftError
from seqdraft.runtime.scheduler import Job
from seqdraft.runtime.search.base import Search
from seqdraft.runtime.session import Session
from seqdraft.speech.options import FOR_EACH, WINDOWS
from seqdraft.speech.request import SpeechRequest
from seqdraft.speech.transcriber import Steps, Transcriber
from seqdraft.speech.transcript import Segment, Stretch, Transcript, Window, whole_transcript

log = logging.getLogger("seqdraft")

# A recording's index, with its next window, or the error that reading it gave, or None once it is finished.
Event = tuple[int, Window | InputError | None]

# Calls from asyncio are long, so they have threads of their own, and leave the event loop's to other work.
# A pool has a thread for each row of its calls' batch.
_threads = WeakKeyDictionary[Session, dict[int, ThreadPoolExecutor]]()


def listed_recordings(audio: Any) -> tuple[list[Any], bool]:
    """The recordings, and whether one was given by itself."""
    if isinstance(audio, str | bytes | Mapping) or not isinstance(audio, Iterable):
        return [audio], True
    if hasattr(audio, "read") or hasattr(audio, "__array__"):
        return [audio], True
    sounds = list(audio)
    return ([sounds], True) if sounds and isinstance(sounds[0], Number) else (sounds, False)


def transcribers(request: SpeechRequest, sounds: Sequence[Any]) -> list[Transcriber]:
    columns = {name: _one_each(name, request.options.get(name), len(sounds)) for name in FOR_EACH}
    return [
        Transcriber(request, sound, index, {name: column[index] for name, column in columns.items()})
        for index, sound in enumerate(sounds)
    ]


class _Coroutine:
    """Work on a recording or on one passage, with the finished windows that must wait for earlier passages."""

    def __init__(self, transcriber: Transcriber, work: Steps, queue: deque["_Coroutine"]) -> None:
        """`queue` has the recording's coroutines that have more to report, in order."""
        self._transcriber, self._work, self._queue = transcriber, work, queue
        self._windows: deque[Window] = deque()
        self._over = False
        queue.append(self)

    def advance(self) -> Generator[Event, None, Search | None]:
        """Go on to the next search, if there is one."""
        for item in self._work:
            if not isinstance(item, Window):
                return item
            self._windows.append(item)
            yield from self._report()
        self._over = True
        yield from self._report()
        return None

    def _report(self) -> Iterator[Event]:
        while self._queue:
            while (first := self._queue[0])._windows:
                yield self._transcriber.index, first._windows.popleft()
            if not first._over:
                return
            self._queue.popleft()
        self._transcriber.close()
        yield self._transcriber.index, None


def events(request: SpeechRequest, waiting: Iterable[Transcriber]) -> Generator[Event, None, None]:
    """The reader's thread does the work. A recording is taken from `waiting`, and read, only when there is room."""
    dispatcher, waiting, opened = request.session.dispatcher, iter(waiting), list[Transcriber]()
    running: dict[Job, _Coroutine] = {}
    ready: deque[_Coroutine] = deque()

    def resume(coroutine: _Coroutine) -> Iterator[Event]:
        if search := (yield from coroutine.advance()):
            job = Job([search], request.drafters, request.block_size, request.batch_size, None)
            running[job] = coroutine
            dispatcher.submit(job)

    def start(transcriber: Transcriber) -> Iterator[Event]:
        opened.append(transcriber)
        try:
            queue: deque[_Coroutine] = deque()
            ready.extend([_Coroutine(transcriber, work, queue) for work in transcriber.coroutines()])
        except InputError as error:
            yield transcriber.index, error

    try:
        while True:
            while len(running) < request.batch_size:
                if ready:
                    yield from resume(ready.popleft())
                elif transcriber := next(waiting, None):
                    yield from start(transcriber)
                else:
                    break
            if not running:
                return
            jobs = list(running)
            dispatcher.run(jobs[0], lambda: request.error is not None or any(job.over for job in jobs))  # noqa: B023
            for error in filter(None, (request.error, *(job.error for job in jobs))):
                raise error
            for job in [job for job in jobs if job.over]:
                yield from resume(running.pop(job))
    finally:
        for job in running:
            job.cancelled = True
        for transcriber in opened:
            transcriber.close()


def transcribe(request: SpeechRequest, audio: Any) -> Transcript | list[Transcript]:
    sounds, single = listed_recordings(audio)
    windows: list[list[Window]] = [[] for _ in sounds]
    failed: dict[int, Transcript] = {}
    with closing(events(request, transcribers(request, sounds))) as stream:
        for index, event in stream:
            if isinstance(event, Window):
                windows[index].append(event)
            elif event is not None:
                if single:
                    raise event
                log.warning("%s", event)
                failed[index] = Transcript(text="", language=None, segments=(), duration=0, steps=0, error=event.reason)
    results = [failed.get(index) or whole_transcript(each) for index, each in enumerate(windows)]
    return results[0] if single else results


async def atranscribe(request: SpeechRequest, audio: Any) -> Transcript | list[Transcript]:
    rows, pools = max(WINDOWS, request.batch_size), _threads.setdefault(request.session, {})
    threads = pools.setdefault(rows, ThreadPoolExecutor(rows, "seqdraft-transcribe"))
    try:
        return await asyncio.wrap_future(threads.submit(transcribe, request, audio))
    finally:
        request.error = SeqdraftError("The call is over.")  # if the call was cancelled, its thread stops after the step


class Segments(Iterator[Segment]):
    """One recording's segments, each window's as soon as it is settled. `result` is set after the last."""

    def __init__(self, request: SpeechRequest, audio: Any, owner: object) -> None:
        """`owner` is the Generator, which closes itself when it is dropped."""
        sounds, _ = listed_recordings(audio)
        if len(sounds) != 1:
            raise OptionError("A stream takes one recording, not several. Open one for each.")
        (self._transcriber,) = transcribers(request, sounds)
        self._events, self._owner = events(request, [self._transcriber]), owner
        self._windows: list[Window] = []
        self._ready: deque[Segment] = deque()
        self._first: Window | None = None  # the first window that has any segments
        self.result: Transcript | None = None

    @property
    def duration(self) -> float:
        """The recording's length in seconds. Asking for it reads the audio, if that has not been done."""
        return self._transcriber.recording.seconds

    @property
    def lost(self) -> tuple[Stretch, ...]:
        return self._transcriber.recording.lost

    @property
    def language(self) -> str | None:
        """The first language that is spoken. Asking for it early transcribes until the first segment is ready."""
        return opening.language if (opening := self._opening()) else None

    @property
    def language_probability(self) -> float | None:
        return opening.language_probability if (opening := self._opening()) else None

    def __next__(self) -> Segment:
        while not self._ready:
            if not self._advance():
                raise StopIteration
        return self._ready.popleft()

    def close(self) -> None:
        self._ready.clear()
        self._events.close()
        self._transcriber.close()

    def _opening(self) -> Window | Transcript | None:
        while self._first is None and self._advance():
            pass
        return self._first or self.result

    def _advance(self) -> bool:
        """Take in one more window. Return whether there was one."""
        if (found := next(self._events, None)) is None:
            return False
        if isinstance(event := found[1], InputError):
            raise event
        if event is None:
            self.result = whole_transcript(self._windows)
            return False
        self._windows.append(event)
        self._ready += event.segments
        self._first = self._first or (event if event.segments else None)
        return True


def _one_each(name: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple) or (value and isinstance(value[0], Number)):
        return [value] * count
    if len(value) != count:
        raise OptionError(Option(name), f" has {len(value)} values for {count} recordings. Give one, or one for each.")
    return value
