"""The public `generate_document`."""

import os
from pathlib import Path
from typing import Any, overload

from seqdraft.documents.document import Document
from seqdraft.documents.notes import Notes
from seqdraft.documents.rewriter import Rewriter, check_split
from seqdraft.errors import Option, OptionError
from seqdraft.generator import Generator
from seqdraft.lines import read_whole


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
    **options: Any,
) -> str | bytes:
    """The document with its prose put through the model, a sentence at a time, and all else as it was.

    A string is the document itself, and gives a string. Bytes or a `Path` give bytes in the same encoding.
    `format` is text, markdown, srt, vtt, csv or tsv, and `field` names a table's column. `split="chunks"` gives the
    model as many sentences as fit. `split` with no format does the splitting alone, and keeps nothing from the
    model; with neither, the format is text. Further options are those of `Generator.generate`.
    """
    check_split(split, options)
    rewriter, name = Rewriter(generator, split, options), "the document"
    if isinstance(document, os.PathLike):
        name, document = os.fspath(document), read_whole(Path(document))
    if not isinstance(document, str | bytes):
        raise OptionError(Option("document"), f" must be a string, bytes or a Path, not {type(document).__name__}.")
    whole = split is not None and format is None
    parsed = Document(document, format or "text", field, encoding, name)
    passages, notes = parsed.lines() if whole else parsed.passages, Notes(parsed.unit)
    with parsed.numbering(passages):
        answers = rewriter.lines([line.text for line in passages]) if whole else rewriter.passages(passages)
    for passage, answer in zip(passages, answers, strict=True):
        notes.add(passage.number, *answer)
    notes.warn()
    texts = [answer.result.text for answer in answers]
    if isinstance(document, str):
        return "".join(passage.written(text) for passage, text in zip(passages, texts, strict=True))
    return b"".join(map(parsed.encoded, passages, texts))
