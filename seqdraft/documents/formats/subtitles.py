"""Subtitles as passages. Only the text of the cues is rewritten."""

import html
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby, pairwise

from seqdraft.cues import TAGS, Cue, find_cues
from seqdraft.documents.formats.settings import FormatOptions
from seqdraft.documents.markup import marked, pattern
from seqdraft.documents.passage import Kept, Part, Passage, Role, raw_text
from seqdraft.linebreaks import checked_layout, line_spans

SOUND_END = ("]", "♪")  # as in [door closes], which is no part of the next line's sentence
SPEAKER = re.compile(r"(?:<[^<>]*>|\{[^{}]*\})*(?:[-–—♪\[]|>>|&gt;|[A-Z][A-Z ]+:)|<v[ .]")  # starts a line of its own
STOPS = r"(?P<STOP> (?<=(?:\A|\n)(?:<[^<>]*>|\{[^{}]*\})*)[-–—]++ | \\[Nh] )"
WORD_TIME = r"<\d[\d:.]*>|\{\\[kK][fo]?\d+\}"
KEPT = pattern(last=STOPS)
# Automatic captions wrap each timed word in <c>, so there those tags go with the times.
KEPT_WITH_TIMES = pattern(first=rf"(?P<TIME> (?:{WORD_TIME}|</?c(?:\.[^<>]*)?>)++ )", last=STOPS)
LINE_END = re.compile(r"\r*\n|\r")
SHOWN = re.compile(rf"(?P<tag>{TAGS.pattern})|(?P<space>\s*[\r\n]\s*)|&#?\w+;|.", re.DOTALL)
MOST_CUES = 3  # that one sentence is followed through: captions with no punctuation would otherwise be one sentence
LONGEST_PAUSE = 2.0  # seconds between two cues of one sentence


def passages(text: str, reading: FormatOptions, vtt: bool) -> Iterator[Passage]:
    every, width = list(find_cues(text, vtt)), checked_layout(reading.max_line_width).width
    # Live and automatic captions roll up: a cue's first line repeats the last line of the one before.
    rolled = [
        (a.lines[-1], b.lines[0]) for a, b in pairwise(every) if _words(text, a.lines[-1]) == _words(text, b.lines[0])
    ]
    # A line that is shown twice is a sentence by itself, so that it gets the same words both times.
    repeated = {start for (start, _), _ in rolled} | {end for _, (_, end) in rolled}
    rolling = {first for _, first in rolled}
    line_end = found[0] if (found := LINE_END.search(text)) else "\n"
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
        layout = partial(_laid_out, raw_text(parts), width, line_end)
        yield Passage(cues[0].number, text[place : spans[0][0]], parts, escape, start=spans[0][0], layout=layout)
        place = spans[-1][1]
    yield Passage(0, text[place:])


def _laid_out(source: str, width: int, line_end: str, parts: Sequence[Part]) -> str:
    """New text that has too wide a line is wrapped again, within each cue and each speaker's turn."""

    def divides(part: Part) -> bool:
        return (
            isinstance(part, Kept) and part.role in (Role.SEAM, Role.STOP) and bool(re.search(r"[\r\n]|\\N", part.text))
        )

    if raw_text(parts) == source:
        return source
    blocks = ((between, raw_text(block)) for between, block in groupby(parts, divides))
    return "".join(block if between else _wrapped(block, width, line_end) for between, block in blocks)


def _wrapped(text: str, width: int, line_end: str) -> str:
    def shown(line: str) -> list[re.Match[str]]:
        return [character for character in SHOWN.finditer(line) if not character["tag"]]

    def lines(characters: Sequence[re.Match[str]]) -> list[tuple[int, int]]:
        return line_spans(
            "".join(" " if each["space"] else html.unescape(each[0])[:1] or " " for each in characters), width
        )

    if all(len(lines(shown(line))) == 1 for line in LINE_END.split(text)):
        return text
    characters = shown(text)
    new = {each.span(): " " for each in characters if each["space"]}
    for (_, end), (start, _) in pairwise(lines(characters)):
        first = characters[end].start()
        new |= {(first, first): line_end} | {each.span(): "" for each in characters[end:start]}
    written, place = [], 0
    for (start, end), put in sorted(new.items()):
        written += [text[place:start], put]
        place = end
    return "".join(written) + text[place:]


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
