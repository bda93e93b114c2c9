"""What `generate` works through: the lines of a file or a pipe, or the passages of a document."""

import hashlib
import json
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from queue import Empty, Queue
from typing import Any, TypeVar

from seqdraft.cli.console import console
from seqdraft.cli.flags import InputFlags
from seqdraft.cli.output import file_status, is_stream
from seqdraft.cli.results import BLANK, BREAK, json_passage
from seqdraft.documents.document import Document
from seqdraft.documents.formats import FORMATS, check_plain
from seqdraft.documents.formats.settings import FormatOptions
from seqdraft.documents.glossary import Glossary
from seqdraft.documents.notes import Note
from seqdraft.documents.passage import Passage
from seqdraft.documents.rewriter import Rewriter, Rewritten
from seqdraft.errors import InputError, SeqdraftError
from seqdraft.generator import Generator, session_of
from seqdraft.lines import Line, input_name, line_error, read_whole, text_field
from seqdraft.runtime.result import Result

JOINED = Note("Line breaks became spaces on {}. --jsonl keeps them.")
# A window should hold several batches, for sorting by length to pay, yet end soon, for progress to be
# shown and saved. Both limits are for each row of the batch.
WINDOW_LINES = 8
WINDOW_CHARACTERS = 2048
IDLE = 0.02  # seconds without a new line, after which the writer is taken to be waiting for answers
MAX_WAIT = 0.25  # seconds that a line waits at most for others to join it

Item = TypeVar("Item", Line, Passage)


class LineReader:
    """Making one reads a file through, before the model is loaded. `fields` names each per-line option's field.

    `guessed` says that no format was named, so that the input may turn out to be a structured file.
    """

    unit, needs_mark = "line", False
    total: int | None  # unknown for a stream, as the checksum is
    checksum: str | None
    _rewriter: Rewriter | None = None

    def __init__(
        self,
        source: InputFlags,
        fields: dict[str, str],
        split: str | None,
        options: dict[str, Any],
        spell: Callable[[Line, Result], bytes],
        keeps_breaks: bool,
        glossary: Glossary | None,
        guessed: bool,
    ) -> None:
        self._glossary, self._guessed = glossary, guessed and source.field is None
        self._source, self._fields, self._split, self._options = source, fields, split, options
        self.written, self._keeps_breaks = spell, keeps_breaks
        self.total, self.checksum = (None, None) if is_stream(source.input) else self._scan()

    def items(self, done: int) -> Iterable[Line | None]:
        if file_status(self._source.input, sys.stdin) is None:
            return with_pauses(self._lines())
        return islice(self._source.lines(), done, None)

    def start(self, generator: Generator) -> dict[str, Any]:
        """Return the options that the model will get."""
        if self._split or self._glossary:
            session = session_of(generator)
            self._rewriter = Rewriter(session, generator.generate, self._split, self._options, self._glossary)
        return self._rewriter.options if self._rewriter else self._options

    def check(self, generator: Generator) -> Iterator[Line]:
        rewriter = self._rewriter
        reading = {name: self._options[name] for name in ("prefix", "src_lang", "tgt_lang") if name in self._options}
        for line in self._source.lines():
            with self._source.numbering([line]):
                if rewriter:
                    rewriter.check(line.text)
                elif not line.blank:
                    generator.encode(line.text, **reading)
            yield line

    def answers(self, generator: Generator, window: list[Line]) -> Iterator[tuple[list[Line], list[Rewritten]]]:
        """The lines before a bad one come before its error."""
        filled = [line for line in window if not line.blank]
        try:
            answers = iter(self._generate(generator, filled))
        except InputError as error:
            bad = filled[error.index].number
            if before := [line for line in window if line.number < bad]:
                yield from self.answers(generator, before)
            raise line_error(self._source.input, bad, *error.parts) from error
        yield window, [Rewritten(BLANK) if line.blank else self._noted(next(answers)) for line in window]

    def _generate(self, generator: Generator, lines: list[Line]) -> list[Rewritten]:
        texts = [line.text for line in lines]
        if self._rewriter:
            return self._rewriter.lines(texts)
        each = {
            name: [text_field(self._source.input, line, field, optional=True) for line in lines]
            for name, field in self._fields.items()
        }
        return list(map(Rewritten, generator.generate(texts, **self._options, **each, warn_unknown=False)))

    def _noted(self, answer: Rewritten) -> Rewritten:
        joined = not self._keeps_breaks and BREAK.search(answer.result.text)
        return answer._replace(notes=answer.notes | {JOINED}) if joined else answer

    def _lines(self) -> Iterator[Line]:
        for line in self._source.lines():
            if self._guessed and line.number == 1:
                check_plain(line.text, input_name(self._source.input))
            yield line

    def _scan(self) -> tuple[int, str]:
        total, checksum, path = 0, hashlib.sha256(), self._source.input
        missing = set(self._fields.values())
        for line in self._lines():
            total = line.number
            checksum.update(json.dumps(line.record or line.text).encode() + b"\n")
            missing -= {
                name for name in self._fields.values() if text_field(path, line, name, optional=True) is not None
            }
        if total and missing:
            console.print(f"No line has the field {min(missing)!r}.", style="yellow")
        return total, checksum.hexdigest()


class DocumentReader:
    """Making one parses the document, before the model is loaded. With `jsonl`, each passage gives a record."""

    def __init__(
        self,
        source: InputFlags,
        format: str,
        split: str | None,
        options: dict[str, Any],
        jsonl: bool,
        edits: bool,
        glossary: Glossary | None,
        max_line_width: int | None,
    ) -> None:
        data, self._states_language = read_whole(source.input), FORMATS[format].states_language
        self._reading = FormatOptions(source.field, None, source.encoding, max_line_width)
        self._parse = partial(Document, data, format, name=input_name(source.input))
        self._document = self._parse(self._reading)
        self._open = partial(Rewriter, split=split, options=options, glossary=glossary)
        self._jsonl, self._edits, self.needs_mark = jsonl, edits, self._document.needs_mark and not jsonl
        self.unit, self.checksum = (
            self._document.unit,
            None if is_stream(source.input) else hashlib.sha256(data).hexdigest(),
        )

    @property
    def total(self) -> int:
        return len(self._document.passages)

    def start(self, generator: Generator) -> dict[str, Any]:
        """Return the options that the model will get. The output's language may be the bundle's."""
        self._rewriter = self._open(session_of(generator), generator.generate)
        if self._states_language and self._rewriter.target:
            del self._document  # so that memory never holds two
            self._document = self._parse(self._reading._replace(language=self._rewriter.target))
        return self._rewriter.options

    def items(self, done: int) -> Iterable[Passage]:
        return self._document.passages[done:]

    def check(self, generator: Generator) -> Iterator[Passage]:
        for passage in self._document.passages:
            with self._document.numbering([passage]):
                self._rewriter.check(passage)
            yield passage

    def answers(self, generator: Generator, window: list[Passage]) -> Iterator[tuple[list[Passage], list[Rewritten]]]:
        with self._document.numbering(window):
            answers = self._rewriter.passages(window)
        yield window, answers

    def written(self, passage: Passage, result: Result) -> bytes:
        if self._jsonl:
            return json_passage(self._document, passage, result, self._edits)
        return self._document.encoded(passage, result.text)


def windows(lines: Iterable[Item | None], batch_size: int, batch_tokens: int | None = None) -> Iterator[list[Item]]:
    """Cut an input into the lines that go to one `generate` call.

    None in `lines` ends a window early. If reading fails, the lines before the failure still come.
    """
    most, room = WINDOW_LINES * batch_size, max(WINDOW_CHARACTERS * batch_size, 8 * (batch_tokens or 0))
    window: list[Item] = []
    size = 0
    try:
        for line in lines:
            if line is not None:
                window.append(line)
                size += len(line.text)
            if window and (line is None or len(window) >= most or (size >= room and len(window) >= batch_size)):
                yield window
                window, size = [], 0
    except SeqdraftError:
        if window:
            yield window
        raise
    if window:
        yield window


def with_pauses(lines: Iterable[Line]) -> Iterator[Line | None]:
    """The lines of a pipe or a terminal, with None wherever it is time to answer those read so far.

    A thread does the reading, because not every platform can poll a pipe.
    """
    queue: Queue[Line | Exception | None] = Queue(maxsize=16)

    def read() -> None:
        try:
            for line in lines:
                queue.put(line)
            queue.put(None)
        except Exception as error:
            queue.put(error)

    threading.Thread(target=read, daemon=True).start()
    waited = 0.0
    while True:
        started = time.monotonic()
        try:
            item = queue.get(timeout=IDLE if waited < MAX_WAIT else 0)
            waited += time.monotonic() - started
        except Empty:
            yield None
            item, waited = _next(queue), 0.0
        if item is None:
            return
        if isinstance(item, Exception):
            raise item
        yield item


def _next(queue: Queue[Line | Exception | None]) -> Line | Exception | None:
    while True:
        try:
            return queue.get(timeout=0.5)  # Windows cannot interrupt a wait that has no timeout
        except Empty:
            pass
