"""HTML and XHTML, whole pages or fragments. The text between two block tags is a passage, with its inline tags."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from html import unescape
from html.entities import html5
from typing import Any

import regex

from seqdraft.documents.elements import ATTRIBUTE, CODE_TAGS, OpenElements
from seqdraft.documents.formats.settings import FormatOptions
from seqdraft.documents.markup import BRACES, KeptSpan, escape_attribute, escape_html, marked, pattern
from seqdraft.documents.passage import Kept, Part, Passage, Role, line_ends, merged, placed, replacement, role
from seqdraft.errors import InputError, SeqdraftError
from seqdraft.extras import require

INLINE_TAGS = (
    "a|abbr|acronym|b|bdi|bdo|big|cite|code|data|del|dfn|em|font|i|img|input|ins|kbd|mark|math|nobr|output|q|rp|rt|ruby|s"
    "|samp|small|span|strike|strong|sub|sup|svg|time|tt|u|var|wbr"
)
INLINE = frozenset(INLINE_TAGS.split("|"))
CONTROLS = ("a", "button", "label")  # side by side they are a menu, and not a sentence
NOT_PROSE = frozenset(f"{CODE_TAGS}|xmp|listing|plaintext|iframe|noembed|rt|rp".split("|"))
PROSE_ATTRIBUTES = ("title", "alt", "placeholder", "aria-label")
DESCRIPTIONS = ("description", "og:description", "twitter:description")

SERVER_CODE = r"<\?(?:php\b|=).*?(?:\?>|\Z)|<%(?:(?!<[%/]).)*?%>|<!\[CDATA\[.*?(?:\]\]>|\Z)"
# The tokenizer must not see the < and the quotation marks of a template's code.
TEMPLATE = regex.compile(rf"{SERVER_CODE}|\{{%[^{{}}]*?%\}}|\{{\{{(?:(?!</)[^{{}}])*+\}}\}}", regex.DOTALL)
# The tokenizer would read what follows these start tags as raw text, so it is shown other names.
FALLBACK = re.compile(r"(?<=<)(?=noscript|noframes)n|(?<=</)(?=noscript|noframes)n", re.IGNORECASE)
EMPTY_IN_XML = re.compile(r"(?<=<)(?=(?:script|style|title|textarea|iframe)\b[^<>]*/>).", re.IGNORECASE)
XML = re.compile(r"\s*<\?xml|.{0,2000}?<html[^<>]*\sxmlns=", re.DOTALL)
PAGE = re.compile(r"<!doctype|<html|<head[\s>]", re.IGNORECASE)
CHARSET = re.compile(
    rb"""<meta\s[^<>]*?charset\s*=\s*["']?([\w-]+)|\A<\?xml[^<>]*?encoding=["']([\w-]+)""", re.IGNORECASE
)
UNTERMINATED = "|".join(sorted((name for name in html5 if not name.endswith(";")), reverse=True))
KEPT = pattern(
    first=rf"""
        (?P<STOP> (?=\{{%-?\s*+(?:end)?(?:block|else|elif|for|empty|plural|macro)){BRACES} )
      | (?P<MARK> {SERVER_CODE} | \{{%-?\s*+(?P<block>comment|verbatim|raw)\b(?:(?!\{{%-?\s*+(?P=block)).)*?
                  \{{%-?\s*+end(?P=block)\s*+-?%\}}
                | (?=\{{[%\#]|\{{\{{[~-]?\s*+(?:[\#/^!]|else\b|end\b|if\b|range\b)){BRACES}
                | &(?:nbsp|\#160|\#[xX]0*[aA]0); | &(?:{UNTERMINATED}|\#\d++|\#[xX]\p{{AHex}}++)(?!\w*;) )
      | (?P<CHARACTER> &(?:amp|quot|apos|[lr][sd]quo|[mn]dash|\#0*(?:3[489]|821[1267]|822[01])|\#[xX]0*2[267]); )
    """
)


def declared_encoding(data: bytes) -> str | None:
    """As browsers do, this takes Latin-1 for Windows-1252."""
    found = CHARSET.search(re.sub(rb"(?s)<!--.*?-->", b"", data[:8192]))
    name = (found[1] or found[2]).decode().lower() if found else None
    return "cp1252" if name in ("iso-8859-1", "latin1", "latin-1", "us-ascii", "ascii") else name


def passages(text: str, reading: FormatOptions) -> Iterator[Passage]:
    require("documents", "Reading HTML", "turbohtml")
    return placed(text, PageReader(text, reading).passages())


class PageReader:
    """Gathers the tags of one run of inline content at a time."""

    def __init__(self, text: str, reading: FormatOptions) -> None:
        self._text, self._language, self._encoding = text, reading.language, reading.encoding
        self._old_language: str | None = None
        self._elements = OpenElements(NOT_PROSE)
        # With no line ends, a token's column is its offset.
        self._masked = TEMPLATE.sub(lambda found: "{" * len(found[0]), text).replace("\r", " ").replace("\n", " ")
        self._masked = FALLBACK.sub("x", self._masked)
        if XML.match(text):
            self._masked = EMPTY_IN_XML.sub("x", self._masked)
        elif self._encoding and text.isascii() and PAGE.search(text) and not declared_encoding(text[:8192].encode()):
            self._encoding = "ascii"  # a browser would have to guess the encoding of any other character
        self._start, self._has_prose = 0, False  # of the run
        self._spans: list[KeptSpan] = []
        self._attributes: list[Passage] = []  # the values in the run's tags
        self._kept_from: int | None = None  # the span that opened an inline element with no prose, such as <code>
        self._after_control: int | None = None  # the span that closed one of CONTROLS, until prose follows
        self._inline_custom: set[str] = set()

    def passages(self) -> Iterator[Passage]:
        from turbohtml import TokenType, tokenize

        place = 0
        for token in tokenize(self._masked, capture_source=True):
            if token.source is None:
                continue
            self._add_text(place, token.col)
            start, place = token.col, token.col + len(token.source)
            if token.type not in (TokenType.START_TAG, TokenType.END_TAG):
                self._spans.append(KeptSpan(start, place, Role.MARK))
                continue
            if not (inline := self._is_inline(token.tag or "", token.type is TokenType.START_TAG)):
                yield from self._flush(start, place)
            try:
                (self._start_tag if token.type is TokenType.START_TAG else self._end_tag)(token, start, place)
            except SeqdraftError as error:
                raise InputError(error.parts, line_ends(self._text, 0, start)) from error
            if not inline:
                yield from self._flush(place, place)
        # A tag that the file cuts off is no text.
        end = found.start() if (found := re.compile("</?[A-Za-z]").search(self._masked, place)) else len(self._text)
        self._add_text(place, end)
        yield from self._flush(end, end)

    def _is_inline(self, name: str, opens: bool) -> bool:
        """A button, a label or a page's own element, such as <router-link>, is inline if it opens after some prose."""
        if name in INLINE or self._elements.has("svg") or self._elements.has("math"):
            return True
        if opens and self._has_prose and ("-" in name or name in CONTROLS):
            self._inline_custom.add(name)
        return name in self._inline_custom

    def _add_text(self, start: int, end: int) -> None:
        if not self._elements.in_prose:
            self._spans += [KeptSpan(start, end, Role.SLOT)] * (start < end)
        elif any(map(str.isalpha, unescape(self._text[start:end]))):
            self._has_prose, self._kept_from, self._after_control = True, None, None

    def _start_tag(self, token: Any, start: int, end: int) -> None:
        elements, name, attributes = self._elements, token.tag, dict(token.attrs)
        elements.end_implied(name)
        depth, was_prose = elements.depth, elements.in_prose
        self._attributes += self._values(
            name, attributes, start, end, elements.open(name, attributes, token.self_closing)
        )
        if was_prose and not elements.in_prose:
            self._kept_from = len(self._spans)
        kind = Role.OPEN if elements.depth > depth else Role.MARK
        if name in CONTROLS and self._after_control is not None:
            self._spans[self._after_control] = self._spans[self._after_control]._replace(role=Role.STOP)
            kind, self._after_control = Role.STOP, None
        self._spans.append(KeptSpan(start, end, kind))

    def _end_tag(self, token: Any, start: int, end: int) -> None:
        was_prose = self._elements.in_prose
        self._elements.close(token.tag)
        self._spans.append(KeptSpan(start, end, Role.CLOSE))
        if not was_prose and self._elements.in_prose and self._kept_from is not None:
            kind = Role.MARK if token.tag in ("svg", "rt", "rp") else Role.WORD
            self._spans[self._kept_from :] = [KeptSpan(self._spans[self._kept_from].start, end, kind)]
            self._kept_from = None
        elif token.tag in CONTROLS and was_prose:
            self._after_control = len(self._spans) - 1

    def _values(
        self, name: str, attributes: dict[str, str], start: int, end: int, translate: bool
    ) -> Iterator[Passage]:
        """The passages in a start tag: the attributes that are prose, and those that state the language."""
        wanted = set(PROSE_ATTRIBUTES)
        if name == "meta" and attributes.get("name", attributes.get("property", "")).lower() in DESCRIPTIONS:
            wanted.add("content")
        language = attributes.get("lang", attributes.get("xml:lang"))
        if name == "html":
            self._old_language = language
            if language is None and self._language and translate:
                yield replacement(start + len("<html"), "", f' lang="{self._language}"')
        restated = self._language and language is not None and language == self._old_language
        if not translate or not (restated or wanted & attributes.keys()):
            return
        for found in ATTRIBUTE.finditer(self._masked, start + 1 + len(name), end):
            quoted = (found["value"] or "").startswith(("'", '"'))
            first, last = found.start("value") + quoted, found.end("value") - quoted
            if found["value"] and found["name"].lower() in wanted and first < last:
                value = self._text[first:last]
                finish = str if quoted else partial(_in_quotes, value)
                yield Passage(0, "", _parts(value), self._escaper(escape_attribute), finish, first)
            elif restated and found["name"].lower() in ("lang", "xml:lang") and "{" not in (found["value"] or "{"):
                yield replacement(first, self._text[first:last], self._language or "")

    def _flush(self, end: int, following: int) -> Iterator[Passage]:
        """End the run at `end`, and start the next at `following`."""
        start, attributes = self._start, self._attributes
        if self._has_prose:
            run = self._text[start:end]
            start, run = end - len(run.lstrip()), run.strip()
            spans = [KeptSpan(at - start, to - start, kind, self._pieces(at, to)) for at, to, kind, _ in self._spans]
            spans = [span._replace(start=max(0, span.start)) for span in spans if span.end > 0]
            yield Passage(0, "", _fewer(_parts(run, spans)), self._escaper(escape_html), start=start)
        else:
            yield from attributes
        self._start, self._has_prose, self._spans, self._attributes = following, False, [], []
        self._kept_from, self._after_control, self._inline_custom = None, None, set()

    def _pieces(self, start: int, end: int) -> tuple[str | Passage, ...]:
        first, last = (bisect_left(self._attributes, at, key=lambda value: value.start) for at in (start, end))
        pieces: list[str | Passage] = []
        for value in self._attributes[first:last]:
            pieces += [self._text[start : value.start], value]
            start = value.start + len(value.text)
        return (*pieces, self._text[start:end]) if pieces else ()

    def _escaper(self, escape: Callable[[str], str]) -> Callable[[str], str]:
        return partial(_encodable, escape, self._encoding or "utf-8")


def _encodable(escape: Callable[[str], str], encoding: str, words: str) -> str:
    return escape(words).encode(encoding, "xmlcharrefreplace").decode(encoding)


def _in_quotes(old: str, new: str) -> str:
    """For a value that had none."""
    return new if new == old else f'"{new}"'


def _parts(text: str, tags: Sequence[KeptSpan] = ()) -> list[Part]:
    line_end = re.compile(r"\n|\r(?!\n)")
    return marked(line_end.sub("\n", text), [Kept(end, Role.WRAP) for end in line_end.findall(text)], KEPT, tags)


def _fewer(parts: Sequence[Part]) -> list[Part]:
    """Make one of tags that act as one, and of an icon with the tags around it: a model keeps few stand-ins best."""
    groups: list[tuple[Role | None, list[Part]]] = []
    for part in parts:
        kind, before = role(part), [kind for kind, _ in groups[-2:]]
        if kind is Role.CLOSE and before[-1:] == [Role.OPEN]:
            groups[-1] = Role.MARK, [*groups[-1][1], part]
        elif kind is Role.CLOSE and before == [Role.OPEN, None] and _is_symbol(groups[-1][1]):
            groups[-2:] = [(Role.MARK, [*groups[-2][1], *groups[-1][1], part])]
        elif before[-1:] == [kind] and kind in (None, Role.OPEN, Role.CLOSE, Role.MARK):
            groups[-1][1].append(part)
        else:
            groups.append((kind, [part]))
    return [part for kind, group in groups for part in (group if kind is None else [merged(group, kind)])]


def _is_symbol(characters: Sequence[Part]) -> bool:
    """As the ¶ or # that links to a heading."""
    return len(characters) == 1 and characters[0] in ("¶", "#", "§", "*", "†")
