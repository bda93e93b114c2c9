"""CSV and TSV. Each row is written as it was read, with one more cell."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, count, islice
from typing import Any, NamedTuple
from unicodedata import normalize

from seqdraft.documents.formats.settings import FormatOptions
from seqdraft.documents.formats.text import parts
from seqdraft.documents.notes import Note
from seqdraft.documents.passage import Passage
from seqdraft.errors import InputError, Option, OptionError
from seqdraft.lines import LINE

TITLE_ROWS = 50  # the most rows above the header
FORMULA = re.compile(r"(?![-+]?[\d.,]+%?\Z)(?:[\t\r]|\s*[-+=@＝＋－＠])")  # a plain number is none
MERGED = Note("A quotation runs over several lines that look like rows, and was read as one cell, on {}.")


class TableRow(NamedTuple):
    cells: list[str]
    text: str
    end: str


class TableShape(NamedTuple):
    dialect: dict[str, Any]  # for `csv.reader`
    header: int
    names: list[str]


@dataclass(frozen=True, eq=False, kw_only=True)
class Cell(Passage):
    """Its new text goes into a column of its own. Its edits are those that would change it where it is."""

    raw: str
    dialect: dict[str, Any]

    def in_place(self, text: str) -> tuple[str, str]:
        if text == self.text:
            return self.raw, self.raw
        guarded = text if FORMULA.match(self.text) else _as_text(text)
        return self.raw, _quoted(self.dialect, guarded, always=self.raw != self.text)


def passages(text: str, reading: FormatOptions, delimiters: str) -> Iterator[Passage]:
    if not text.strip():
        yield Passage(0, text)
        return
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    layout, rows = _read(text, reading.field, delimiters)
    column, width = _column(layout, reading.field or ""), max(len(row.cells) for row in rows[layout.header :])
    taken = {_plain(name) for name in layout.names}
    name = next(name for n in count(1) if (name := "output" if n == 1 else f"output_{n}") not in taken)
    starts = accumulate((len(row.text + row.end) for row in rows), initial=0)
    for index, (row, start) in enumerate(zip(rows, starts, strict=False)):
        if index < layout.header or not row.text.strip(" "):
            yield Passage(index + 1, row.text + row.end)
            continue
        before = row.text + layout.dialect["delimiter"] * (width - len(row.cells) + 1)
        if index == layout.header:
            yield Passage(index + 1, before + name + row.end)
        else:
            cell = row.cells[column] if column < len(row.cells) else ""
            offset, raw = _raw_cell(row, column, layout.dialect)
            yield Cell(
                index + 1,
                before,
                parts(cell),
                finish=partial(_cell, layout.dialect, row.end),
                start=start + offset,
                notes=frozenset([MERGED] if _merges_rows(layout, row) else []),
                raw=raw,
                dialect=layout.dialect,
            )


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
    errors, readings = [], []
    for layout in (layout for layout in found if layout[1:] == first[1:]):
        spaced = len(layout.names) > 1 and all(name.startswith(" ") for name in layout.names[1:])
        layout = layout._replace(dialect=layout.dialect | {"skipinitialspace": spaced})
        try:
            rows = _checked(layout, list(_rows(text, layout.dialect)))
        except InputError as error:
            errors.append(error)
            continue
        readings.append((layout, rows))
        if layout.dialect["delimiter"] != "\t" or len(layout.names) == 1:
            return layout, rows
        if not any(_merges_rows(layout, row) or _merges_cells(layout, row) for row in rows[layout.header :]):
            return layout, rows
    if readings:  # between tabs, quotation marks that would swallow cells are only text
        return readings[-1]
    raise errors[0]


def _merges_rows(layout: TableShape, row: TableRow) -> bool:
    """Whether a row has several lines that would be rows themselves, were its quotation marks only text."""
    widths = [line[1].count(layout.dialect["delimiter"]) + 1 for line in LINE.finditer(row.text) if line[1].strip()]
    if len(widths) < 2 or (len(layout.names) == 1 and layout.dialect["delimiter"] != "\t"):
        return False
    full = [width == len(layout.names) for width in widths]
    return full[0] and sum(full) > len(full) / 2


def _merges_cells(layout: TableShape, row: TableRow) -> bool:
    return len(row.cells) < len(layout.names) == row.text.count("\t") + 1


def _raw_cell(row: TableRow, column: int, dialect: dict[str, Any]) -> tuple[int, str]:
    """Where a cell is in its row's text, and how it is spelt there."""
    start, raw = -1, ""
    for cell in row.cells[: column + 1]:
        start += len(raw) + 1
        while dialect["skipinitialspace"] and row.text.startswith(" ", start):
            start += 1
        quoted = "quoting" not in dialect and row.text.startswith('"', start)
        raw = _quoted(dialect, cell, always=True) if quoted else cell
    return (start, raw) if column < len(row.cells) else (len(row.text), "")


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
    return _quoted(dialect, _as_text(text)) + end


def _as_text(text: str) -> str:
    """So that a spreadsheet does not take it for a formula."""
    return "'" + text if FORMULA.match(text) else text


def _quoted(dialect: dict[str, Any], text: str, always: bool = False) -> str:
    # Between tabs, a quotation mark inside a cell is left bare, which suits readers that do not unquote too.
    special = r'\A"|[\t\r\n]' if dialect["delimiter"] == "\t" else rf'[",;\r\n{dialect["delimiter"]}]'
    quoted = "quoting" not in dialect and (always or re.search(special, text))
    return '"' + text.replace('"', '""') + '"' if quoted else text


def _plain(name: str) -> str:
    return " ".join(normalize("NFKC", name).strip(' "').casefold().split())


def _filled(layout: TableShape) -> int:
    return sum(bool(name.strip()) for name in layout.names)
