"""Markdown, as CommonMark with GitHub's tables and footnotes, maths and front matter."""

import html
import re
from collections.abc import Iterator
from functools import cache, partial
from itertools import pairwise
from typing import Any

from seqdraft.documents.markup import CODE_TAGS, Span, marked, pattern
from seqdraft.documents.passage import Kept, Part, Passage, Role
from seqdraft.extras import require

LINE = re.compile(r"([^\r\n]*)(?:\r\n?|\n|\Z)")  # as the parser counts them
# It may be empty. After a blank line it needs a key, or the dashes are only a rule.
FRONT_MATTER = re.compile(
    r"\A\s*(---|\+\+\+)[ \t]*\n(?=[^\n]|\n+[a-z_][\w-]*(?::| ?=)).*?^(?:\1|\.\.\.)[ \t]*$", re.DOTALL | re.MULTILINE
)
CODE_START = re.compile(rf"<!--.*?-->|<({CODE_TAGS})(?=[\s>])[^<>]*(?<!/)>", re.IGNORECASE | re.DOTALL)
CODE = re.compile(rf"<(?:[!?]|(?:{CODE_TAGS})\b)", re.IGNORECASE)  # a block of HTML that has no prose
KEPT = pattern(
    r"""(?P<STOP> \A\[[ xX]\] | \A\[![A-Za-z]+\] | (?<![^\n])(?::::|!!!)[^\n]* | \\(?=\n) | \A\d++[.)](?=\s)
               | \A\[TOC\]\Z | (?<=\n):(?=\s) )
      | (?P<WORD> \\[!-/:-@\[-`{-~] | \[\[[^\[\]]*+\]\] | \[\^[^\]\s]++\] )
      | (?P<OPEN> (?<![^\s\p{Ps}\p{Pi}\p{Pd}"'/\0])[*_~]++(?=[^\s.,;:!?)]) ) | (?P<CLOSE> (?<=\S)[*_~]++(?!\w) )
      | (?P<MARK> [*_]++ | [\[\]] )"""
)
KEPT_IN_HTML = pattern()
# Whatever of these the source has is kept apart, so these are the model's own.
SPECIAL = re.compile(
    r"[\\`*_\[\]<|~]|&(?=#?\w+;)|\A(?:>|[-+#=](?=[-#=]*(?:\s|\Z)))|(?:(?<=\A\d)|(?<=\A\d\d))[.)](?=\s)"
)


def passages(text: str) -> Iterator[Passage]:
    lines = list(LINE.finditer(text))
    source = FRONT_MATTER.sub(lambda found: "\n" * found[0].count("\n"), "\n".join(line[1] for line in lines))
    tokens: list[Any] = []
    environment: dict[str, Any] = {}  # the parser keeps the links' definitions here
    _parser().block.parse(source, _parser(), environment, tokens)
    place = searched = code_end = 0
    for index, token in enumerate(tokens):
        content, raw = token.content, token.type == "html_block"
        if not (token.type == "inline" or (raw and not CODE.match(content.lstrip()))) or not content.strip():
            continue
        cell = tokens[index - 1].type in ("th_open", "td_open")
        # The parser gives a block's lines without what their containers put before them, and no columns.
        spans = []
        for line, piece in zip(lines[token.map[0] :], content.rstrip().split("\n"), strict=False):
            piece = piece.strip().replace("|", "\\|") if cell else piece.strip()
            find = text.find if cell else text.rfind
            start = find(piece, max(line.start(), searched), line.end(1))
            spans.append((start, searched := start + len(piece)))
        # A blank line ends a block of HTML, even inside its <pre>, and the parser takes the rest for Markdown.
        spans = [(max(start, code_end), end) for start, end in spans if end > code_end]
        if raw and spans and (code := _code_past(text, spans[0][0], spans[-1][1])):
            spans, code_end = [(start, min(end, code[0])) for start, end in spans if start < code[0]], code[1]
        if not spans:
            continue
        breaks = [
            Kept(gap := text[end:start], Role.STOP if gap.startswith("  ") else Role.WRAP)
            for (_, end), (start, _) in pairwise(spans)
        ]
        prose = "\n".join(text[start:end] for start, end in spans)
        parts: list[Part] = (
            marked(prose, breaks, KEPT_IN_HTML) if raw else marked(prose, breaks, KEPT, _inline(prose, environment))
        )
        escape = partial(html.escape, quote=False) if raw else partial(SPECIAL.sub, r"\\\g<0>")
        yield Passage(token.map[0] + 1, text[place : spans[0][0]], parts, escape)
        place = spans[-1][1]
    yield Passage(0, text[place:])


def _code_past(text: str, start: int, end: int) -> tuple[int, int] | None:
    """The element of code, if any, that opens between these offsets and closes after them."""
    for opening in CODE_START.finditer(text, start, end):
        closing = opening[1] and re.compile(rf"</{opening[1]}>", re.IGNORECASE).search(text, opening.end())
        if closing and closing.end() > end:
            return opening.start(), closing.end()
    return None


def _inline(prose: str, environment: dict[str, Any]) -> list[Span]:
    """Where the links, images, code and maths are."""
    spans: list[Span] = []
    _parser().inline.parse(prose, _parser(), environment | {"prose": prose, "spans": spans}, [])
    return spans


@cache
def _parser() -> Any:
    require("documents", "Reading Markdown", "mdit_py_plugins")
    from markdown_it import MarkdownIt
    from mdit_py_plugins.dollarmath import dollarmath_plugin
    from mdit_py_plugins.footnote import footnote_plugin

    parser = MarkdownIt("commonmark", {"maxNesting": 100}).enable("table").use(footnote_plugin, inline=False)
    parser.use(dollarmath_plugin, allow_space=False, allow_digits=False, double_inline=True).disable("footnote_ref")
    parser.validateLink = lambda url: True  # type: ignore[method-assign]  # nothing is rendered
    ruler = parser.inline.ruler
    for name, rule in zip(ruler.get_active_rules(), ruler.getRules(""), strict=True):
        if name in ("backticks", "link", "image", "autolink", "math_inline"):
            ruler.at(name, partial(_recorded, rule, name == "link"))
    return parser


def _recorded(rule: Any, link: bool, state: Any, silent: bool) -> bool:
    """Run one of the parser's inline rules and note what it took, since its tokens have no offsets."""
    start = state.pos
    if not rule(state, silent):
        return False
    if not silent and state.src is state.env["prose"]:  # and not an image's description, which is parsed apart
        label = state.md.helpers.parseLinkLabel(state, start) if link else -1
        if label > 0 and state.src[label : state.pos] not in ("]", "][]"):  # where the text is not the link's name too
            state.env["spans"] += [Span(start, start + 1, Role.OPEN), Span(label, state.pos, Role.CLOSE)]
        else:
            state.env["spans"].append(Span(start, state.pos, Role.WORD))
    return True
