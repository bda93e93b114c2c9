"""A document: from its bytes to passages, and back to bytes of the same kind."""

import codecs
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from json import detect_encoding

from seqdraft.documents.formats import FORMATS
from seqdraft.documents.passage import Passage
from seqdraft.errors import InputError, Option, OptionError, Part, SeqdraftError
from seqdraft.lines import unknown_encoding

BOM = "\ufeff"


def check_format(format: str, field: str | None) -> None:
    if format not in FORMATS:
        raise OptionError(Option("format"), f" is {format!r}. Use one of: {', '.join(FORMATS)}.")
    if field is not None and FORMATS[format].unit != "row":
        raise OptionError(Option("field"), f" names a table's column, and {format} has none. Leave it out.")


class Document:
    """`name` is for messages."""

    def __init__(
        self, content: str | bytes, format: str, field: str | None, encoding: str | None, name: str = "the document"
    ) -> None:
        check_format(format, field)
        read, self.unit, _ = FORMATS[format]
        self._name, self._encoding = name, "utf-8"
        text = content if isinstance(content, str) else self._decoded(content, encoding)
        body = text.removeprefix(BOM)
        if "\0" in body:
            raise SeqdraftError(
                f"There are NUL bytes in {name}, so it may be compressed, binary or UTF-16. Name its encoding, as in ",
                Option("encoding", "utf-16-le"),
                ".",
            )
        try:
            first, *others = read(body, field) if self.unit == "row" else read(body)
        except InputError as error:
            raise self._error(error.index + 1, *error.parts) from error
        self.passages = [replace(first, before=text[: len(text) - len(body)] + first.before), *others]

    def lines(self) -> list[Passage]:
        """Of a text, in place of its passages: each line as it is, for the splitting alone."""
        text = "".join(passage.written(passage.text) for passage in self.passages)
        cut = re.split(r"(\A\ufeff|\r*\n)", text)
        numbers = accumulate(("\n" in end for end in cut[1::2]), initial=1)
        return list(map(Passage, numbers, ["", *cut[1::2]], cut[::2]))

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
        try:
            name = codecs.lookup(encoding or detect_encoding(data)).name.removesuffix("-sig")
            if name in ("utf-16", "utf-32"):  # with the byte order named, its mark is kept as any other character
                name += "-be" if data.startswith(BOM.encode(f"{name}-be")) else "-le"
            self._encoding = name
            return data.decode(name)
        except LookupError as error:
            raise unknown_encoding(encoding) from error
        except UnicodeError as error:
            line = data[: getattr(error, "start", 0)].count(b"\n") + 1
            raise SeqdraftError(
                f"Line {line} of {self._name}: it is not valid {self._encoding.upper()}. ",
                "Name the file's encoding, as in ",
                Option("encoding", "cp1252"),
                ".",
            ) from error

    def _error(self, number: int, *reason: Part) -> SeqdraftError:
        return SeqdraftError(f"{self.unit.capitalize()} {number} of {self._name}: ", *reason)
