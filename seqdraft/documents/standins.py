"""One sentence as the model reads it, with a stand-in such as X1 for each thing to keep, and the way back.

A model mangles a tag or a URL, and its vocabulary may not even have the characters. It copies a short name.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import groupby, pairwise

import numpy as np

from seqdraft.documents.markup import ENTITY
from seqdraft.documents.passage import (
    MARKUP,
    SPACES,
    WORDS,
    Entity,
    Kept,
    Part,
    Role,
    is_space,
    one_line,
    raw_text,
    role,
)
from seqdraft.documents.spacing import has_unspaced, is_unspaced
from seqdraft.runtime.text.edits import WORD, edits

# Not before a dash, a sign or "1.", which at the start of a line may begin a list or a heading.
BREAKABLE = re.compile(r"""(?<=\S) (?=[\w"'„“«(¿¡])(?!\d+[.)]\s)""")
OPENS_BLOCK = re.compile(r"[>|]|[*_]+\Z|```|~~~|\$\$|<(?:[!?]|pre|script|style|textarea)")  # nor before these, if kept
WORD_START, WORD_END = re.compile(r"\A(?=\w)"), re.compile(r"(?<=\w)\Z")
ESCAPE = re.compile(f"{ENTITY.pattern}|''")  # the second is ICU's apostrophe
UNREAD = (*MARKUP, Role.TIME, Role.STOP)  # at either end of a sentence


class PlainText:
    """In place of a `Sentence`, for a text that keeps nothing from the model."""

    def __init__(self, text: str) -> None:
        self.parts, self.source = text, text.strip()

    def restored(self, output: str, escape: Callable[[str], str]) -> Sequence[Part]:
        return self.parts.replace(self.source, output, 1)


class Sentence:
    """`source` is empty where there is no prose. Spaces and markup at either end never reach the model."""

    def __init__(self, parts: Sequence[Part]) -> None:
        inner = [i for i, part in enumerate(parts) if not is_space(part) and role(part) not in UNREAD]
        prose = any(isinstance(part, str) and part.isalpha() for part in parts)
        start, end = (inner[0], inner[-1] + 1) if prose else (0, 0)
        self.parts, self._lead, self._body, self._tail = parts, parts[:start], parts[start:end], parts[end:]
        own = "".join(part for part in self._body if isinstance(part, str))
        self._letter = next((x for x in "XQZA" if not re.search(rf"{x}\d", own, re.IGNORECASE)), "XQX")
        self._kept: list[Kept] = []
        self._neighbours: list[tuple[Part | None, Part | None]] = []  # for each, the parts that touch it
        self._wraps: list[tuple[int, Kept]] = []
        words, length = [], 0
        for spaces, group in groupby((part for part in self._body if role(part) is not Role.TIME), is_space):
            run = list(group)
            if spaces and (roles := [part.role for part in run if isinstance(part, Kept)]):
                self._wraps.append((length, Kept(raw_text(run), Role.SEAM if Role.SEAM in roles else Role.WRAP)))
            words.append(" " if spaces else "".join(self._word(run)))
            length += len(words[-1])
        self.source = "".join(words)

    def _word(self, run: Sequence[Part]) -> Iterator[str]:
        for index, part in enumerate(run):
            if isinstance(part, str):
                yield part
                continue
            before, after = run[index - 1] if index else None, run[index + 1] if index + 1 < len(run) else None
            left, right = _touches(before, part.role is Role.CLOSE), _touches(after, part.role is Role.OPEN)
            self._kept.append(part)
            self._neighbours.append((before, after))
            yield " " * (left and isinstance(before, str)) + f"{self._letter}{len(self._kept)}" + " " * right

    def _glued(self, number: int, spaced: bool, was_unspaced: bool) -> Iterator[bool]:
        """Whether a space before a stand-in, and one after it, are only ours.

        A source in Chinese has none to go by, so in an output that is `spaced` the model's own spaces stay.
        """
        kind = self._kept[number].role
        for neighbour, inside in zip(self._neighbours[number], (kind is Role.CLOSE, kind is Role.OPEN), strict=True):
            by_script = was_unspaced or (isinstance(neighbour, str) and has_unspaced(neighbour))
            yield _touches(neighbour, inside) and (inside or not (spaced and by_script))

    def restored(self, output: str, escape: Callable[[str], str]) -> Sequence[Part] | None:
        """The sentence with the model's words. None if the model lost, repeated or misplaced a stand-in."""
        if (output := one_line(output)).split() == self.source.split():
            return self.parts
        words, numbers = [output], []
        if self._kept:
            cut = re.split(rf"{self._letter}(\d{{1,9}})", output, flags=re.IGNORECASE)
            words, numbers = cut[::2], [int(number) - 1 for number in cut[1::2]]
        if sorted(numbers) != list(range(len(self._kept))):
            return None
        if any(one > other for one, other in pairwise(n for n in numbers if self._kept[n].role is not Role.WORD)):
            return None
        spaced, was_unspaced = not is_unspaced(output), is_unspaced(self.source)
        for index, number in enumerate(numbers):
            left, right = self._glued(number, spaced, was_unspaced)
            if self._kept[number].role is Role.OPEN and f"{self._letter}{number + 1} -" not in self.source:
                words[index + 1] = re.sub(r"\A-(?=[^\W\d])", "", words[index + 1])  # it made a compound: X1-Leitfaden
            words[index] = words[index].rstrip() if left else WORD_END.sub(" ", words[index])
            words[index + 1] = words[index + 1].lstrip() if right else WORD_START.sub(" ", words[index + 1])
        body: list[Part] = self._escaped(words[0], escape)
        for number, text in zip(numbers, words[1:], strict=True):
            body += [self._kept[number], *self._escaped(text, escape)]
        if numbers and _empty_pairs([*self._lead, *body, *self._tail]) > _empty_pairs(self.parts):
            return None
        return [*self._lead, *_timed(self._body, body), *self._tail] if self._wrap(body) else None

    @cached_property
    def _entities(self) -> dict[str, Entity]:
        return {str(part): part for part in self._body if isinstance(part, Entity) and ESCAPE.fullmatch(part.spelling)}

    def _escaped(self, words: str, escape: Callable[[str], str]) -> list[Part]:
        """A character that the source spelt as an entity is spelt so again."""
        entities = self._entities
        parts: list[Part] = []
        for known, group in groupby(words, entities.__contains__):
            run = "".join(group)
            parts += map(entities.__getitem__, run) if known else escape(run)
        return parts

    def _wrap(self, body: list[Part]) -> bool:
        """Put the line breaks back: by the same words after a correction, as far along after a translation."""
        if not self._wraps:
            return True
        old, new = self.source, "".join(part if isinstance(part, str) else "X" for part in body)
        changes, places, shift = edits(old, new), [(0, 0)], 0
        if sum(len(change.old) for change in changes) < len(old) / 2:
            for start, end, was, now in changes:
                places += [(start, start + shift), (end, end + (shift := shift + len(now) - len(was)))]
        here, there = zip(*places, (len(old), len(new)), strict=True)
        free = [found.start() for found in BREAKABLE.finditer(new) if not _opens_block(body[found.end()])]
        wraps = self._wraps if len(free) >= len(self._wraps) else [w for w in self._wraps if w[1].role is Role.SEAM]
        if len(free) < len(wraps):
            return False
        for done, (offset, wrap) in enumerate(wraps, 1):
            wanted = np.interp(offset, here, there)
            best = int(np.abs(np.array(free[: len(free) - len(wraps) + done]) - wanted).argmin())
            body[free[best]], free = wrap, free[best + 1 :]
        return True

    def pieces(self) -> list["Sentence"]:
        """What to decode when `restored` fails: the prose between the markup, or else between all that is kept."""
        present = {role(part) for part in self._body}
        cuts = next(roles for roles in ((Role.SEAM,), MARKUP, WORDS) if present.intersection(roles))
        runs = [list(run) for _, run in groupby(self._body, lambda part: role(part) in cuts)]
        return [Sentence(parts) for run in (self._lead, *runs, self._tail) for parts in _apart(run)]


def _timed(old: Sequence[Part], new: list[Part]) -> list[Part]:
    """`new` with each of the times in `old`, in order, and as far along in its words."""
    times = [(index, part) for index, part in enumerate(old) if role(part) is Role.TIME]
    if not times:
        return new
    ours, theirs = _word_spans([part for part in old if role(part) is not Role.TIME]), _word_spans(new)
    timed: list[Part] = []
    place = 0
    for earlier, (index, time) in enumerate(times):
        offset = index - earlier
        passed = bisect_left(ours, (offset, 0))  # the words that start before it
        count = round(passed * len(theirs) / len(ours))
        if not theirs or (count and offset <= ours[passed - 1][1]) or count == len(theirs):
            wanted = theirs[count - 1][1] if theirs else 0
        else:
            wanted = theirs[count][0]
        timed += [*new[place:wanted], time]
        place = max(place, wanted)
    return timed + new[place:]


def _word_spans(parts: Sequence[Part]) -> list[tuple[int, int]]:
    text = "".join(part if isinstance(part, str) else " " if is_space(part) else "X" for part in parts)
    return [word.span() for word in WORD.finditer(text)]


def _apart(run: Sequence[Part]) -> tuple[Sequence[Part], Sequence[Part]]:
    """A piece's opening punctuation, which a model would drop, and the rest."""
    start = next((i for i, part in enumerate(run) if isinstance(part, Kept) or part not in ",.;:!?) "), len(run))
    return run[:start], run[start:]


def _opens_block(part: Part) -> bool:
    return isinstance(part, Kept) and part.role is not Role.OPEN and bool(OPENS_BLOCK.match(part.text))


def _touches(neighbour: Part | None, always: bool) -> bool:
    return neighbour is not None and (always or isinstance(neighbour, Kept) or neighbour.isalnum())


def _empty_pairs(parts: Sequence[Part]) -> int:
    roles = [role(part) for part in parts if (role(part) not in SPACES if isinstance(part, Kept) else part.isalnum())]
    return sum(pair == (Role.OPEN, Role.CLOSE) for pair in pairwise(roles))
