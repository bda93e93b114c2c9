"""SubRip and WebVTT cues: reading old ones as a guess, and writing segments as new ones."""

import html
import re
from collections.abc import Iterator

from seqdraft.speech.transcript import Segment

CLOCK = r"(?:(\d{1,4}):)?(\d{1,2}):(\d{1,2})[.,](\d{1,3})"
CUE = re.compile(rf"{CLOCK}[ \t]*-+>[ \t]*{CLOCK}.*\n((?:(?!\s*\n|(?:\d+\s*\n)?{CLOCK}[ \t]*-+>).+\n)*)")
MARKUP = re.compile(r"<[^<>]*>|\{\\[^{}]*\}")
VTT_HEADER = "WEBVTT\n\n"


def read_cues(text: str) -> Iterator[tuple[float, float, str]]:
    """Each cue's start, end and plain text. There are none in a text that is not subtitles."""
    for cue in CUE.finditer("\n".join([*text.splitlines(), ""])):
        parts = cue.groups()
        yield _seconds(*parts[:4]), _seconds(*parts[4:8]), html.unescape(MARKUP.sub("", cue[9]))


def cue(number: int, segment: Segment, duration: float, *, vtt: bool) -> str:
    """It lasts from the segment's first word to its last, if those are timed."""
    words, text = segment.words, " ".join(segment.text.split())
    start, end = (
        (words[0].start, words[-1].end) if words and words[0].start < words[-1].end else (segment.start, segment.end)
    )
    # The model may time a segment past the recording's end, or give it no length, and players drop such cues.
    start = min(start, duration)
    times = (_clock(time, "." if vtt else ",") for time in (start, max(min(end, duration), start + 0.01)))
    if vtt:
        return f"{' --> '.join(times)}\n{html.escape(text, quote=False)}\n\n"
    return f"{number}\n{' --> '.join(times)}\n{re.sub('--+>', '->', text)}\n\n"


def _seconds(hours: str | None, minutes: str, seconds: str, fraction: str) -> float:
    return int(hours or 0) * 3600 + int(minutes) * 60 + float(f"{seconds}.{fraction}")


def _clock(seconds: float, point: str) -> str:
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"
