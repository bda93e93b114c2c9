"""Reading input files: text with one item a line, or JSON Lines."""

import codecs
import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from seqdraft.errors import OptionError, Part, SeqdraftError

LINE = re.compile(r"(?!\Z)([^\r\n]*)(\r*\n|\r|\Z)")  # its text and its end
PIECE = 1 << 20  # characters read at a time
LONGEST = 1 << 28  # characters in a line, so that a file without line ends cannot fill the memory

# A decoder fails a whole buffer at once. Marking the place instead, with a character that valid text
# never has, gives the error its line number and lets the lines before it through.
UNDECODABLE = "\udfff"
codecs.register_error("seqdraft.mark", lambda error: (UNDECODABLE, error.end))


# The first bytes of files that are not text in any encoding.
SIGNATURES = {
    b"PK\x03\x04": "a ZIP archive, such as a .docx, .odt or .xlsx",
    b"\xd0\xcf\x11\xe0": "a document of Microsoft Office",
    b"%PDF-": "a PDF",
    b"\xde\x12\x04\x95": "a compiled catalog of gettext",
}


class Line(NamedTuple):
    number: int  # from 1
    text: str
    record: dict[str, Any] | None = None  # the whole object, in JSON Lines

    @property
    def blank(self) -> bool:
        return not self.text or self.text.isspace()


def read_lines(path: Path | None, encoding: str | None = None, field: str | None = None) -> Iterator[Line]:
    """Every line of a file, blank ones too, as it arrives. None or `-` is standard input.

    With `field`, each line that is not blank is a JSON object, and the text is that field's.
    """
    number = 0
    try:
        with _opened(path) as binary, _decoded(binary, encoding) as stream:
            check_signature(binary.peek(8), input_name(path))
            for number, text in enumerate(_split(stream, path), 1):
                if encoding is None and "\0" in text:
                    raise line_error(
                        path,
                        number,
                        "it has NUL bytes, so the file may be compressed, binary or UTF-16. "
                        "Name its encoding, as in --encoding utf-16-le, or keep the NULs with --encoding utf-8.",
                    )
                if UNDECODABLE in text:
                    raise line_error(
                        path,
                        number,
                        f"it is not valid {stream.encoding.upper()}. Name its encoding, as in --encoding cp1252.",
                    )
                line = Line(number, text.removeprefix("\ufeff"))  # on any line, since files get concatenated
                yield line if field is None or line.blank else _parsed(path, line, field)
    except UnicodeError as error:  # from the few codecs that fail without asking the error handler
        raise line_error(path, number + 1, f"it is not valid {encoding} ({error}). Try another --encoding.") from error


def read_whole(path: Path | None) -> bytes:
    with _opened(path) as binary:
        if len(data := binary.read(LONGEST + 1)) > LONGEST:
            raise SeqdraftError(f"A document may have {LONGEST:,} bytes, and {input_name(path)} has more. Split it.")
    check_signature(data, input_name(path))
    return data


def check_signature(start: bytes, name: str) -> None:
    for kind in (kind for signature, kind in SIGNATURES.items() if start.startswith(signature)):
        raise SeqdraftError(
            f"That format is not supported: {name} is {kind}. Save its text as plain text, HTML or CSV."
        )


def text_field(path: Path | None, line: Line, field: str, *, optional: bool = False) -> str | None:
    """A text in a line's record. `a.b` is the field `b` of the object `a`, unless a field has that very name."""
    value: Any = line.record or {}
    for key in [field] if field in value else field.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    if isinstance(value, str) or (value is None and optional):
        return value
    if value is None:
        names = ", ".join(repr(name[:40]) for name in list(line.record or {})[:12]) or "none"
        raise line_error(path, line.number, f"the field {field!r} is missing or null. Its fields are: {names}.")
    kind = {dict: "an object", list: "a list", bool: "true or false"}.get(type(value), "a number")
    raise line_error(path, line.number, f"the field {field!r} is {kind}. Name a field that holds a string.")


def is_stdin(path: Path | None) -> bool:
    return path is None or str(path) == "-"


def input_name(path: Path | None) -> str:
    return "standard input" if is_stdin(path) else str(path)


def line_error(path: Path | None, number: int, *reason: Part) -> SeqdraftError:
    return SeqdraftError(f"Line {number} of {input_name(path)}: ", *reason)


def codec_for(start: bytes, encoding: str | None) -> str:
    """The codec for data that starts so: the one named, or else UTF-8, -16 or -32. It never guesses at others.

    The name has the byte order, so a byte order mark is read as any other character, and can be written back.
    """
    try:
        name = codecs.lookup(encoding or json.detect_encoding(start)).name.removesuffix("-sig")
        "".encode(name).decode(name)  # some codecs, such as hex, are not for text
    except (LookupError, ValueError) as error:
        raise OptionError(f"Unknown encoding {encoding!r}. Use one such as utf-8, utf-16 or cp1252.") from error
    if name in ("utf-16", "utf-32"):
        name += "-be" if start.startswith("\ufeff".encode(f"{name}-be")) else "-le"
    return name


@contextmanager
def _opened(path: Path | None) -> Iterator[io.BufferedReader]:
    try:
        with _stdin() if path is None or is_stdin(path) else path.expanduser().open("rb") as file:
            yield file
    except OSError as error:
        raise SeqdraftError(f"Could not read {input_name(path)}: {error.strerror or error}.") from error


def _stdin() -> io.BufferedReader:
    if sys.stdin is None:
        raise SeqdraftError("Standard input is closed. Name a file with -i.")
    try:
        descriptor = sys.stdin.fileno()
    except io.UnsupportedOperation:  # replaced by something in memory
        return io.BufferedReader(io.BytesIO(sys.stdin.buffer.read()))
    # Not sys.stdin itself: Python aborts at exit if another thread is still waiting on that.
    return open(descriptor, "rb", closefd=False)


def _decoded(binary: io.BufferedReader, encoding: str | None) -> io.TextIOWrapper:
    return io.TextIOWrapper(binary, codec_for(binary.peek(4), encoding), "seqdraft.mark", newline="\n")


def _split(stream: io.TextIOWrapper, path: Path | None) -> Iterator[str]:
    """Lines end at LF or CRLF. A lone CR ends one only in a file that has no LF in its first megabyte.

    Corpora have stray CRs, form feeds and U+2028 inside lines, and splitting there would misalign them.
    """
    piece = stream.readline(PIECE)
    end = "\r" if "\n" not in piece and "\r" in piece else "\n"
    held: list[str] = []
    number = size = 0
    while piece:
        *finished, rest = piece.split(end)
        for part in finished:
            line, held, size = "".join([*held, part]), [], 0
            number += 1
            yield line.strip("\r\n")
        if rest:
            held.append(rest)
            if (size := size + len(rest)) > LONGEST:
                raise line_error(path, number + 1, f"it has over {LONGEST:,} characters. Give one item a line.")
        piece = stream.readline(PIECE)
    if (last := "".join(held)) not in ("", "\ufeff"):
        yield last.strip("\r\n")


def _parsed(path: Path | None, line: Line, field: str) -> Line:
    advice = "--field reads JSON Lines: one whole object a line."
    try:
        record = json.loads(line.text)
    except (ValueError, RecursionError) as error:
        problem = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise line_error(path, line.number, f"it is not JSON ({problem}). {advice}") from error
    if not isinstance(record, dict):
        raise line_error(path, line.number, f"it is not a JSON object. {advice}")
    line = line._replace(record=record)
    return line._replace(text=text_field(path, line, field) or "")
