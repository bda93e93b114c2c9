"""Markdown: CommonMark with GitHub's tables and footnotes, maths, front matter, and what site generators add."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import yaml

from seqdraft.documents.elements import CODE_TAGS, MARKED, Protected, protected_ranges
from seqdraft.documents.formats.markdown.anchors import Anchors
from seqdraft.documents.formats.markdown.inline import escape_markdown, inline_parts
from seqdraft.documents.markup import escape_attribute, escape_html, protect
from seqdraft.documents.passage import Kept, Passage, Role
from seqdraft.extras import require

LINE = re.compile(r"([^\r\n]*)(?:\r\n?|\n|\Z)")  # as the parser counts them
FRONT_MATTER = re.compile(r"\s*(---|\+\+\+)[ \t]*\n(.*?)^(?:\1|\.\.\.)[ \t]*$", re.DOTALL | re.MULTILINE)
SETTING = re.compile(r"""["']?[\w.-]+["']? *(?::(?:\s|\Z)|=)|\[+[\w.-]+]+\Z""")  # a key of YAML or TOML
CODE_START = re.compile(rf"<!--.*?-->|<({CODE_TAGS})(?=[\s>])[^<>]*(?<!/)>", re.IGNORECASE | re.DOTALL)
# A block of HTML that has no prose. One that starts with a comment may have some after it.
CODE = re.compile(rf"<(?:(?!!--(?s:.*?)-->[^\n]*?\w)[!?]|(?:{CODE_TAGS})\b)", re.IGNORECASE)


def passages(text: str) -> Iterator[Passage]:
    require("documents", "Reading Markdown", "mdit_py_plugins")
    from seqdraft.documents.formats.markdown.blocks import parse, parser

    lines = list(LINE.finditer(text))
    environment: dict[str, Any] = {}  # the parser keeps the links' definitions here
    tokens = parse(_without_front_matter("\n".join(line[1] for line in lines)), environment)
    anchors, unclosed, protected = Anchors(text), set[str](), _protected(text, lines, tokens)
    place = searched = code_end = 0
    for index, token in enumerate(tokens):
        content, raw, parent = token.content, token.type == "html_block", tokens[index - 1].type
        if not (token.type == "inline" or (raw and not CODE.match(content.lstrip()))) or not content.strip():
            continue
        # The parser gives a block's lines without what their containers put before them, and no columns.
        spans, cell = [], parent in ("th_open", "td_open")
        for number, piece in enumerate(content.rstrip().split("\n"), token.map[0]):
            piece = piece.strip().replace("|", "\\|") if cell else piece.strip()
            find = text.find if cell or "column" in token.meta else text.rfind
            start = find(
                piece, max(lines[number].start() + token.meta.get("column", 0), searched), lines[number].end(1)
            )
            spans.append((start, searched := start + len(piece)))
        # A blank line ends a block of HTML, even inside its <pre>, and the parser takes the rest for Markdown.
        spans = [(max(start, code_end), end) for start, end in spans if end > code_end]
        if raw and spans and (code := _code_past(text, spans[0][0], spans[-1][1], unclosed)):
            spans, code_end = [(start, min(end, code[0])) for start, end in spans if start < code[0]], code[1]
        if not spans:
            continue
        breaks = [
            Kept(gap := text[end:start], Role.STOP if gap.startswith("  ") else Role.WRAP)
            for (_, end), (start, _) in pairwise(spans)
        ]
        prose = "\n".join(text[start:end] for start, end in spans)
        parts = protect(
            inline_parts(prose, breaks, partial(_inline_spans, parser(), environment)), spans[0][0], protected
        )
        escape = escape_attribute if token.meta.get("attribute") else escape_html if raw else escape_markdown
        finish = anchors.finisher(prose) if parent == "heading_open" else str
        yield Passage(token.map[0] + 1, text[place : spans[0][0]], parts, escape, finish, start=spans[0][0])
        place = spans[-1][1]
    yield Passage(0, text[place:])


def _protected(text: str, lines: list[re.Match[str]], tokens: list[Any]) -> list[Protected]:
    """An element that is not to be translated may hold several blocks. A tag inside a block of code opens none."""
    if not MARKED.search(text):
        return []
    code = {number for token in tokens if token.type in ("fence", "code_block") for number in range(*token.map)}
    return list(protected_ranges("".join("x" * len(line[0]) if n in code else line[0] for n, line in enumerate(lines))))


def _inline_spans(parser: Any, environment: dict[str, Any], prose: str) -> list[Any]:
    """Where the links, images, code and maths are."""
    spans: list[Any] = []
    parser.inline.parse(prose, parser, environment | {"prose": prose, "spans": spans}, [])
    return spans


def _without_front_matter(source: str) -> str:
    found = FRONT_MATTER.match(source)
    return "\n" * found[0].count("\n") + source[found.end() :] if found and _is_settings(found[2]) else source


def _is_settings(text: str) -> bool:
    """Whether this is front matter, and not the text between two rules at the top of a page."""
    lines = text.splitlines()
    keys = [line for line in lines if line and not line.startswith((" ", "\t", "#", "- ", "]", "}"))]
    if not keys:  # it may be empty, or hold only comments. A heading or a list has a blank line beside it.
        return all(line.startswith("#") for line in lines) or not text.strip()
    if not lines[0].strip() and keys[0][0].isupper():  # as in "Note: this page is a draft."
        return False
    if all(map(SETTING.match, keys)):  # templates and stray colons make much real front matter invalid YAML
        return True
    try:
        return isinstance(yaml.compose(text, yaml.SafeLoader), yaml.MappingNode)
    except (yaml.YAMLError, RecursionError):
        return keys[0][0].islower() and SETTING.match(keys[0]) is not None


def _code_past(text: str, start: int, end: int, unclosed: set[str]) -> tuple[int, int] | None:
    """The element of code, if any, that opens between these offsets and closes after them.

    `unclosed` remembers the names that have no closing tag left, so that the page is not searched for them again.
    """
    for opening in CODE_START.finditer(text, start, end):
        if not opening[1] or (name := opening[1].lower()) in unclosed:
            continue
        if not (closing := re.compile(rf"</{name}>", re.IGNORECASE).search(text, opening.end())):
            unclosed.add(name)
        elif closing.end() > end:
            return opening.start(), closing.end()
    return None
