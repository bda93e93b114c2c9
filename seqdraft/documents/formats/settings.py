"""What a format is told beside its document's text."""

from typing import NamedTuple


class FormatOptions(NamedTuple):
    field: str | None = None  # a table's column
    language: str | None = None  # the output's, as a tag of BCP 47
    encoding: str | None = None  # the file's, which the output will have too. A string has none.
    max_line_width: int | None = None  # of subtitles
