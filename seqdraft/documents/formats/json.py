"""Locale files in JSON. Each string value is a message, and everything else stays as it is spelt."""

import json
import re
from collections.abc import Iterator
from functools import partial

from seqdraft.documents.formats.message import read_message
from seqdraft.documents.formats.settings import FormatOptions
from seqdraft.documents.passage import Passage, line_ends, placed, replacement
from seqdraft.errors import InputError, Option

MAX_DEPTH = 200
STRING = r'"(?:[^"\\]++|\\.)*+"?'
# Editors allow comments and a last comma, and so do browsers in an extension's messages.
COMMENT = r"//[^\r\n]*+|/\*.*?(?:\*/|\Z)"
TOKEN = re.compile(rf"{STRING}|[\[\]{{}}:,]", re.DOTALL)
COMMENTS = re.compile(rf"(?P<string>{STRING})|{COMMENT}", re.DOTALL)
LAST_COMMAS = re.compile(rf"(?P<string>{STRING})|,(?=\s*+[\]}}])", re.DOTALL)
IS_KEY = re.compile(r"\s*+:")
ESCAPE = re.compile(r"\\u[dD][89abAB]..\\u[dD][c-fC-F]..|\\u....|\\.")
ESCAPED_LETTER = re.compile(r"\\u(?!00[0-7])[0-9a-fA-F]{4}")


def passages(text: str, reading: FormatOptions) -> Iterator[Passage]:
    strict = _blanked(LAST_COMMAS, _blanked(COMMENTS, text))
    values = list(_values(strict))  # which checks the depth first, since the parser recurses
    _check(strict)
    # A file that escapes all that is not ASCII goes on doing so.
    encoding = "ascii" if text.isascii() and ESCAPED_LETTER.search(text) else reading.encoding or "utf-8"
    return placed(text, filter(None, (_passage(key, value, encoding, reading.language) for key, value in values)))


def _blanked(pattern: re.Pattern[str], text: str) -> str:
    """With spaces in place of each match that is not a string, so that offsets and lines stay."""
    return pattern.sub(lambda found: found["string"] or re.sub(r"[^\r\n]", " ", found[0]), text)


def _check(text: str) -> None:
    try:
        json.loads(text if text.strip() else "{}", parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        advice = ("For JSON Lines, name the text to read with ", Option("field"), ".")
        reason = f"it is not valid JSON ({error.msg.removesuffix(' at')}, column {error.colno}). "
        fix = advice if error.msg == "Extra data" else ("Correct it there.",)
        raise InputError((reason, *fix), line_ends(text, 0, error.pos)) from error


def _values(text: str) -> Iterator[tuple[str, re.Match[str]]]:
    """Each string value with its key, less those in the metadata of ARB and MediaWiki: objects whose key has an @."""
    key, depth, metadata = "", 0, None  # the last is the depth at which such an object opened
    for token in TOKEN.finditer(text):
        if token[0] in "[{":
            metadata = depth if metadata is None and key.startswith('"@') else metadata
            if (depth := depth + 1) > MAX_DEPTH:
                reason = f"JSON may be nested {MAX_DEPTH} deep, and this is deeper. Flatten it."
                raise InputError(reason, line_ends(text, 0, token.start()), limit=MAX_DEPTH)
        elif token[0] in "]}":
            depth -= 1
            metadata = None if metadata == depth else metadata
        elif token[0] == ":":
            continue
        elif token[0] != "," and IS_KEY.match(text, token.end()):
            key = token[0]
            continue
        elif token[0] != "," and metadata is None:
            yield key, token
        key = ""


def _passage(key: str, token: re.Match[str], encoding: str, language: str | None) -> Passage | None:
    raw, start = token[0][1:-1], token.start() + 1
    if key == '"@@locale"' and language:
        return replacement(start, raw, language.replace("-", "_"))
    if key.startswith('"@@') or key == '"$schema"' or not any(map(str.isalpha, value := json.loads(token[0]))):
        return None
    parts, escape = read_message(value)
    return Passage(0, "", parts, escape, partial(_spelling, value, raw, encoding), start, raw=raw)


def _spelling(old: str, raw: str, encoding: str, new: str) -> str:
    """A character that the source escaped, such as the slash in `<\\/b>`, is escaped in the same way."""
    if new == old:
        return raw
    escapes = {json.loads(f'"{escape}"'): escape for escape in set(ESCAPE.findall(raw))}
    for character in set(new) - escapes.keys():
        escapes[character] = json.dumps(character, ensure_ascii=not character.encode(encoding, "ignore"))[1:-1]
    return "".join(map(escapes.__getitem__, new))
