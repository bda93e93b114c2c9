"""SubRip and WebVTT. Only a cue's text is read: the libraries for them would write the rest back in their own way."""

import html
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from seqdraft.documents.markup import marked, pattern
from seqdraft.documents.passage import LINE, Kept, Passage, Role
from seqdraft.errors import Option, OptionError

TIMES = re.compile(r"[\s\ufeff]*-?(\d+:\d[\d:.,\s]*)[-–—]+\s*>\s*([\d:.,]*)")
COMMENT = re.compile(r"\s*(?:NOTE(?!\S)|(?:STYLE|REGION)\s*\Z)")
TAGS = re.compile(r"<[^<>]*>|\{\\[^{}]*\}")
SOUND_END = ("]", "♪")  # as in [door closes], which is no part of the next line's sentence
SPEAKER = re.compile(r"(?:<[^<>]*>|\{[^{}]*\})*(?:[-–—♪\[]|>>|&gt;|[A-Z][A-Z ]+:)|<v[ .]")  # starts a line of its own
STOPS = r"(?P<STOP> (?<=(?:\A|\n)(?:<[^<>]*>|\{[^{}]*\})*)[-–—]++ | \\[Nh] )"
WORD_TIME = r"<\d[\d:.]*>|\{\\[kK][fo]?\d+\}"
KEPT = pattern(last=STOPS)
# Automatic captions wrap each timed word in <c>, so there those tags go with the times.
KEPT_WITH_TIMES = pattern(first=rf"(?P<TIME> (?:{WORD_TIME}|</?c(?:\.[^<>]*)?>)++ )", last=STOPS)
MOST_CUES = 3  # that one sentence is followed through: captions with no punctuation would otherwise be one sentence
LONGEST_PAUSE = 2.0  # seconds between two cues of one sentence


class Cue(NamedTuple):
    number: int
    lines: list[tuple[int, int]]  # where each line's text starts and ends
    start: float
    end: float
    rolls: bool = False  # its first line repeats the last line of the cue before, as in live and automatic captions


def passages(text: str, vtt: bool) -> Iterator[Passage]:
    groups: list[list[Cue]] = []
    for cue in _cues(text, vtt):
        if groups:
            cue = cue._replace(rolls=_words(text, groups[-1][-1].lines[-1]) == _words(text, cue.lines[0]))
        if groups and len(groups[-1]) < MOST_CUES and _runs_on(text, groups[-1][-1], cue):
            groups[-1].append(cue)
        else:
            groups.append([cue])
    place = 0
    for cues, following in zip(groups, [*groups[1:], None], strict=False):
        spans, firsts = [span for cue in cues for span in cue.lines], {cue.lines[0][0] for cue in cues}
        # A line that is shown twice is a sentence by itself, so that it gets the same words both times.
        repeated = {spans[0][1] if cues[0].rolls else None, spans[-1][0] if following and following[0].rolls else None}
        breaks = []
        for (_, end), (start, _) in pairwise(spans):
            gap = text[end:start]
            apart = SPEAKER.match(text, start) or text[end - 1] in SOUND_END or gap.strip()  # a comment lies between
            kind = Role.SEAM if start in firsts else Role.STOP if apart else Role.WRAP
            breaks.append(Kept(gap, Role.STOP if repeated & {start, end} else kind))
        prose = "\n".join(text[start:end] for start, end in spans)
        parts = marked(prose, breaks, KEPT_WITH_TIMES if re.search(WORD_TIME, prose) else KEPT)
        escape = _escape_vtt if vtt else _escape_srt
        yield Passage(cues[0].number, text[place : spans[0][0]], parts, escape, start=spans[0][0])
        place = spans[-1][1]
    yield Passage(0, text[place:])


def _cues(text: str, vtt: bool) -> Iterator[Cue]:
    """Those that have text."""
    lines = list(LINE.finditer(text))
    times = {index: found for index, line in enumerate(lines) if (found := TIMES.match(line[1]))}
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
        elif vtt and end < len(lines) and _ends_in_name([line[1] for line in body]):
            body = body[:-1]
        spans = [
            (line.end(1) - len(line[1].lstrip()), line.start() + len(line[1].rstrip()))
            for line in (_without_comments(body) if vtt else body)
            if line[1].strip()
        ]
        if spans:
            number = (first and _number(lines[first - 1])) or count
            yield Cue(number, spans, _seconds(times[first][1]), _seconds(times[first][2]))


def _ends_in_name(lines: Sequence[str]) -> bool:
    """Whether the last of a WebVTT cue's lines names the next cue. A caption's text may follow a line of spaces."""
    return len(lines) > 1 and not lines[-2].strip() and (len(lines) > 2 or not lines[0])


def _without_comments(lines: Sequence[re.Match[str]]) -> Iterator[re.Match[str]]:
    """Any other text after a blank line was meant for the cue, although a strict player would not show it."""
    comment = after_blank = False
    for line in lines:
        comment = bool(line[1]) and (comment or (after_blank and COMMENT.match(line[1]) is not None))
        after_blank = not line[1].strip()
        if not comment:
            yield line


def _seconds(time: str) -> float:
    clock, fraction, *_ = *re.split("[.,]", "".join(time.split())), ""
    fields = clock.split(":")[:3]  # some files put a colon before the milliseconds too
    whole = sum(float(field or 0) * 60**place for place, field in enumerate(reversed(fields)))
    return whole + float("0." + fraction.partition(":")[0])


def _number(line: re.Match[str]) -> int | None:
    found = re.fullmatch(r"[\s\ufeff]*(\d{1,9})\s*", line[1])
    return int(found[1]) if found else None


def _words(text: str, line: tuple[int, int]) -> list[str]:
    return TAGS.sub("", text[slice(*line)]).split()


def _runs_on(text: str, cue: Cue, following: Cue) -> bool:
    """Whether a sentence goes on in the next cue. Half a sentence translates badly."""
    if cue.rolls or following.rolls or not cue.start <= following.start <= cue.end + LONGEST_PAUSE:
        return False
    last, first = text[cue.lines[-1][1] - 1], text[following.lines[0][0]]
    tagged = any(re.search("[<{]", text[start:end]) for start, end in cue.lines + following.lines)
    return (last.isalnum() or last == ",") and first.islower() and not tagged


def _escape_vtt(text: str) -> str:
    return html.escape(text, quote=False)


def _escape_srt(text: str) -> str:
    """SubRip has no escapes, so what a player would obey gets characters that look alike."""
    text = re.sub(r"<([^<>]*)>", r"‹\1›", re.sub("--+>", "->", text))
    return re.sub(r"\\(?=[Nnh])", r"\\ ", text).replace("{", "(").replace("}", ")")
