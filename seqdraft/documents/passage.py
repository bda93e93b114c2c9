"""What a format makes of a file: passages of prose, and inside them what the model must not touch."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

LINE = re.compile(r"(?!\Z)([^\r\n]*)(\r*\n|\r|\Z)")  # its text and its end


class Role(Enum):
    WORD = auto()  # code, a URL, a named placeholder: it may move within its sentence
    SLOT = auto()  # a word that is filled in by position, as %s is, so it keeps its order
    OPEN = auto()  # markup that belongs to the text after it
    CLOSE = auto()  # ...or before it
    MARK = auto()  # ...or to neither, as an emoji
    WRAP = auto()  # a line break that reads as a space, with the next line's indentation
    SEAM = auto()  # a wrap that cannot be left out, as between two cues
    STOP = auto()  # no sentence runs across it


WORDS, MARKUP, SPACES = (Role.WORD, Role.SLOT), (Role.OPEN, Role.CLOSE, Role.MARK), (Role.WRAP, Role.SEAM)


class Kept(NamedTuple):
    text: str
    role: Role


Part = str | Kept  # a single character of prose, or something to keep


def role(part: Part) -> Role | None:
    return part.role if isinstance(part, Kept) else None


def is_space(part: Part) -> bool:
    return part.role in SPACES if isinstance(part, Kept) else part.isspace()


def spelt(parts: Iterable[Part]) -> str:
    return "".join(part.text if isinstance(part, Kept) else part for part in parts)


@dataclass(frozen=True)
class Passage:
    """A paragraph, a cue or a cell. In order, a document's passages hold every character of it."""

    number: int  # of its line, cue or row
    before: str  # all since the last passage, which is written as it is
    parts: Sequence[Part] = ()
    escape: Callable[[str], str] = str  # keeps the model's words from reading as markup
    finish: Callable[[str], str] = str  # the whole new text as the file holds it

    @property
    def text(self) -> str:
        return spelt(self.parts)

    def written(self, text: str) -> str:
        return self.before + self.finish(text)


def one_line(text: str) -> str:
    return " ".join(re.split(r"\s*[\t-\r\x1c-\x1e\x85\u2028\u2029]\s*", text))
