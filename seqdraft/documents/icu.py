"""ICU's arguments that have branches, as in `{count, plural, one {# file} other {# files}}`.

They are found inside other prose, and by their offsets, which no library for whole messages does.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import regex

from seqdraft.errors import SeqdraftError

MAX_DEPTH = 32
HEAD = r"\{\s*+[\w.$-]++\s*+,\s*+(?P<kind>plural|selectordinal|select)\s*+,"
ARGUMENT = regex.compile(rf"{HEAD}\s*+(?:offset\s*+:\s*+\d++)?")
SELECTOR = regex.compile(r"\s*+[^\s{}]++\s*+\{")
END = regex.compile(r"\s*+\}")
QUOTED = r"'[{}\#](?:[^']|'')*+'"  # apostrophes make syntax literal
SYNTAX = regex.compile(rf"''|{QUOTED}|[{{}}]")


class Argument(NamedTuple):
    end: int
    branches: list[tuple[int, int]]  # where the text of each starts and ends. A malformed argument has none.
    plural: bool  # in its branches, # stands for the number


def read_argument(text: str, start: int) -> Argument:
    """The one whose head is at `start`. A malformed one ends where its braces balance, or else with the text."""
    head = ARGUMENT.match(text, start)
    assert head is not None
    place, branches = head.end(), []
    while (selector := SELECTOR.match(text, place)) and (close := _closing_brace(text, selector.end())) < len(text):
        branches.append((selector.end(), close))
        place = close + 1
    if branches and (end := END.match(text, place)):
        return Argument(end.end(), branches, head["kind"] != "select")
    return Argument(min(_closing_brace(text, place) + 1, len(text)), [], False)


def _closing_brace(text: str, start: int) -> int:
    depth = 0
    for found in SYNTAX.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(found[0], 0)
        if depth < 0:
            return found.start()
        if depth >= 2 * MAX_DEPTH:  # an argument opens one brace, and its branch another
            near = text[max(0, start - 40) : start + 20].replace("\0", "")
            raise SeqdraftError(f"ICU arguments may be nested {MAX_DEPTH} deep, and {near!r} has more. Split it.")
    return len(text)


@cache
def escaper(plural: bool) -> Callable[[str], str]:
    """For the words of a message. An apostrophe is doubled only where it would start a quotation."""
    special = "[{}#]" if plural else "[{}]"
    return partial(regex.compile(rf"(?P<syntax>{special}(?:{special}|')*+)|'(?=['{{}}#<>|]|\Z)|(?<=')'").sub, _quoted)


def _quoted(found: regex.Match[str]) -> str:
    doubled = found[0].replace("'", "''")
    return f"'{doubled}'" if found["syntax"] else doubled
