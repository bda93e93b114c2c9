"""The public `generate_document`, and the same for the server."""

import os
from codecs import BOM_UTF8
from pathlib import Path
from typing import Any, NamedTuple, overload

from seqdraft.documents.document import Document
from seqdraft.documents.formats import LINES, check_plain, format_of
from seqdraft.documents.formats.settings import FormatOptions
from seqdraft.documents.glossary import Terms, cached_glossary
from seqdraft.documents.glossary_file import GlossarySource, glossary_of
from seqdraft.documents.notes import Notes
from seqdraft.documents.passage import Passage
from seqdraft.documents.rewriter import Generate, Rewriter, combined
from seqdraft.errors import Option, OptionError
from seqdraft.generator import Generator, session_of
from seqdraft.lines import read_whole
from seqdraft.runtime.result import Result
from seqdraft.runtime.text.edits import Edit

WINDOW = 4096  # passages in one call of the model. Their sentences take many times the memory of their text.


class Rewrite(NamedTuple):
    result: Result  # its text is the new document, and its tokens are those of all the sentences
    edits: tuple[Edit, ...]  # with offsets into the document as it was given
    warnings: list[str]
    source_tokens: int


@overload
def generate_document(generator: Generator, document: str, *args: Any, **options: Any) -> str: ...
@overload
def generate_document(
    generator: Generator, document: bytes | os.PathLike[str], *args: Any, **options: Any
) -> bytes: ...
def generate_document(
    generator: Generator,
    document: str | bytes | os.PathLike[str],
    format: str | None = None,
    *,
    field: str | None = None,
    split: str | None = None,
    encoding: str | None = None,
    glossary: GlossarySource | None = None,
    max_line_width: int | None = None,
    **options: Any,
) -> str | bytes:
    """The document with its prose put through the model, a sentence at a time, and all else as it was.

    A string is the document itself, and gives a string. Bytes or a `Path` give bytes in the same encoding.
    `format` is text, markdown, html, po, json, srt, vtt, csv, tsv or lines, and `field` names a table's column.
    `split="chunks"` gives the model as many sentences as fit. With no format, a path's extension gives it. Failing that
    it is text, or with `split` it is lines, which keeps nothing from the model but the glossary's terms.

    `glossary` is a list of terms to keep, a mapping from terms to their translations, or the `Path` of a CSV or TSV.
    `max_line_width` is for subtitles. Further options are those of `Generator.generate`.
    """
    terms = None if glossary is None else glossary_of(glossary, encoding)
    rewriter, name = Rewriter(session_of(generator), generator.generate, split, options, terms), "the document"
    if isinstance(document, os.PathLike):
        path = Path(document)
        name, format, document = os.fspath(document), format or format_of(path), read_whole(path)
    if not isinstance(document, str | bytes):
        raise OptionError(Option("document"), f" must be a string, bytes or a Path, not {type(document).__name__}.")
    named, format = format, format or (LINES if split else "text")
    reading = FormatOptions(field, rewriter.target, encoding, max_line_width)
    parsed = Document(document, "text" if format == LINES else format, reading, name)
    if not named:
        check_plain(parsed.passages[0].before + parsed.passages[0].text, name)
    results, notes = _results(rewriter, parsed, parsed.lines() if format == LINES else None)
    notes.warn()
    if isinstance(document, str):
        return "".join(passage.written(result.text) for passage, result in results.items())
    data = b"".join(parsed.encoded(passage, result.text) for passage, result in results.items())
    return BOM_UTF8 + data if parsed.needs_mark and not data.isascii() else data


def rewrite(
    generator: Generator,
    text: str,
    format: str | None = None,
    *,
    field: str | None = None,
    split: str | None = None,
    glossary: Terms | None = None,
    max_line_width: int | None = None,
    generate: Generate | None = None,
    **options: Any,
) -> Rewrite:
    """As `generate_document` for a string, with all that a caller may want to report. It logs no warning.

    With neither `format` nor `split`, the model reads the text whole. No argument is ever taken for a path.
    """
    read: list[str] = []

    def recorded(sources: list[str], **given: Any) -> list[Result]:
        read.extend(sources)
        return (generate or generator.generate)(sources, **given)

    terms = None if glossary is None else cached_glossary(glossary)
    rewriter = Rewriter(session_of(generator), recorded, split, options, terms)
    plain = format in (None, LINES)
    parsed = Document(
        text, "text" if plain else str(format), FormatOptions(field, rewriter.target, None, max_line_width)
    )
    lines = None if not plain else parsed.lines() if format or split else [Passage(1, "", text)]
    results, notes = _results(rewriter, parsed, lines)
    new = "".join(passage.written(result.text) for passage, result in results.items())
    changes = tuple(edit for passage, result in results.items() for edit in parsed.edits(passage, result.text))
    return Rewrite(combined(new, list(results.values())), changes, notes.messages(), rewriter.source_tokens(read))


def _results(
    rewriter: Rewriter, document: Document, lines: list[Passage] | None
) -> tuple[dict[Passage, Result], Notes]:
    """Of a document's passages, or else of its `lines`."""
    passages, notes = lines or document.passages, Notes(document.unit)
    if len(passages) > WINDOW:  # a sentence that is too long fails now, and not after the windows before it
        for passage in passages:
            with document.numbering([passage]):
                rewriter.check(passage.text if lines else passage)
    results: dict[Passage, Result] = {}
    for window in (passages[start : start + WINDOW] for start in range(0, len(passages), WINDOW)):
        with document.numbering(window):
            answers = rewriter.lines([line.text for line in window]) if lines else rewriter.passages(window)
        for passage, answer in zip(window, answers, strict=True):
            notes.add(passage.number, *answer)
            results[passage] = answer.result
    return results, notes
