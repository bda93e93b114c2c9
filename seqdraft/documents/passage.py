"""What a format makes of a file: passages of prose, and inside them what the model must not touch."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple, Self

from seqdraft.documents.notes import Note


class Role(Enum):
    WORD = auto()  # code, a URL, a named placeholder: it may move within its sentence
    SLOT = auto()  # a word that is filled in by position, as %s is, so it keeps its order
    OPEN = auto()  # markup that belongs to the text after it
    CLOSE = auto()  # ...or before it
    MARK = auto()  # ...or to neither, as an emoji
    TIME = auto()  # when a caption's next word is spoken. The model never sees it.
    WRAP = auto()  # a line break that reads as a space, with the next line's indentation
    SEAM = auto()  # a wrap that cannot be left out, as between two cues
    STOP = auto()  # no sentence runs across it


WORDS, MARKUP, SPACES = (Role.WORD, Role.SLOT), (Role.OPEN, Role.CLOSE, Role.MARK), (Role.WRAP, Role.SEAM)


class Kept(NamedTuple):
    text: str
    role: Role
    # What is written in place of `text`, where that has prose of its own, as an image has its alt text, or is replaced.
    pieces: "tuple[str | Passage, ...]" = ()


class Entity(str):
    """A character of prose that the file spells in another way, as `&eacute;`."""

    spelling: str

    def __new__(cls, character: str, spelling: str) -> Self:
        made = super().__new__(cls, character)
        made.spelling = spelling
        return made


Part = str | Kept  # a single character of prose, or something to keep


def role(part: Part) -> Role | None:
    return part.role if isinstance(part, Kept) else None


def is_space(part: Part) -> bool:
    return part.role in SPACES if isinstance(part, Kept) else part.isspace()


def raw_text(parts: Iterable[Part]) -> str:
    """As the file holds them."""
    return "".join(
        part.text if isinstance(part, Kept) else part.spelling if isinstance(part, Entity) else part for part in parts
    )


def merged(parts: Sequence[Part], role: Role) -> Kept:
    """Several parts as one, with any passages inside them."""
    pieces: list[str | Passage] = []
    if any(isinstance(part, Kept) and part.pieces for part in parts):
        for part in parts:
            pieces += part.pieces if isinstance(part, Kept) and part.pieces else [raw_text([part])]
    return Kept(raw_text(parts), role, tuple(pieces))


def resolved(parts: Iterable[Part], rewritten: "Mapping[Passage, str]") -> list[Part]:
    """With the new text in what is kept. `rewritten` has that of the passages inside."""

    def new_text(kept: Kept) -> str:
        return "".join(piece if isinstance(piece, str) else piece.finish(rewritten[piece]) for piece in kept.pieces)

    return [Kept(new_text(part), part.role) if isinstance(part, Kept) and part.pieces else part for part in parts]


@dataclass(frozen=True, eq=False)
class Passage:
    """A paragraph, a cue or a cell. In order, a document's passages hold every character of it."""

    number: int  # of its line, cue or row
    before: str  # all since the last passage, which is written as it is
    parts: Sequence[Part] = ()
    escape: Callable[[str], str] = str  # keeps the model's words from reading as markup
    finish: Callable[[str], str] = str  # the whole new text as the file holds it
    start: int = 0  # the offset of its text in the document
    notes: frozenset[Note] = frozenset()  # about how it was read
    raw: str | None = None  # as the file spells it, where `text` was decoded from that
    layout: Callable[[Sequence[Part]], str] = raw_text  # the text of its new parts, which a subtitle breaks into lines

    @property
    def inner(self) -> "list[Passage]":
        """The passages inside what it keeps."""
        pieces = (piece for part in self.parts if isinstance(part, Kept) for piece in part.pieces)
        return [piece for piece in pieces if isinstance(piece, Passage)]

    @property
    def text(self) -> str:
        return raw_text(self.parts)

    def written(self, text: str) -> str:
        return self.before + self.finish(text)

    def in_place(self, text: str) -> tuple[str, str]:
        """What the document holds from `start`, and what would put the new text there."""
        return self.text if self.raw is None else self.raw, self.finish(text)


def replacement(start: int, old: str, new: str) -> Passage:
    """For a change that needs no model, such as that of the language which a file states."""
    return Passage(0, "", [Kept(old, Role.WORD, (new,))], start=start)


def placed(text: str, passages: Iterable[Passage]) -> Iterator[Passage]:
    """Passages that know only their `start`, in order, each with its line's number and the text before it."""
    number, counted, place = 1, 0, 0
    for passage in passages:
        number, counted = number + line_ends(text, counted, passage.start), passage.start
        yield replace(passage, number=number, before=text[place : passage.start])
        place = passage.start + len(passage.text if passage.raw is None else passage.raw)
    yield Passage(0, text[place:])


def line_ends(text: str, start: int, end: int) -> int:
    return text.count("\n", start, end) + text.count("\r", start, end) - text.count("\r\n", start, end + 1)


def one_line(text: str) -> str:
    return " ".join(re.split(r"\s*[\t-\r\x1c-\x1e\x85\u2028\u2029]\s*", text))
