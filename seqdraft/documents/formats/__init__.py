"""One file a format. Each has a function from a document's text to its passages."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from seqdraft.documents.formats import markdown, subtitles, table, text
from seqdraft.documents.passage import Passage


class Format(NamedTuple):
    passages: Callable[..., Iterable[Passage]]  # a table's also takes the `field`
    unit: str  # what a passage's number counts
    suffixes: tuple[str, ...]  # only for advice: a file's name never chooses its format


FORMATS = {
    "text": Format(text.passages, "line", (".text",)),
    "markdown": Format(markdown.passages, "line", (".md", ".markdown")),
    "srt": Format(partial(subtitles.passages, vtt=False), "cue", (".srt",)),
    "vtt": Format(partial(subtitles.passages, vtt=True), "cue", (".vtt",)),
    "csv": Format(partial(table.passages, delimiters=",;\t|"), "row", (".csv",)),
    "tsv": Format(partial(table.passages, delimiters="\t"), "row", (".tsv",)),
}
