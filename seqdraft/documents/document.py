"""A document: from its bytes to passages, and back to bytes of the same kind."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import accumulate

from seqdraft.documents.formats import FORMATS, LINES
from seqdraft.documents.formats.settings import FormatOptions
from seqdraft.documents.passage import Passage
from seqdraft.errors import InputError, Option, OptionError, Part, SeqdraftError
from seqdraft.linebreaks import checked_layout
from seqdraft.lines import check_signature, codec_for
from seqdraft.runtime.text.edits import Edit, edits

BOM = "\ufeff"


def check_line_width(format: str | None, max_line_width: int | None) -> None:
    checked_layout(max_line_width)
    if max_line_width is not None and format not in ("srt", "vtt"):
        raise OptionError(Option("max_line_width"), " is for subtitles, which are srt or vtt. Leave it out.")


def check_format(format: str, field: str | None) -> None:
    if not isinstance(format, str) or format not in FORMATS:
        raise OptionError(Option("format"), f" is {format!r}. Use one of: {', '.join([*FORMATS, LINES])}.")
    if field is not None and FORMATS[format].unit != "row":
        raise OptionError(Option("field"), f" names a table's column, and {format} has none. Leave it out.")


class Document:
    """`name` is for messages."""

    def __init__(self, content: str | bytes, format: str, reading: FormatOptions, name: str = "the document") -> None:
        check_format(format, reading.field)
        check_line_width(format, reading.max_line_width)
        self._format, self._name, self._encoding = FORMATS[format], name, "utf-8"
        self.unit = self._format.unit
        text = content if isinstance(content, str) else self._decoded(content, reading.encoding)
        reading = reading._replace(encoding=None if isinstance(content, str) else self._encoding)
        body = text.removeprefix(BOM)
        if "\0" in body:
            raise SeqdraftError(
                f"There are NUL bytes in {name}, so it may be compressed, binary or UTF-16. Name its encoding, as in ",
                Option("encoding", "utf-16-le"),
                ".",
            )
        try:
            first, *others = self._format.passages(body, reading)
        except InputError as error:
            raise self._error(error.index + 1, *error.parts) from error
        self._mark = text[: len(text) - len(body)]
        self.passages = [replace(first, before=self._mark + first.before), *others]
        # Excel reads a CSV as UTF-8 only if it starts with a byte order mark. One in plain ASCII had no need of it.
        self.needs_mark = format == "csv" and self._encoding == "utf-8" and text.isascii()

    def lines(self) -> list[Passage]:
        """Of a text, in place of its passages: each line as it is, for the splitting alone."""
        text = "".join(passage.written(passage.text) for passage in self.passages)
        cut = re.split(r"(\A\ufeff|\r*\n)", text)
        numbers = accumulate(("\n" in end for end in cut[1::2]), initial=1)
        starts = list(accumulate(map(len, cut), initial=-len(self._mark)))[::2]
        lines = zip(numbers, ["", *cut[1::2]], cut[::2], starts, strict=True)
        return [Passage(number, before, line, start=start) for number, before, line, start in lines]

    def span(self, passage: Passage) -> tuple[int, int]:
        """Where a passage is among the file's characters. A byte order mark counts as one."""
        start = len(self._mark) + passage.start
        return start, start + len(passage.in_place(passage.text)[0])

    def edits(self, passage: Passage, text: str) -> list[Edit]:
        """The changes that give a passage its new text, with offsets into the file."""
        shift, _ = self.span(passage)
        return [Edit(shift + start, shift + end, old, new) for start, end, old, new in edits(*passage.in_place(text))]

    @contextmanager
    def numbering(self, passages: Sequence[Passage]) -> Iterator[None]:
        """Around a call on `passages`: an `InputError` then names a place in the file."""
        try:
            yield
        except InputError as error:
            raise self._error(passages[error.index].number, *error.parts) from error

    def encoded(self, passage: Passage, text: str) -> bytes:
        try:
            return passage.written(text).encode(self._encoding)
        except UnicodeEncodeError as error:
            reason = f"its output has {error.object[error.start]!r}, which {self._encoding} lacks."
            raise self._error(passage.number, reason, " Save the input as UTF-8.") from error

    def _decoded(self, data: bytes, encoding: str | None) -> str:
        check_signature(data, self._name)
        self._encoding = codec_for(data, encoding or self._declared(data))
        try:
            return data.decode(self._encoding)
        except UnicodeError as error:
            line = data[: getattr(error, "start", 0)].count(b"\n") + 1
            raise SeqdraftError(
                f"Line {line} of {self._name}: it is not valid {self._encoding.upper()}. ",
                "Name the file's encoding, as in ",
                Option("encoding", "cp1252"),
                ".",
            ) from error

    def _declared(self, data: bytes) -> str | None:
        """The encoding that a file states, unless it was saved in Unicode since then."""
        if codec_for(data, None) != "utf-8" or not (name := self._format.declared_encoding(data)):
            return None
        with suppress(UnicodeError):
            if not data.decode().isascii():
                return None
        with suppress(OptionError):  # such as a template's CHARSET
            return None if codec_for(data, name).startswith(("utf", "ascii")) else name
        return None

    def _error(self, number: int, *reason: Part) -> SeqdraftError:
        return SeqdraftError(f"{self.unit.capitalize()} {number} of {self._name}: ", *reason)
