"""Reading a glossary from a CSV or TSV, as a spreadsheet saves one."""

import csv
import io
import logging
import os
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from seqdraft.documents.glossary import Glossary, Terms, cached_glossary, spelling_key
from seqdraft.documents.languages import codes_by_name
from seqdraft.errors import SeqdraftError
from seqdraft.lines import codec_for, input_name, read_whole

log = logging.getLogger("seqdraft")

GlossarySource = Terms | os.PathLike[str]

TITLE_ROWS = 10  # the most rows above a header
TITLE = re.compile(r"\b(?:glos+a(?:ry|r|ire|rio)|terminolog\w+|term ?(?:base|list)|(?:do )?not (?:to )?translate)\b")
TERM = re.compile(
    r"(?:source |original )?terms?|words?|phrases?|source(?: text| language)?|original|begriffe?|terme|término"
)
TRANSLATION = re.compile(
    r"translations?|translated term|target(?: term| text| language)?|replacement|übersetzung|traduction|traducción"
)
REMARK = re.compile(r"|id|#|notes?|comments?|remarks?|descriptions?|definitions?|context|pos|part of speech|status")
NATIVE_NAMES = {
    name: code
    for code, names in {
        "en": "englisch anglais inglés",
        "de": "deutsch allemand alemán",
        "fr": "français französisch francés",
        "es": "español spanisch espagnol",
        "it": "italiano",
        "pt": "português",
        "nl": "nederlands",
        "ro": "română",
        "ru": "русский",
        "zh": "中文",
        "ja": "日本語",
    }.items()
    for name in names.split()
}


def glossary_of(source: GlossarySource, encoding: str | None = None) -> Glossary:
    return read_glossary(Path(source), encoding) if isinstance(source, os.PathLike) else cached_glossary(source)


def read_glossary(path: Path, encoding: str | None = None) -> Glossary:
    """`encoding` is the document's. It applies to a glossary that is not in UTF-8, UTF-16 or UTF-32."""
    name = input_name(path)
    return _parsed(_text(read_whole(path), encoding, name), path.suffix.lower() == ".tsv", name)


@lru_cache(maxsize=2)  # a program may name the same file in each call for one short text
def _parsed(text: str, tabs: bool, name: str) -> Glossary:
    rows = _rows(text, tabs, name)
    if header := _header(rows, name):
        first, term_column, translation_column = header
        width = len(rows[first - 1])
    else:
        first = _after_title(rows, name)
        term_column = min((at for row in rows[first:] for at, cell in enumerate(row) if cell), default=0)
        translation_column, width = term_column + 1, term_column + 2
    terms: dict[str, tuple[str, int]] = {}
    for number, cells in enumerate(rows[first:], first + 1):
        term, translation = ("".join(cells[at : at + 1]) for at in (term_column, translation_column))
        if any(cells[width:]):
            raise SeqdraftError(
                f"Row {number} of {name} has more than a term and its translation. Put a term that has a comma in "
                "quotes, or add a header that names the columns term and translation."
            )
        if translation and not term:
            raise SeqdraftError(f"Row {number} of {name} has the translation {translation!r:.60}, but no term. Add it.")
        earlier, row = terms.setdefault(spelling_key(term), (translation, number))
        if (earlier or term) != (translation or term):
            raise SeqdraftError(f"Rows {row} and {number} of {name} translate {term!r:.60} differently. Keep one.")
    if not terms.keys() - {""}:
        raise SeqdraftError(f"{name} has no terms. Give one a row, with any translation in the second column.")
    return Glossary((term, translation) for term, (translation, _) in terms.items() if term)


def _text(data: bytes, encoding: str | None, name: str) -> str:
    for codec in (codec_for(data, None), codec_for(data, encoding)):
        try:
            text = data.decode(codec)
        except UnicodeError:
            continue
        if "\0" not in text:
            return text.removeprefix("\ufeff")
    raise SeqdraftError(f'The glossary {name} is not valid UTF-8. Save it as "CSV UTF-8".')


def _rows(text: str, tabs: bool, name: str) -> list[list[str]]:
    """The delimiter is the one that splits the most rows. A comma loses a tie, since terms have commas most often."""
    if stated := re.match(r'"?sep=(.)"?(?=[\r\n])', text):  # a line that Excel obeys
        text = text[stated.end() :]
    lines = [line for line in re.sub(r'"[^"]*"', "x", text).splitlines() if line.strip()]
    splits = {each: sum(each in line for line in lines) for each in "\t;|,"}
    delimiter = stated[1] if stated else max(splits, key=splits.__getitem__)
    if tabs and not stated and (splits["\t"] or splits[delimiter] < max(2, len(lines))):
        delimiter = "\t"  # unless every row has another, a comma in a TSV is part of its term
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return [[cell.strip() for cell in row] for row in reader]
    except csv.Error as error:
        if delimiter == "\t":  # most programs do not quote between tabs
            return [[cell.strip() for cell in line.split("\t")] for line in text.splitlines()]
        raise SeqdraftError(
            f"Line {reader.line_num} of {name}: its quotation marks do not pair up ({error}). "
            'Put the cell in quotes, and write each " in it as "".'
        ) from error


def _header(rows: Sequence[list[str]], name: str) -> tuple[int, int, int] | None:
    """The first row of terms, their column, and that of their translations. A header is known by its names."""
    filled = [index for index, row in enumerate(rows) if any(row)]
    for index in filled[: TITLE_ROWS + 1]:
        names = [" ".join(re.sub(r"\(.*\)|[_:]", " ", cell.casefold()).split()) for cell in rows[index]]
        columns = [column for column, cell in enumerate(names) if not REMARK.fullmatch(cell)]
        terms, translations = ([at for at in columns if known.fullmatch(names[at])] for known in (TERM, TRANSLATION))
        # A row of language names could be terms, and a single name could be one. They count only at a table's top.
        top = index == filled[0] or not any(rows[index - 1]) or (len(columns) > 1 and _are_titles(rows[:index]))
        languages = [at for at in columns if top and _language(names[at])]
        if terms and translations:
            return index + 1, terms[0], translations[0]
        if terms and top and columns == terms[:1]:
            return index + 1, terms[0], max(map(len, rows))
        if top and len(columns) == 2 and terms == columns[:1] and names[terms[0]].endswith(("term", "terms")):
            return index + 1, columns[0], columns[1]
        chosen = [*terms[:1], *languages, *translations[:1]]
        if len(chosen) > 1 and len(chosen) == len(columns) and len({_language(names[at]) or at for at in chosen}) > 1:
            if len(chosen) > 2:
                raise SeqdraftError(
                    f"{name} has columns for {len(chosen)} languages. Keep the source's and the target's."
                )
            return index + 1, chosen[0], chosen[1]
    return None


def _after_title(rows: Sequence[list[str]], name: str) -> int:
    """The first row of terms in a file with no header.

    A title has one cell, as a term that is kept does. So only a row that calls the file a glossary is left out, and a
    row that merely stands apart is a term, with a warning.
    """
    filled = [(index, cells) for index, row in enumerate(rows) if (cells := list(filter(None, row)))]
    if len(filled) < 2 or len(filled[0][1]) > 1:
        return 0
    (top, [title]), (second, _) = filled[:2]
    if TITLE.search(title.casefold()):
        return top + 1
    if second > top + 1 and filled[-1][0] - second == len(filled) - 2:  # the only empty rows follow the first
        advice = "If it is a title, delete it, or put the header term,translation under it."
        log.warning("Row %d of %s, %.60r, is read as a term. %s", top + 1, name, title, advice)
    return 0


def _are_titles(rows: Sequence[list[str]]) -> bool:
    return len(rows) == 1 and sum(map(bool, rows[0])) == 1


def _language(name: str) -> str | None:
    """The code of the language that a column is named after, as "de", "de-DE", "German" or "Deutsch"."""
    codes = codes_by_name() | NATIVE_NAMES
    if found := re.fullmatch(r"([a-z]{2})(?:[- ][a-z]{2,4})?", name):
        return found[1] if found[1] in codes.values() else None
    return codes.get(name.removesuffix(" term"))
