"""Reading and writing the cues of SubRip and WebVTT.

A cue is found as places in the text, since the libraries for these formats would write the rest back in their own way.
"""

import html
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from seqdraft.errors import Option, OptionError
from seqdraft.lines import LINE

TIMES = re.compile(r"[\s\ufeff]*-?(\d+:\d[\d:.,\s]*)[-–—]+\s*>\s*([\d:.,]*)")
COMMENT = re.compile(r"\s*(?:NOTE(?!\S)|(?:STYLE|REGION)\s*\Z)")
TAGS = re.compile(r"<[^<>]*>|\{\\[^{}]*\}")
VTT_HEADER = "WEBVTT\n\n"


class Cue(NamedTuple):
    number: int
    lines: list[tuple[int, int]]  # where each line's text starts and ends
    start: float
    end: float


def read_cues(text: str) -> Iterator[tuple[float, float, str]]:
    """Each cue's start, end and plain text. There are none in a text that is not subtitles."""
    timed = any((times := TIMES.match(line)) and times[2] for line in text.splitlines())
    for cue in find_cues(text, vtt=False) if timed else ():
        yield cue.start, cue.end, "".join(html.unescape(TAGS.sub("", text[slice(*line)])) + "\n" for line in cue.lines)


def write_cue(number: int, start: float, end: float, lines: Sequence[str], *, vtt: bool) -> str:
    times, text = (_clock(time, "." if vtt else ",") for time in (start, end)), "\n".join(lines)
    if vtt:
        return f"{' --> '.join(times)}\n{html.escape(text, quote=False)}\n\n"
    return f"{number}\n{' --> '.join(times)}\n{re.sub('--+>', '->', text)}\n\n"


def find_cues(text: str, vtt: bool) -> Iterator[Cue]:
    """Those that have text."""
    lines = list(LINE.finditer(text))
    times = {index: found for index, line in enumerate(lines) if (found := TIMES.match(line[1]))}
    if not times and text.strip() and not (vtt and text.lstrip().startswith("WEBVTT")):
        raise OptionError(
            "No line has a cue's times, as in 00:00:01,000 --> 00:00:03,000. Check ", Option("format"), "."
        )
    vtt = vtt or text.lstrip("\ufeff").lstrip().startswith("WEBVTT")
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
    if len(fields := clock.split(":")) > 3:  # some files put a colon before the milliseconds too
        fields, fraction = fields[:3], fields[3]
    whole = sum(float(field or 0) * 60**place for place, field in enumerate(reversed(fields)))
    return round(whole + float("0." + fraction.partition(":")[0]), 6)


def _number(line: re.Match[str]) -> int | None:
    found = re.fullmatch(r"[\s\ufeff]*(\d{1,9})\s*", line[1])
    return int(found[1]) if found else None


def _clock(seconds: float, point: str) -> str:
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"
