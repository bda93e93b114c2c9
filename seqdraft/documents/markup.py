"""Finding what is not prose inside a passage: tags, placeholders, addresses, code and symbols."""

import html
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import regex

from seqdraft.documents.passage import Entity, Kept, Part, Role, role, spelt

BLOCK_TAGS = "br|hr|p|div|h[1-6]|[uod]l|li|d[dt]|table|t[rdh]|thead|tbody|details|summary|blockquote|center|figcaption"
CODE_TAGS = "code|kbd|samp|tt|var|pre|script|style|textarea|svg|math|codeblock|mermaid|syntaxhighlighter"
SUFFIXES = "md|rst|txt|py|js|ts|rs|sh|jsonl?|ya?ml|toml|ini|cfg|html?|css|xml|csv|tsv|pdf|png|jpe?g|com|org|net|io"
# Nested only so deep: with no bound, a page of unclosed braces would be read to its end for each of them.
BRACES = reduce(lambda inner, _: rf"\{{(?:[^{{}}]++|{inner})*+\}}", range(10), r"\{[^{}]*+\}")
ATTRIBUTES = rf"""(?:=(?:"[^"]*+"|'[^']*+'|{BRACES})|"[^"<]*+"|'[^'<]*+'|[^<>])*+"""
ENTITY = regex.compile(r"&#?\w+;")
SOFT_HYPHEN = "\xad"

# Each group is named after its role, or else is a SUFFIX, which stays with what is kept just before it.
# The first that matches at a place wins.
COMMON = rf"""
    (?P<MARK> <!--.*?--> | <\d[\d:.]*+> | \{{\\[^{{}}]*+\}} | \x1b\[[\d;]*+m )
  | (?P<WORD> (?i: <(?P<element>{CODE_TAGS})\b.*?</(?P=element)> ) | (?P<ticks>`++)[^`]++(?P=ticks) )
  | (?P<STOP> (?i: </?(?:{BLOCK_TAGS})(?=[\s/>]){ATTRIBUTES}> ) )
  | (?P<CLOSE> </[A-Za-z][^<>]*+> )
  | (?P<OPEN> <(?i:[biusvc]|em|strong|font|span|lang)(?=[\s.>]){ATTRIBUTES}>
            | <(?P<name>[A-Za-z][\w.-]*+){ATTRIBUTES}>(?=.*?</(?P=name)>) )
  | (?P<SLOT> \{{(?:[:!][^{{}}]*+)?\}} | (?<!\d)%[-+0\#]?\d*+(?:\.\d++)?l{{0,2}}[sdifgxur@](?![a-z]) )
  | (?P<WORD> <[A-Za-z]{ATTRIBUTES}> | [$%\#]?{BRACES}
            | %(?:\(\w++\)|\d++\$)[-+0\#]?[\d.]*+[a-z@] | %[A-Z_]++% | %% | \$[A-Za-z_]\w*+ | &\#?\w++;
            | \b(?:[a-z][a-z0-9+]*+://|www\.|mailto:)(?:[^\s<>()"\0]|\([^\s<>()]*+\))+(?<![.,;:!?*_~'’”»\]])
            | (?<![\w.+-])[\w.+-]*+@\w[\w-]*+(?:\.\w[\w-]*+)*+
            | (?<![\w./~-])(?:~|\.\.?)?/\w[\w./-]*(?<![.-]) | (?<![\w./-])[^\W_][\w./-]*\.(?:{SUFFIXES})\b(?:/[\w/-]*+)?
            | (?<![\w.])[^\W\d_]\w*+(?:\.\w++)*+\(\) | (?<![\w.])[a-z]\w++(?:\.[a-z]\w++){{2,}}
            | (?<![\w-])--[a-z][\w-]*+ | (?<![^\W_])[^\W_]++(?:_++[^\W_]++)++ | \b[A-Za-z]:\\[\w\\.]*\w )
  | (?P<MARK> (?<!\w):[a-z][a-z0-9_+-]*+:(?!\w) | \\[nrt] | (?:(?=[\p{{So}}\p{{Co}}\u2190-\u21ff\ufeff])(?!°)\X)++ )
"""
SYMBOLS = r"(?P<WORD> [<>{}\\^~|`]++ )"  # many vocabularies lack them


class Span(NamedTuple):
    start: int
    end: int
    role: Role


def pattern(*, first: str = "(?!)", last: str = "(?!)") -> regex.Pattern[str]:
    """What every format keeps, between the patterns of a format's own."""
    return regex.compile(f"{first} | {COMMON} | {last} | {SYMBOLS}", regex.VERBOSE | regex.DOTALL)


def marked(text: str, breaks: Iterable[Kept], kept: regex.Pattern[str], known: Iterable[Span] = ()) -> list[Part]:
    """A passage's parts. `breaks` has what each newline in `text` stands for, and `known` what a parser found."""
    gaps, spans, hidden, suffixes = iter(breaks), list(known), list(text), set()
    characters: list[Part] = [next(gaps) if character == "\n" else character for character in text]
    for start, end, _ in spans:
        hidden[start:end] = "\0" * (end - start)
    for match in kept.finditer("".join(hidden)):
        groups = match.groupdict()
        suffixes.update([match.start()] if groups.get("SUFFIX") else [])
        spans.append(Span(*match.span(), next((each for each in Role if groups.get(each.name)), Role.CLOSE)))
    parts: list[Part] = []
    place = 0
    for start, end, kind in sorted(spans, key=lambda span: (span.start, -span.end)):
        if end > place:
            parts += characters[place:start]
            spelling, place = spelt(characters[max(start, place) : end]), end
            if start in suffixes and parts and isinstance(parts[-1], Kept):
                parts[-1] = parts[-1]._replace(text=parts[-1].text + spelling)
            elif not _add_entity(parts, spelling, text[end : end + 1]):
                parts.append(Kept(spelling, kind))
                _merge_last(parts)
    return parts + characters[place:]


def _add_entity(parts: list[Part], spelling: str, following: str) -> bool:
    """An entity that is part of a word is prose: the model must read café, and not caf X1."""
    if not ENTITY.fullmatch(spelling) or len(character := html.unescape(spelling)) != 1:
        return False
    before = parts[-1] if parts and isinstance(parts[-1], str) else ""
    inside = before.isalpha() and following.isalpha() and not character.isspace() and character not in "<>"
    if inside and character == SOFT_HYPHEN:  # the model reads the word whole
        parts[-1] = Entity(before, spelt([before]) + spelling)
    elif inside or regex.match(r"[\p{L}\p{M}]", character):
        parts.append(Entity(character, spelling))
    else:
        return False
    return True


def _merge_last(parts: list[Part]) -> None:
    """Make one of neighbours that act as one, such as a link around code: a model keeps few stand-ins best."""
    while True:
        roles = [role(part) for part in parts[-3:]]
        if roles == [Role.OPEN, Role.WORD, Role.CLOSE]:
            parts[-3:] = [Kept(spelt(parts[-3:]), Role.WORD)]
        elif roles[-2:] == [Role.WORD, Role.WORD]:
            parts[-2:] = [Kept(spelt(parts[-2:]), Role.WORD)]
        else:
            return
