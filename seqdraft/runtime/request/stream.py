"""One output as it is written."""

from collections.abc import Iterator

from seqdraft.errors import OptionError
from seqdraft.runtime.loop import Job
from seqdraft.runtime.request.request import Call
from seqdraft.runtime.request.tokenizer import Text
from seqdraft.runtime.result import Result
from seqdraft.runtime.sharing import Turns


class Stream(Iterator[str]):
    """Pieces of text that join to the whole output. `result` is set once the last has been read.

    Closing a stream, or dropping it, frees its slot. `close` may be called from any thread.
    """

    def __init__(self, turns: Turns, text: Text, call: Call, job: Job, owner: object) -> None:
        self._job, self._turns, self._text, self._call = job, turns, text, call
        self._owner = owner  # the Generator, which closes itself when it is dropped
        for name, count in (
            ("num_beams", call.settings.beams.num_beams),
            ("num_return_sequences", call.settings.report.num_return_sequences),
        ):
            if count > 1:
                raise OptionError(f"stream cannot be combined with {name}. Use generate.")
        self.result: Result | None = None
        self._row = job.waiting[0].rows[0]
        self._seen, self._sent, self._submitted = len(self._row.output), 0, False

    def __next__(self) -> str:
        job, row = self._job, self._row
        if not self._submitted:
            self._submitted = True
            self._turns.submit(job)
        while self.result is None and not job.cancelled:
            self._turns.run(job, lambda: len(row.output) > self._seen)
            if job.unfinished:
                self._seen = len(output := row.output)
                text = self._text.settled(output)
            else:
                (self.result,) = self._call.results()
                text = self.result.text
            if piece := text[self._sent :]:
                self._sent = len(text)
                return piece
        raise StopIteration

    def close(self) -> None:
        self._job.cancelled = True

    def __del__(self) -> None:
        self.close()
