"""One call to transcribe: the windows of several recordings, sharing the loop."""

import logging
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from numbers import Number
from typing import Any

from seqdraft.errors import InputError, Option, OptionError
from seqdraft.runtime.loop import Job
from seqdraft.runtime.search.base import Search
from seqdraft.speech.listener import Listener
from seqdraft.speech.options import FOR_EACH, Transcribing
from seqdraft.speech.searches import Probe
from seqdraft.speech.transcript import Segment, Transcript, Window, whole_transcript

log = logging.getLogger("seqdraft")

# A recording's index, with its next window, or why it cannot be read, or None once it is finished.
Event = tuple[int, Window | InputError | None]


def listed_recordings(audio: Any) -> tuple[list[Any], bool]:
    """The recordings, and whether one was given by itself."""
    if isinstance(audio, str | bytes | Mapping) or not isinstance(audio, Iterable):
        return [audio], True
    if hasattr(audio, "read") or hasattr(audio, "__array__"):
        return [audio], True
    sounds = list(audio)
    return ([sounds], True) if sounds and isinstance(sounds[0], Number) else (sounds, False)


def listeners(plan: Transcribing, sounds: Sequence[Any]) -> list[Listener]:
    columns = {name: _one_each(name, plan.options.get(name), len(sounds)) for name in FOR_EACH}
    return [
        Listener(plan, sound, index, {name: column[index] for name, column in columns.items()})
        for index, sound in enumerate(sounds)
    ]


def events(plan: Transcribing, waiting: Iterable[Listener]) -> Generator[Event, None, None]:
    """The reader's thread does the work. A recording is taken from `waiting`, and read, only when there is room."""
    turns, waiting = plan.session.turns, iter(waiting)
    running: dict[Job, tuple[int, Generator[Search | Window, None, None]]] = {}

    def resume(index: int, work: Generator[Search | Window, None, None]) -> Iterator[Event]:
        try:
            for item in work:
                if isinstance(item, Window):
                    yield index, item
                    continue
                job = Job([item], plan.planner, plan.block_size, None, None)
                job.planner = None if isinstance(item, Probe) else plan.planner  # a probe keeps its encoders
                running[job] = index, work
                turns.submit(job)
                return
            yield index, None
        except InputError as error:
            yield index, error

    try:
        while True:
            while len(running) < plan.batch_size and (listener := next(waiting, None)):
                yield from resume(listener.index, listener.run())
            if not running:
                return
            jobs = list(running)
            turns.run(jobs[0], lambda: plan.error is not None or any(job.over for job in jobs))  # noqa: B023
            for error in filter(None, (plan.error, *(job.error for job in jobs))):
                raise error
            for job in [job for job in jobs if job.over]:
                yield from resume(*running.pop(job))
    finally:
        for job, (_, work) in running.items():
            job.cancelled = True
            work.close()


def transcribe(plan: Transcribing, audio: Any) -> Transcript | list[Transcript]:
    sounds, single = listed_recordings(audio)
    windows: list[list[Window]] = [[] for _ in sounds]
    failed: dict[int, Transcript] = {}
    with closing(events(plan, listeners(plan, sounds))) as news:
        for index, event in news:
            if isinstance(event, Window):
                windows[index].append(event)
            elif event is not None:
                if single:
                    raise event
                log.warning("%s", event)
                failed[index] = Transcript(text="", language=None, segments=(), duration=0, steps=0, error=event.reason)
    results = [failed.get(index) or whole_transcript(each) for index, each in enumerate(windows)]
    return results[0] if single else results


class Segments(Iterator[Segment]):
    """One recording's segments, each window's as soon as it is settled. `result` is set after the last."""

    def __init__(self, plan: Transcribing, audio: Any, owner: object) -> None:
        """`owner` is the Generator, which closes itself when it is dropped."""
        sounds, _ = listed_recordings(audio)
        if len(sounds) != 1:
            raise OptionError("A stream takes one recording, not several. Open one for each.")
        self._events, self._owner = events(plan, listeners(plan, sounds)), owner
        self._windows: list[Window] = []
        self._ready: Iterator[Segment] = iter(())
        self.language: str | None = None  # known from the first segment on
        self.result: Transcript | None = None

    def __next__(self) -> Segment:
        while (segment := next(self._ready, None)) is None:
            _, event = next(self._events)
            if isinstance(event, InputError):
                raise event
            if event is None:
                self.result = whole_transcript(self._windows)
            else:
                self._windows.append(event)
                self._ready, self.language = iter(event.segments), event.language
        return segment

    def close(self) -> None:
        self._ready = iter(())
        self._events.close()


def _one_each(name: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple) or (value and isinstance(value[0], Number)):
        return [value] * count
    if len(value) != count:
        raise OptionError(Option(name), f" has {len(value)} values for {count} recordings. Give one, or one for each.")
    return value
