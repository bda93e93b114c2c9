"""One file a format. Each has a function from a document's text to its passages."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import PurePath
from typing import NamedTuple

from seqdraft.documents.formats import markdown, subtitles, table, text
from seqdraft.documents.passage import Passage


class Format(NamedTuple):
    passages: Callable[..., Iterable[Passage]]  # a table's also takes the `field`
    unit: str  # what a passage's number counts
    suffixes: tuple[str, ...]  # of the files that have this format unless another is named


LINES = "lines"  # not a document: each line is one text, and the model reads all of it
FORMATS = {
    "text": Format(text.passages, "line", ()),
    "markdown": Format(markdown.passages, "line", (".md", ".markdown", ".mdx")),
    "srt": Format(partial(subtitles.passages, vtt=False), "cue", (".srt",)),
    "vtt": Format(partial(subtitles.passages, vtt=True), "cue", (".vtt",)),
    "csv": Format(partial(table.passages, delimiters=",;\t|"), "row", (".csv",)),
    "tsv": Format(partial(table.passages, delimiters="\t"), "row", (".tsv",)),
}


def format_of(path: PurePath | None) -> str | None:
    """The format that a file's extension stands for, if any."""
    suffix = path.suffix.lower() if path else ""
    return next((name for name, format in FORMATS.items() if suffix in format.suffixes), None)
