"""One file a format. Each has a function from a document's text to its passages."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import PurePath
from typing import NamedTuple

from seqdraft.documents.formats import gettext, html, json, markdown, subtitles, table, text
from seqdraft.documents.formats.settings import FormatOptions
from seqdraft.documents.passage import Passage
from seqdraft.errors import Option, OptionError


class Format(NamedTuple):
    passages: Callable[[str, FormatOptions], Iterable[Passage]]
    unit: str  # what a passage's number counts
    suffixes: tuple[str, ...]  # of the files that have this format unless another is named
    states_language: bool = False  # so its passages depend on the output's language
    declared_encoding: Callable[[bytes], str | None] = lambda data: None


LINES = "lines"  # not a document: each line is one text, and the model reads all of it
FORMATS = {
    "text": Format(lambda content, _: text.passages(content), "line", ()),
    "markdown": Format(lambda content, _: markdown.passages(content), "line", (".md", ".markdown", ".mdx")),
    "html": Format(html.passages, "line", (".html", ".htm", ".xhtml"), True, html.declared_encoding),
    "po": Format(gettext.passages, "line", (".po", ".pot"), True, gettext.declared_encoding),
    "json": Format(json.passages, "line", (".json", ".jsonc", ".arb"), True),
    "srt": Format(partial(subtitles.passages, vtt=False), "cue", (".srt",)),
    "vtt": Format(partial(subtitles.passages, vtt=True), "cue", (".vtt",)),
    "csv": Format(partial(table.passages, delimiters=",;\t|"), "row", (".csv",)),
    "tsv": Format(partial(table.passages, delimiters="\t"), "row", (".tsv",)),
}
AS_PLAIN_TEXT = (
    "To rewrite it all the same, at the risk of its markup, give ",
    Option("format", "text"),
    " for paragraphs or ",
    Option("format", LINES),
    " for one text a line.",
)
# Structured files that no format here reads, with what to do. None has two letters that are a language's code, since
# corpora are named as news.de is.
UNSUPPORTED = {
    f".{suffix}": advice
    for suffixes, advice in (
        (
            "doc docx docm dotx odt fodt ott rtf pages pdf xps epub mobi fb2 ppt pptx ppsx odp odg idml",
            ("Save it as HTML or plain text.",),
        ),
        ("xls xlsx xlsm xlsb ods fods numbers parquet", ("Save it as CSV.",)),
        ("mo gmo", ("Make a PO file of it with msgunfmt.",)),
        ("ass ssa sub sbv smi ttml dfxp scc stl lrc", ("Convert it to SRT or WebVTT.",)),
        (
            "xml xlf xliff sdlxliff mqxliff tmx tbx resx resw plist stringsdict xcstrings strings properties svg dita "
            "ditamap docbook dbk yaml yml toml ini cfg json5 ftl rst rest tex latex ltx sty bib texi texinfo adoc "
            "asciidoc org textile wiki mediawiki typ pod rmd qmd ipynb eml mht mhtml shtml php jsp asp aspx erb vue "
            "svelte jinja j2 twig hbs jsx tsx js mjs css py xaml xsl xslt sgml rss atom ui glade xib storyboard wxl "
            "rc desktop hjson jsonld webmanifest cshtml razor ejs njk liquid mustache astro",
            AS_PLAIN_TEXT,
        ),
    )
    for suffix in suffixes.split()
}
# How some of them start, whatever their names.
OPENINGS = {
    re.compile(r"\s*(?:<\?xml[^<>]*>\s*)?(?:<!doctype html|<html[\s>])", re.IGNORECASE): (
        "HTML. Give ",
        Option("format", "html"),
        ", or ",
        Option("format", LINES),
        " for one text a line.",
    ),
    re.compile(r"\s*<(?:\?xml\s|!DOCTYPE\s|[\w:.-]+\s[^<>]*\bxmlns[:=]|(?:resources|xliff|tmx)[\s>])"): (
        "XML, which is not supported. ",
        *AS_PLAIN_TEXT,
    ),
    re.compile(r"\{\\rtf\d"): ("RTF, which is not supported. Save it as HTML or plain text.",),
    re.compile(r"\s*\\documentclass\b"): ("LaTeX, which is not supported. ", *AS_PLAIN_TEXT),
}


def format_of(path: PurePath | None) -> str | None:
    """The format that a file's extension stands for, if any. That of another structured file is an error."""
    suffix = path.suffix.lower() if path else ""
    if suffix in UNSUPPORTED:
        raise OptionError(f"{path} is a {suffix} file, and that format is not supported. ", *UNSUPPORTED[suffix])
    return next((name for name, format in FORMATS.items() if suffix in format.suffixes), None)


def check_plain(start: str, name: str) -> None:
    """For an input whose format nothing names, and which is about to be read as plain text."""
    for opening, advice in OPENINGS.items():
        if opening.match(start.removeprefix("\ufeff")):
            raise OptionError(f"The start of {name} shows that it is ", *advice)
