"""CSV and TSV. Each row is written as it was read, with one more cell."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple
from unicodedata import normalize

from seqdraft.documents.formats.text import parts
from seqdraft.documents.passage import Passage
from seqdraft.errors import InputError, Option, OptionError

TITLE_ROWS = 50  # the most rows above the header
FORMULA = re.compile(r"(?![-+]?[\d.,]+%?\Z)(?:[\t\r]|\s*[-+=@＝＋－＠])")  # a plain number is none


class TableRow(NamedTuple):
    cells: list[str]
    text: str
    end: str


class TableShape(NamedTuple):
    dialect: dict[str, Any]  # for `csv.reader`
    header: int
    names: list[str]


def passages(text: str, field: str | None, delimiters: str) -> Iterator[Passage]:
    if not text.strip():
        yield Passage(0, text)
        return
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    layout, rows = _read(text, field, delimiters)
    column, width = _column(layout, field or ""), max(len(row.cells) for row in rows[layout.header :])
    taken = {_plain(name) for name in layout.names}
    name = next(name for n in count(1) if (name := "output" if n == 1 else f"output_{n}") not in taken)
    for index, row in enumerate(rows):
        if index < layout.header or not row.text.strip(" "):
            yield Passage(index + 1, row.text + row.end)
            continue
        before = row.text + layout.dialect["delimiter"] * (width - len(row.cells) + 1)
        if index == layout.header:
            yield Passage(index + 1, before + name + row.end)
        else:
            cell = row.cells[column] if column < len(row.cells) else ""
            yield Passage(index + 1, before, parts(cell), finish=partial(_cell, layout.dialect, row.end))


def _read(text: str, field: str | None, delimiters: str) -> tuple[TableShape, list[TableRow]]:
    """The header is the first row that names the field, and the delimiter is the one that makes it do so."""
    dialects: list[dict[str, Any]] = [{"delimiter": delimiter} for delimiter in delimiters]
    dialects.append({"delimiter": "\t", "quoting": csv.QUOTE_NONE})  # most programs do not quote between tabs
    starts = [TableShape(dialect, *row) for dialect in dialects for row in enumerate(_start(text, dialect))]
    found = [layout for layout in starts if field is not None and _plain(field) in map(_plain, layout.names)]
    if not found:
        widest = max(starts, key=lambda layout: (_filled(layout) > 1, -layout.header, _filled(layout)))
        names = ", ".join(repr(name[:40]) for name in widest.names[:20])
        problem = " must name the column to read" if field is None else f" is {field!r}, but no column has that name"
        raise OptionError(Option("field"), f"{problem}. Row {widest.header + 1} has: {names}.")
    first = min(found, key=lambda layout: (_filled(layout) == 1, layout.header))  # a title may be the same word
    errors = []
    for layout in (layout for layout in found if layout[1:] == first[1:]):
        spaced = len(layout.names) > 1 and all(name.startswith(" ") for name in layout.names[1:])
        try:
            return layout, _checked(layout, list(_rows(text, layout.dialect | {"skipinitialspace": spaced})))
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _rows(text: str, dialect: dict[str, Any], strict: bool = True) -> Iterator[TableRow]:
    file, place, index = io.StringIO(text, newline=""), 0, 0
    try:
        for cells in csv.reader(iter(file.readline, ""), strict=strict, **dialect):
            whole, place, index = text[place : file.tell()], file.tell(), index + 1
            yield TableRow(cells, content := whole.rstrip("\r\n"), whole[len(content) :])
    except csv.Error as error:
        reason = f'its quotation marks do not pair up ({error}). Put the cell in quotes, and write each " in it as "".'
        raise InputError(reason, index) from error


def _start(text: str, dialect: dict[str, Any]) -> Iterator[list[str]]:
    with suppress(InputError):
        yield from (row.cells for row in islice(_rows(text, dialect, strict=False), TITLE_ROWS + 1))


def _checked(layout: TableShape, rows: list[TableRow]) -> list[TableRow]:
    for index, row in islice(enumerate(rows), layout.header, None):
        if any(cell.strip() for cell in row.cells[len(layout.names) :]):
            raise InputError(
                f"it has {len(row.cells)} cells, and the header has {len(layout.names)}. "
                f"Put a cell that contains {layout.dialect['delimiter']!r} in quotes, or name every column.",
                index,
            )
    return rows


def _column(layout: TableShape, field: str) -> int:
    names = layout.names
    found = [i for i, name in enumerate(names) if name == field]
    found = found or [i for i, name in enumerate(names) if _plain(name) == _plain(field)]
    if len(found) > 1:
        raise InputError(f"columns {found[0] + 1} and {found[1] + 1} are both {field!r}. Rename one.", layout.header)
    return found[0]


def _cell(dialect: dict[str, Any], end: str, text: str) -> str:
    text = "'" + text if FORMULA.match(text) else text
    # Between tabs, a quotation mark inside a cell is left bare, which suits readers that do not unquote too.
    special = r'\A"|[\t\r\n]' if dialect["delimiter"] == "\t" else rf'[",;\r\n{dialect["delimiter"]}]'
    quoted = "quoting" not in dialect and re.search(special, text)
    return ('"' + text.replace('"', '""') + '"' if quoted else text) + end


def _plain(name: str) -> str:
    return " ".join(normalize("NFKC", name).strip(' "').casefold().split())


def _filled(layout: TableShape) -> int:
    return sum(bool(name.strip()) for name in layout.names)
