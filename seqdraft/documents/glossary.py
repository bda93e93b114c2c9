"""Terms that the model must not change, each kept as it is or replaced by a fixed translation."""

import html
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple
from unicodedata import normalize

import regex

from seqdraft.documents.passage import Kept, Part, Role, is_space, raw_text, role
from seqdraft.documents.spacing import UNSPACED_SCRIPTS
from seqdraft.errors import Option, OptionError

Terms = Mapping[str, str | None] | Iterable[str | Sequence[str | None]]

# A term starts and ends where these do. In a script without spaces, any character may start or end a word.
TOKEN = regex.compile(rf"[\w--[{UNSPACED_SCRIPTS}]]++|\s++|\X", regex.VERSION1)
FORMS = "a list of terms, or a mapping from each term to its translation"


class Occurrence(NamedTuple):
    start: int  # among the parts
    end: int
    translation: str | None


class Glossary:
    def __init__(self, entries: Iterable[object]) -> None:
        """Each entry is a term, or a pair of a term and its translation."""
        self.terms: dict[str, str | None] = {}
        for entry in entries:
            self._add(*_pair(entry))
        self._lengths = sorted({len(term) for term in self.terms})

    def _add(self, term: str, translation: str | None) -> None:
        if not (key := spelling_key(term)):
            raise OptionError(Option("glossary"), " has an empty term. Remove it.")
        translation = " ".join(translation.split()) or None if translation else None
        if self.terms.setdefault(key, translation) != translation:
            raise OptionError(Option("glossary"), f" has {key!r:.60} twice, with different translations. Keep one.")

    def marked(self, parts: Sequence[Part], escape: Callable[[str], str] = str) -> Sequence[Part]:
        """The parts, with one kept word for each term among them. `parts` itself, if there is none."""
        taken: dict[int, Occurrence] = {}
        covered: set[int] = set()
        for found in self._occurrences(parts):
            if covered.isdisjoint(range(found.start, found.end)):
                taken[found.start] = found
                covered.update(range(found.start, found.end))
        new: list[Part] = []
        place = 0
        for start, end, translation in sorted(taken.values()):
            inside = parts[start:end]
            text = raw_text(inside) if translation is None else escape(translation)
            new += [*parts[place:start], *_term(inside, text, translation is not None)]
            place = end
        return [*new, *parts[place:]] if taken else parts

    def _occurrences(self, parts: Sequence[Part]) -> list[Occurrence]:
        """All of them, the longest first."""
        starts, ends, tokens, length = {}, {}, [], 0  # from offsets in the text that is searched, to those in `parts`
        for start, end, token in _tokens(parts):
            starts[length] = start
            ends[length := length + len(token)] = end
            tokens.append(token)
        text, found = "".join(tokens), []
        for offset, start in starts.items():
            if text[offset] == " ":
                continue
            capital = text[offset].isupper() and text[max(0, offset - 2) : offset].strip() in ("", ".", "!", "?")
            for size in (size for size in self._lengths if offset + size in ends):
                words = text[offset : offset + size]
                if words in self.terms:
                    found.append((-size, Occurrence(start, ends[offset + size], self.terms[words])))
                elif capital and (lower := words[0].lower() + words[1:]) in self.terms:  # it starts a sentence
                    new = self.terms[lower]
                    found.append((-size, Occurrence(start, ends[offset + size], new and new[0].upper() + new[1:])))
        return [occurrence for _, occurrence in sorted(found)]


@lru_cache(maxsize=2)
def _cached(entries: tuple[object, ...], translations: tuple[object, ...] | None) -> Glossary:
    return Glossary(entries if translations is None else zip(entries, translations, strict=True))


def cached_glossary(terms: Terms) -> Glossary:
    """A program may send the same thousands of terms with each short text, and they are indexed only once."""
    if isinstance(terms, str | bytes) or not isinstance(terms, Iterable):
        raise OptionError(Option("glossary"), f" must be {FORMS}, not {terms!r:.60}.")
    # A mapping's key is two tuples, since one for each pair would take milliseconds to make and to hash.
    entries = tuple([tuple(entry) if isinstance(entry, list) else entry for entry in terms])
    translations = tuple(terms.values()) if isinstance(terms, Mapping) else None
    try:
        return _cached(entries, translations)
    except TypeError:  # an entry that cannot be hashed is no term, and `Glossary` says which one that is
        return _cached.__wrapped__(entries, translations)


def spelling_key(term: str) -> str:
    """The same for spellings that differ only in their spaces, their apostrophes or Unicode's form."""
    return " ".join(normalize("NFC", term).replace("’", "'").split())


def _pair(entry: object) -> tuple[str, str | None]:
    match entry:
        case str(term) | [str(term)]:
            return term, None
        case [str(term), str() | None as translation]:
            return term, translation
    raise OptionError(Option("glossary"), f" must be {FORMS}, but it has {entry!r:.60}.")


def _tokens(parts: Sequence[Part]) -> Iterator[tuple[int, int, str]]:
    """Each word, gap or other character: its first part, its end, and its spelling key."""
    place = 0
    for prose, group in groupby(parts, lambda part: isinstance(part, str) or is_space(part)):
        run = list(group)
        if prose:
            for token in TOKEN.finditer("".join(part if isinstance(part, str) else " " for part in run)):
                yield place + token.start(), place + token.end(), spelling_key(token[0]) or " "
        else:  # a term may include what is kept anyway, as in "Node.js" or "Q&amp;A"
            for index, part in enumerate(run, place):
                assert isinstance(part, Kept)
                plain = part.role in (Role.WORD, Role.MARK) and not part.pieces
                yield index, index + 1, (spelling_key(html.unescape(part.text)) or " ") if plain else "\0"
        place += len(run)


def _term(inside: Sequence[Part], text: str, translated: bool) -> list[Part]:
    """A term that runs from one cue into the next cannot move as one word, so each cue keeps its share."""
    if Role.SEAM not in map(role, inside):
        return [Kept(raw_text(inside), Role.WORD, (text,))]
    shares = [list(share) for _, share in groupby(inside, lambda part: role(part) is Role.SEAM)]
    if not translated:
        return [Kept(raw_text(share), Role.STOP if index % 2 else Role.SLOT) for index, share in enumerate(shares)]
    # Too short a translation is shown in each of the cues, so that none is left empty.
    count = len(shares[::2])
    words = iter(split if len(split := text.split(" ", count - 1)) == count else [text] * count)
    return [
        Kept(raw_text(share), Role.STOP) if index % 2 else Kept(raw_text(share), Role.SLOT, (next(words),))
        for index, share in enumerate(shares)
    ]
