"""The spaces that a translation needs, where its source's script writes none."""

from collections.abc import Iterable, Sequence

import regex

from seqdraft import linebreaks
from seqdraft.documents.passage import MARKUP, WORDS, Part, Role, role

# Hangul is among them here, since Korean joins its particles to whatever comes before.
UNSPACED_SCRIPTS = rf"{linebreaks.UNSPACED_SCRIPTS}\p{{Hangul}}"
UNSPACED = regex.compile(rf"[{UNSPACED_SCRIPTS}\u3001-\u303f\uff01-\uffef]")
LETTER = regex.compile(r"\p{L}(?!\d)")  # and not a stand-in's
TAKES_NO_SPACE_AFTER = regex.compile(r"[\s\p{Ps}\p{Pi}¿¡/-]")
TAKES_NO_SPACE_BEFORE = regex.compile(r"[\s\p{Pe}\p{Pf}.,;:!?%…/-]")


def has_unspaced(text: str) -> bool:
    return UNSPACED.search(text) is not None


def is_unspaced(text: str) -> bool:
    """Whether a text is mostly in such a script, one character of which says about as much as four letters."""
    count = len(UNSPACED.findall(text))
    return count > 0 and 5 * count > len(LETTER.findall(text))


def joined(old: Sequence[Sequence[Part]], new: Sequence[Sequence[Part]]) -> list[Part]:
    """The new sentences or pieces in a row, with a space between two that touched only because of their old script."""
    parts: list[Part] = []
    was_unspaced = False
    for source, output in zip(old, new, strict=True):
        prose = "".join(part for part in source if isinstance(part, str))
        left, right = _nearest(reversed(parts)), _nearest(output)
        meet = was_unspaced or has_unspaced(prose[:1]) or is_unspaced(prose)
        changed = list(output) != list(source)
        place = len(parts)
        parts += output
        if meet and (changed or was_unspaced) and _need_space(left, right):
            while role(parts[place - 1]) is Role.OPEN:
                place -= 1
            while role(parts[place]) is Role.CLOSE:
                place += 1
            parts.insert(place, " ")
        if prose:
            was_unspaced = changed and (has_unspaced(prose[-1]) or is_unspaced(prose))
    return parts


def _nearest(parts: Iterable[Part]) -> str:
    """The first character that is not markup. A kept word counts as a letter, and a line break as a space."""
    for part in parts:
        if role(part) not in MARKUP:
            return part if isinstance(part, str) else "X" if part.role in WORDS else " "
    return " "


def _need_space(left: str, right: str) -> bool:
    return not (has_unspaced(left + right) or TAKES_NO_SPACE_AFTER.match(left) or TAKES_NO_SPACE_BEFORE.match(right))
