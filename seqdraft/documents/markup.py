"""Finding what is not prose inside a passage: tags, placeholders, addresses, code and symbols."""

import html
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import NamedTuple

import regex

from seqdraft.documents import icu
from seqdraft.documents.elements import CODE_TAGS, Protected, protected_ranges
from seqdraft.documents.notes import BAD_MESSAGE
from seqdraft.documents.passage import MARKUP, Entity, Kept, Part, Passage, Role, is_space, merged, raw_text, role
from seqdraft.documents.spacing import UNSPACED

BLOCK_TAGS = "br|hr|p|div|h[1-6]|[uod]l|li|d[dt]|table|t[rdh]|thead|tbody|details|summary|blockquote|center|figcaption"
SUFFIXES = "md|rst|txt|py|js|ts|rs|sh|jsonl?|ya?ml|toml|ini|cfg|html?|css|xml|csv|tsv|pdf|png|jpe?g|com|org|net|io"
# Nested only so deep: with no bound, a page of unclosed braces would be read to its end for each of them.
BRACES = reduce(lambda inner, _: rf"\{{(?:[^{{}}]++|{inner})*+\}}", range(10), r"\{[^{}]*+\}")
ATTRIBUTES = rf"""(?:=(?:"[^"]*+"|'[^']*+'|{BRACES})|"[^"<]*+"|'[^'<]*+'|[^<>])*+"""
ENTITY = regex.compile(r"&#?\w+;")
LONGEST_MERGED = 10_000  # characters. Each merge copies them, so a longer run would take quadratic time.
SOFT_HYPHEN = "\xad"
# The patterns see this in place of each character of a script without spaces, so that a name or a URL ends there.
IDEOGRAPH = "\u2027"
EMPHASIS = regex.compile(r"\*{1,3}|_{1,3}|~~|==")

# Each group is named after its role. A SUFFIX stays with what is kept just before it, and a CHARACTER is prose.
# The first that matches at a place wins.
COMMON = rf"""
    (?P<MARK> <!--(?:(?!<!--).)*?--> | <\d[\d:.]*+> | \{{\\[^{{}}]*+\}} | \x1b\[[\d;]*+m )
  | (?P<WORD> (?i: <(?P<element>{CODE_TAGS})\b(?:(?!<(?P=element)\b).)*?</(?P=element)> )
            | (?P<ticks>`++)[^`]++(?P=ticks) )
  | (?P<STOP> (?i: </?(?:{BLOCK_TAGS})(?=[\s/>]){ATTRIBUTES}> ) )
  | (?P<CLOSE> </[A-Za-z][^<>]*+> )
  | (?P<OPEN> <(?i:[biusvc]|em|strong|font|span|lang)(?=[\s.>]){ATTRIBUTES}>
            | <(?P<name>[A-Za-z][\w.-]*+){ATTRIBUTES}>(?=.{{0,2000}}?</(?P=name)>) )
  | (?P<SLOT> \{{(?:[:!][^{{}}]*+)?\}} | (?<!\d)%[-+0\#]?\d*+(?:\.\d++)?l{{0,2}}[sdifgxur@](?![a-z]) )
  | (?P<WORD> <[A-Za-z]{ATTRIBUTES}> | [$%\#]?{BRACES}
            | %(?:\(\w++\)|\d++\$)[-+0\#]?[\d.]*+[a-z@] | %[A-Z_]++% | %% | \$[A-Za-z_]\w*+ | &\#?\w++;
            | \b(?:[a-z][a-z0-9+]*+://|www\.|mailto:)
              (?:[^\s<>()"\0{IDEOGRAPH}]|(?<=[/=\#_]){IDEOGRAPH}++|\([^\s<>()]*+\))+(?<![.,;:!?*_~'’”»\]])
            | (?<![\w.+-])[\w.+-]*+@\w[\w-]*+(?:\.\w[\w-]*+)*+
            | (?<![\w./~-])(?:~|\.\.?)?/\w[\w./-]*(?<![.-]) | (?<![\w./-])[^\W_][\w./-]*\.(?:{SUFFIXES})\b(?:/[\w/-]*+)?
            | (?<![\w.])[^\W\d_]\w*+(?:\.\w++)*+\(\) | (?<![\w.])[a-z]\w++(?:\.[a-z]\w++){{2,}}
            | (?<![\w-])--[a-z][\w-]*+ | (?<![^\W_])[^\W_]++(?:_++[^\W_]++)++ | \b[A-Za-z]:\\[\w\\.]*\w )
  | (?P<MARK> (?<!\w):[a-z][a-z0-9_+-]*+:(?!\w) | \\[nrt]
            | (?:(?=[\p{{So}}\p{{Co}}\p{{Cs}}\u2190-\u21ff\ufeff])(?!°)\X)++ )
"""
SYMBOLS = rf"""(?P<MARK> (?<={IDEOGRAPH})(?:{EMPHASIS.pattern}) | (?:{EMPHASIS.pattern})(?={IDEOGRAPH}) )
             | (?P<WORD> `++ | [<>{{}}\\^~|] )"""  # many vocabularies lack these
GROUPS = ("ARGUMENT", "SUFFIX", "CHARACTER", *Role.__members__)


class KeptSpan(NamedTuple):
    start: int
    end: int
    role: Role
    pieces: tuple[str | Passage, ...] = ()  # as those of `Kept`


@dataclass(frozen=True, eq=False)
class Branch(Passage):
    """Of an ICU argument. Its `escape` is ICU's, and that of the passage around it applies afterwards."""


def pattern(*, first: str = "(?!)", last: str = "(?!)") -> regex.Pattern[str]:
    """What every format keeps, between the patterns of a format's own."""
    return regex.compile(f"{first} | {COMMON} | {last} | {SYMBOLS}", regex.VERBOSE | regex.DOTALL)


def escape_html(text: str) -> str:
    return html.escape(text, quote=False).replace("{", "&#123;")  # a brace would open an expression or a template


def escape_attribute(text: str) -> str:
    return escape_html(text).replace('"', "&quot;").replace("'", "&#39;")


def marked(text: str, breaks: Iterable[Kept], kept: regex.Pattern[str], known: Iterable[KeptSpan] = ()) -> list[Part]:
    """A passage's parts. `breaks` has what each newline in `text` stands for, and `known` what a parser found."""
    gaps, spans, hidden = iter(breaks), sorted(known, key=_outermost_first), list(text)
    characters: list[Part] = [next(gaps) if character == "\n" else character for character in text]
    for start, end, *_ in spans:
        hidden[start:end] = "\0" * (end - start)
    for start, end, whole in protected_ranges("".join(hidden)):
        # Its one piece says that nothing inside is to be rewritten, not even an alt text.
        spans.append(KeptSpan(start, end, Role.WORD if whole else Role.SLOT, (raw_text(characters[start:end]),)))
        hidden[start:end] = "\0" * (end - start)
    seen, unspaced = UNSPACED.subn(IDEOGRAPH, "".join(hidden))
    parts = _parts(characters, seen, sorted(spans, key=_outermost_first), kept)
    return _with_paired_emphasis(parts) if unspaced else parts


def _with_paired_emphasis(parts: list[Part]) -> list[Part]:
    """Without spaces around them, only their order tells a mark that opens from one that closes."""
    opened: dict[str, int] = {}
    for index, part in enumerate(parts):
        if isinstance(part, Kept) and part.role in MARKUP and EMPHASIS.fullmatch(part.text):
            if part.text in opened and not is_space(parts[index - 1]):
                parts[opened.pop(part.text)], parts[index] = Kept(part.text, Role.OPEN), Kept(part.text, Role.CLOSE)
            elif index + 1 < len(parts) and not is_space(parts[index + 1]):
                opened[part.text] = index
    return parts


def _outermost_first(span: KeptSpan) -> tuple[int, int]:
    return span.start, -span.end


def _parts(
    characters: list[Part], text: str, known: list[KeptSpan], kept: regex.Pattern[str], plural: bool | None = None
) -> list[Part]:
    """`text` has NUL in place of what is `known`. In a branch of an ICU argument, `plural` says which kind that is."""

    def branch(start: int, end: int, in_plural: bool) -> Branch:
        inside = known[bisect_left(known, (start,)) : bisect_left(known, (end,))]
        inside = [span._replace(start=span.start - start, end=span.end - start) for span in inside]
        parts = _parts(characters[start:end], text[start:end], inside, kept, in_plural)
        return Branch(0, "", parts, icu.escaper(in_plural))

    def argument(start: int) -> KeptSpan:
        end, branches, in_plural = icu.read_argument(text, start)
        if not branches:
            malformed = Passage(
                0, "", [Kept(raw_text(characters[start:end]), Role.WORD)], notes=frozenset([BAD_MESSAGE])
            )
            return KeptSpan(start, end, Role.WORD, (malformed,))
        pieces: list[str | Passage] = []
        place = start
        for first, last in branches:
            pieces += [raw_text(characters[place:first]), branch(first, last, in_plural or bool(plural))]
            place = last
        return KeptSpan(start, end, Role.WORD, (*pieces, raw_text(characters[place:end])))

    pattern = _with_icu(kept, bool(plural)) if plural is not None or icu.ARGUMENT.search(text) else kept
    spans, groups, place = list(known), {}, 0
    while place < len(text) and (match := pattern.search(text, place)):
        group = groups[match.start()] = next(filter(match.groupdict().get, GROUPS))
        kind = Role.__members__.get(group, Role.CLOSE)
        spans.append(argument(match.start()) if group == "ARGUMENT" else KeptSpan(*match.span(), kind))
        place = spans[-1].end
    parts: list[Part] = []
    place = 0
    for start, end, kind, pieces in sorted(spans, key=_outermost_first):
        if end > place:
            parts += characters[place:start]
            spelling, place = raw_text(characters[max(start, place) : end]), end
            if groups.get(start) == "SUFFIX" and parts and isinstance(last := parts[-1], Kept):
                parts[-1] = merged([last, Kept(spelling, kind)], last.role)
            elif groups.get(start) == "CHARACTER":
                parts.append(Entity(html.unescape(spelling)[0], spelling))
            elif not _add_entity(parts, spelling, text[end : end + 1]):
                parts.append(Kept(spelling, kind, pieces))
                _merge_last(parts)
    return parts + characters[place:]


@cache
def _with_icu(kept: regex.Pattern[str], plural: bool) -> regex.Pattern[str]:
    number = r"| \#" * plural
    syntax = rf"(?P<ARGUMENT> {icu.HEAD} ) | (?P<WORD> {icu.QUOTED} {number} ) | (?P<CHARACTER> '' )"
    return regex.compile(f"{syntax} | {kept.pattern}", kept.flags)


def nested(passage: Passage, outer: Callable[[str], str] = str) -> Iterator[tuple[Passage, Callable[[str], str]]]:
    """The passages inside one at any depth, and then that one, each with the whole escape for its place."""
    inner, is_branch = passage.inner, isinstance(passage, Branch)
    escape = outer if is_branch else passage.escape
    for each in inner:
        yield from nested(each, escape)
    if is_branch or any(isinstance(each, Branch) for each in inner):
        for_icu = passage.escape if is_branch else icu.escaper(plural=False)
        yield passage, lambda words: escape(for_icu(words))
    else:
        yield passage, escape


def protect(parts: Sequence[Part], start: int, ranges: Sequence[Protected]) -> Sequence[Part]:
    """Keep the parts that lie in any of a document's `ranges`. `start` is the first part's offset there."""
    index, new, held = bisect_left(ranges, start + 1, key=lambda each: each.end), list[Part](), list[Part]()
    if index == len(ranges):
        return parts
    for part in parts:
        if (end := start + len(raw_text([part]))) > start and index < len(ranges) and end > ranges[index].start:
            held.append(part)
            if end >= ranges[index].end:
                text, held = raw_text(held), []
                whole = ranges[index].whole and end - len(text) <= ranges[index].start
                new.append(Kept(text, Role.WORD if whole else Role.SLOT))
                index = bisect_left(ranges, end + 1, key=lambda each: each.end)
        else:
            (held or new).append(part)
        start = end
    return [*new, Kept(raw_text(held), Role.STOP)] if held else new


def _add_entity(parts: list[Part], spelling: str, following: str) -> bool:
    """An entity that is part of a word is prose: the model must read café, and not caf X1."""
    if not ENTITY.fullmatch(spelling) or len(character := html.unescape(spelling)) != 1:
        return False
    before = parts[-1] if parts and isinstance(parts[-1], str) else ""
    inside = before.isalpha() and following.isalpha() and not character.isspace() and character not in "<>"
    if inside and character == SOFT_HYPHEN:  # the model reads the word whole
        parts[-1] = Entity(before, raw_text([before]) + spelling)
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
            parts[-3:] = [merged(parts[-3:], Role.WORD)]
        elif roles[-2:] == [Role.WORD, Role.WORD] and len(raw_text(parts[-2:-1])) < LONGEST_MERGED:
            parts[-2:] = [merged(parts[-2:], Role.WORD)]
        else:
            return
