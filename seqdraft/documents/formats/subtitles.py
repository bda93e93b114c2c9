"""Subtitles as passages. Only the text of the cues is rewritten."""

import html
import re
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

from seqdraft.cues import TAGS, Cue, find_cues
from seqdraft.documents.markup import marked, pattern
from seqdraft.documents.passage import Kept, Passage, Role

SOUND_END = ("]", "♪")  # as in [door closes], which is no part of the next line's sentence
SPEAKER = re.compile(r"(?:<[^<>]*>|\{[^{}]*\})*(?:[-–—♪\[]|>>|&gt;|[A-Z][A-Z ]+:)|<v[ .]")  # starts a line of its own
STOPS = r"(?P<STOP> (?<=(?:\A|\n)(?:<[^<>]*>|\{[^{}]*\})*)[-–—]++ | \\[Nh] )"
WORD_TIME = r"<\d[\d:.]*>|\{\\[kK][fo]?\d+\}"
KEPT = pattern(last=STOPS)
# Automatic captions wrap each timed word in <c>, so there those tags go with the times.
KEPT_WITH_TIMES = pattern(first=rf"(?P<TIME> (?:{WORD_TIME}|</?c(?:\.[^<>]*)?>)++ )", last=STOPS)
MOST_CUES = 3  # that one sentence is followed through: captions with no punctuation would otherwise be one sentence
LONGEST_PAUSE = 2.0  # seconds between two cues of one sentence


def passages(text: str, vtt: bool) -> Iterator[Passage]:
    every = list(find_cues(text, vtt))
    # Live and automatic captions roll up: a cue's first line repeats the last line of the one before.
    rolled = [
        (a.lines[-1], b.lines[0]) for a, b in pairwise(every) if _words(text, a.lines[-1]) == _words(text, b.lines[0])
    ]
    # A line that is shown twice is a sentence by itself, so that it gets the same words both times.
    repeated = {start for (start, _), _ in rolled} | {end for _, (_, end) in rolled}
    rolling = {first for _, first in rolled}
    groups: list[list[Cue]] = []
    for cue in every:
        if groups and len(groups[-1]) < MOST_CUES and _runs_on(text, groups[-1][-1], cue, rolling):
            groups[-1].append(cue)
        else:
            groups.append([cue])
    place = 0
    for cues in groups:
        spans, firsts = [span for cue in cues for span in cue.lines], {cue.lines[0][0] for cue in cues}
        breaks = []
        for (_, end), (start, _) in pairwise(spans):
            gap = text[end:start]
            apart = SPEAKER.match(text, start) or text[end - 1] in SOUND_END or gap.strip()  # a comment lies between
            kind = Role.SEAM if start in firsts else Role.STOP if apart else Role.WRAP
            breaks.append(Kept(gap, Role.STOP if repeated & {start, end} else kind))
        prose = "\n".join(text[start:end] for start, end in spans)
        parts = marked(prose, breaks, KEPT_WITH_TIMES if re.search(WORD_TIME, prose) else KEPT)
        escape = partial(html.escape, quote=False) if vtt else _escape_srt
        yield Passage(cues[0].number, text[place : spans[0][0]], parts, escape, start=spans[0][0])
        place = spans[-1][1]
    yield Passage(0, text[place:])


def _words(text: str, line: tuple[int, int]) -> list[str]:
    return TAGS.sub("", text[slice(*line)]).split()


def _runs_on(text: str, cue: Cue, following: Cue, rolling: set[tuple[int, int]]) -> bool:
    """Whether a sentence goes on in the next cue. Half a sentence translates badly."""
    if rolling & {cue.lines[0], following.lines[0]} or not cue.start <= following.start <= cue.end + LONGEST_PAUSE:
        return False
    last, first = text[cue.lines[-1][1] - 1], text[following.lines[0][0]]
    tagged = any(re.search("[<{]", text[start:end]) for start, end in cue.lines + following.lines)
    return (last.isalnum() or last == ",") and first.islower() and not tagged


def _escape_srt(text: str) -> str:
    """SubRip has no escapes, so what a player would obey gets characters that look alike."""
    text = re.sub(r"<([^<>]*)>", r"‹\1›", re.sub("--+>", "->", text))
    return re.sub(r"\\(?=[Nnh])", r"\\ ", text).replace("{", "(").replace("}", ")")
