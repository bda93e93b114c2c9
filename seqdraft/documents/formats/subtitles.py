"""SubRip and WebVTT. Only a cue's text is read: the libraries for them would write the rest back in their own way."""

import html
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from seqdraft.documents.markup import marked, pattern
from seqdraft.documents.passage import LINE, Kept, Passage, Role
from seqdraft.errors import Option, OptionError

TIMES = re.compile(r"[\s\ufeff]*-?\d+:\d[\d:.,\s]*[-–—]+\s*>")
SOUND_END = ("]", "♪")  # as in [door closes], which is no part of the next line's sentence
SPEAKER = re.compile(r"(?:<[^<>]*>|\{[^{}]*\})*(?:[-–—♪\[]|>>|&gt;|[A-Z][A-Z ]+:)|<v[ .]")  # starts a line of its own
KEPT = pattern(r"(?P<STOP> (?<=(?:\A|\n)(?:<[^<>]*>|\{[^{}]*\})*)[-–—]++ | \\[Nh] )")
MOST_CUES = 3  # that one sentence is followed through: captions with no punctuation would otherwise be one sentence


class Cue(NamedTuple):
    number: int
    lines: list[tuple[int, int]]  # where each line's text starts and ends


def passages(text: str, vtt: bool) -> Iterator[Passage]:
    groups: list[list[Cue]] = []
    for cue in _cues(text, vtt):
        if groups and len(groups[-1]) < MOST_CUES and _runs_on(text, groups[-1][-1], cue):
            groups[-1].append(cue)
        else:
            groups.append([cue])
    place = 0
    for cues in groups:
        spans, firsts = [span for cue in cues for span in cue.lines], {cue.lines[0][0] for cue in cues}
        breaks = []
        for (_, end), (start, _) in pairwise(spans):
            apart = SPEAKER.match(text, start) or text[end - 1] in SOUND_END
            breaks.append(Kept(text[end:start], Role.SEAM if start in firsts else Role.STOP if apart else Role.WRAP))
        parts = marked("\n".join(text[start:end] for start, end in spans), breaks, KEPT)
        yield Passage(cues[0].number, text[place : spans[0][0]], parts, _escape_vtt if vtt else _escape_srt)
        place = spans[-1][1]
    yield Passage(0, text[place:])


def _cues(text: str, vtt: bool) -> Iterator[Cue]:
    """Those that have text."""
    lines = list(LINE.finditer(text))
    times = [index for index, line in enumerate(lines) if TIMES.match(line[1])]
    if not times and text.strip() and not (vtt and text.lstrip().startswith("WEBVTT")):
        raise OptionError(
            "No line has a cue's times, as in 00:00:01,000 --> 00:00:03,000. Check ", Option("format"), "."
        )
    vtt = vtt or text.lstrip().startswith("WEBVTT")
    for count, (first, end) in enumerate(pairwise([*times, len(lines)]), 1):
        body = lines[first + 1 : end]
        filled = [line for line in body if line[1].strip()]
        if end < len(lines) and filled and _number(filled[-1]) and (not vtt or filled[-1] is body[-1]):
            body = body[: body.index(filled[-1])]  # the next cue's, with or without a blank line before it
        if vtt:  # after an empty line come comments, styles and the next cue's name
            body = body[: _text_end([line[1] for line in body], end < len(lines))]
        spans = [
            (line.end(1) - len(line[1].lstrip()), line.start() + len(line[1].rstrip()))
            for line in body
            if line[1].strip()
        ]
        if spans:
            yield Cue((first and _number(lines[first - 1])) or count, spans)


def _text_end(lines: list[str], followed: bool) -> int:
    """Of a WebVTT cue. Captions have lines of spaces inside them, so one ends it only before a comment or a name."""
    for index, (line, following) in enumerate(pairwise([*lines, ""])):
        named = followed and 0 < index == len(lines) - 2
        if not line or (line.isspace() and (named or re.match(r"NOTE(?!\S)", following))):
            return index
    return len(lines)


def _number(line: re.Match[str]) -> int | None:
    found = re.fullmatch(r"[\s\ufeff]*(\d{1,9})\s*", line[1])
    return int(found[1]) if found else None


def _runs_on(text: str, cue: Cue, following: Cue) -> bool:
    """Whether a sentence goes on in the next cue. Half a sentence translates badly."""
    last, first = text[cue.lines[-1][1] - 1], text[following.lines[0][0]]
    tagged = any(re.search("[<{]", text[start:end]) for start, end in cue.lines + following.lines)
    return (last.isalnum() or last == ",") and first.islower() and not tagged


def _escape_vtt(text: str) -> str:
    return html.escape(text, quote=False)


def _escape_srt(text: str) -> str:
    return re.sub("--+>", "->", text)
