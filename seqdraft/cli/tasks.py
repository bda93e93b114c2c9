"""What `generate` works through: the lines of a file or a pipe, or the passages of a document."""

import hashlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from seqdraft.cli.console import console
from seqdraft.cli.flags import InputFlags
from seqdraft.cli.output import file_status, is_stream
from seqdraft.cli.results import BLANK, BREAK, json_passage
from seqdraft.cli.windows import with_pauses
from seqdraft.documents.document import Document
from seqdraft.documents.notes import Note
from seqdraft.documents.passage import Passage
from seqdraft.documents.rewriter import Rewriter, Rewritten, reading_options
from seqdraft.errors import InputError
from seqdraft.generator import Generator
from seqdraft.lines import Line, input_name, line_error, read_whole, text_field
from seqdraft.runtime.result import Result

JOINED = Note("Line breaks became spaces on {}. --jsonl keeps them.")


class LineTask:
    """Making one reads a file through, before the model is loaded. `fields` names each per-line option's field."""

    unit, needs_mark = "line", False
    total: int | None  # unknown for a stream, as the checksum is
    checksum: str | None

    def __init__(
        self,
        source: InputFlags,
        fields: dict[str, str],
        split: str | None,
        options: dict[str, Any],
        spell: Callable[[Line, Result], bytes],
        keeps_breaks: bool,
    ) -> None:
        self._source, self._fields, self._split, self._options = source, fields, split, options
        self.written, self._keeps_breaks = spell, keeps_breaks
        self.total, self.checksum = (None, None) if is_stream(source.input) else self._survey()

    def items(self, done: int) -> Iterable[Line | None]:
        if file_status(self._source.input, sys.stdin) is None:
            return with_pauses(self._source.lines())
        return islice(self._source.lines(), done, None)

    def check(self, generator: Generator) -> Iterator[Line]:
        rewriter = Rewriter(generator, self._split, self._options) if self._split else None
        reading = reading_options(self._options)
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
        if self._split:
            return Rewriter(generator, self._split, self._options).lines(texts)
        each = {
            name: [text_field(self._source.input, line, field, optional=True) for line in lines]
            for name, field in self._fields.items()
        }
        return list(map(Rewritten, generator.generate(texts, **self._options, **each, warn_unknown=False)))

    def _noted(self, answer: Rewritten) -> Rewritten:
        joined = not self._keeps_breaks and BREAK.search(answer.result.text)
        return answer._replace(notes=answer.notes | {JOINED}) if joined else answer

    def _survey(self) -> tuple[int, str]:
        total, checksum, path = 0, hashlib.sha256(), self._source.input
        missing = set(self._fields.values())
        for line in self._source.lines():
            total = line.number
            checksum.update(json.dumps(line.record or line.text).encode() + b"\n")
            missing -= {
                name for name in self._fields.values() if text_field(path, line, name, optional=True) is not None
            }
        if total and missing:
            console.print(f"No line has the field {min(missing)!r}.", style="yellow")
        return total, checksum.hexdigest()


class DocumentTask:
    """Making one parses the document, before the model is loaded. With `jsonl`, each passage gives a record."""

    def __init__(
        self, source: InputFlags, format: str, split: str | None, options: dict[str, Any], jsonl: bool, edits: bool
    ) -> None:
        data, self._split, self._options = read_whole(source.input), split, options
        self._document = Document(data, format, source.field, source.encoding, input_name(source.input))
        self.unit, self.total = self._document.unit, len(self._document.passages)
        self._jsonl, self._edits, self.needs_mark = jsonl, edits, self._document.needs_mark and not jsonl
        self.checksum = None if is_stream(source.input) else hashlib.sha256(data).hexdigest()

    def items(self, done: int) -> Iterable[Passage]:
        return self._document.passages[done:]

    def check(self, generator: Generator) -> Iterator[Passage]:
        rewriter = Rewriter(generator, self._split, self._options)
        for passage in self._document.passages:
            with self._document.numbering([passage]):
                rewriter.check(passage)
            yield passage

    def answers(self, generator: Generator, window: list[Passage]) -> Iterator[tuple[list[Passage], list[Rewritten]]]:
        with self._document.numbering(window):
            answers = Rewriter(generator, self._split, self._options).passages(window)
        yield window, answers

    def written(self, passage: Passage, result: Result) -> bytes:
        if self._jsonl:
            return json_passage(self._document, passage, result, self._edits)
        return self._document.encoded(passage, result.text)
