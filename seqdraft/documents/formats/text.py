"""Plain text: paragraphs, hard-wrapped or not, with lists and headings among them."""

import re
from collections.abc import Iterator
from itertools import groupby, pairwise

import regex

from seqdraft.documents.markup import marked, pattern
from seqdraft.documents.passage import Kept, Part, Passage, Role
from seqdraft.lines import LINE

BULLET = r"(?:[-*+•–—>\#]++|\(?(?:\d{1,3}(?:\.\d+)*|[a-z])[.)])[^\S\n]+"
LAYOUT = rf"""(?P<STOP> (?<![^\n])(?:{BULLET})+ | \t | [^\S\n]{{3,}} | (?<!\S)\|(?!\S) )
       | (?P<OPEN> (?<!\S)[*_]++(?=\w) ) | (?P<CLOSE> (?<=\S)[*_]++(?!\w) )"""
BOOLEAN_ATTRIBUTES = (
    "allowfullscreen|async|autofocus|autoplay|checked|controls|defer|disabled|download|hidden|loop|multiple|muted|noshade"
    "|novalidate|nowrap|open|readonly|required|selected"
)
# Words between angle brackets, as in <standard input>, are prose. A tag has one word, an attribute or an end tag.
PHRASE = rf"""
    (?P<OPEN> <(?=(?P<word>\p{{L}}[\w'’-]*+)(?!(?:\ (?i:{BOOLEAN_ATTRIBUTES}))++>)(?:,?\ [\w'’-]++)++[.!?…]*+>)
              (?!.{{0,2000}}?</(?P=word)>) )
  | (?P<CLOSE> >(?<=<\p{{L}}[\w'’-]*(?:,?\ [\w'’-]+)+[.!?…]*>) )
"""
KEPT = pattern(first=PHRASE, last=LAYOUT)
EDGES = re.compile(r"(\s*(?:>\s*)*)(.*)", re.DOTALL)  # indentation and the marks of a quoted mail, then the text
FULL = 0.75  # of a paragraph's widest line: a line that had room for the next word within this was ended on purpose
NARROW = 20  # characters. Nobody wraps to less, so single words there are a list.


def passages(text: str) -> Iterator[Passage]:
    place = 0
    for blank, group in groupby(enumerate(LINE.finditer(text), 1), lambda line: not line[1][1].strip()):
        if not blank:
            numbers, lines = zip(*group, strict=True)
            start, end = lines[0].start(), lines[-1].end(1)
            yield Passage(numbers[0], text[place:start], parts(text[start:end]), start=start)
            place = end
    yield Passage(0, text[place:])


def parts(text: str, kept: regex.Pattern[str] = KEPT) -> list[Part]:
    """Of a paragraph, a table's cell or a message."""
    spans = []
    for line in LINE.finditer(text):
        content = EDGES.sub(r"\2", line[1], count=1)
        spans.append((start := line.end(1) - len(content), start + len(content.rstrip())))
    if not spans:
        return []
    lines = [text[start:end] for start, end in spans]
    width = max(map(len, lines))
    breaks = [
        Kept(text[one[1] : other[0]], Role.WRAP if _wrapped(line, following, width) else Role.STOP)
        for (one, other), (line, following) in zip(pairwise(spans), pairwise(lines), strict=True)
    ]
    lead, tail = Kept(text[: spans[0][0]], Role.STOP), Kept(text[spans[-1][1] :], Role.STOP)
    return [lead, *marked("\n".join(lines), breaks, kept), tail]


def _wrapped(line: str, following: str, width: int) -> bool:
    if not line or not any(map(str.isalnum, following)):
        return False
    if width < NARROW and " " not in line:
        return False
    full = len(line) + 1 + len(following.split()[0]) > FULL * width
    return following[0].islower() or (full and (len(line.split()) > 3 or len(line) > 24))
