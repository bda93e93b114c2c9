"""What to keep inside a paragraph of Markdown, and how to keep the model's words from reading as markup."""

import html
import re
from collections.abc import Callable, Iterable
from functools import partial

import regex

from seqdraft.documents.markup import ATTRIBUTES, CODE_TAGS, Span, marked, pattern
from seqdraft.documents.passage import SPACES, Kept, Part, Passage, Role

LABEL = r"(?:\\.|[^\[\]\\]|\[[^\[\]]*+\])*+"
# Targets that the parser takes for text: one with a template in it, and a reference that another file defines.
TARGET = r"(?:\((?=[^()]*\{[{%])(?:[^()]|\([^()]*+\))*+\)|\[[^\[\]^][^\[\]]*+\])"
ATTRIBUTE_LIST = r"\{:?\s*+(?:[.\#][^\W\d]|[\w-]++=)[^{}]*+\}"  # as in { .button } or {: target="_blank"}
WORD_START = r"""(?<![^\s\p{Ps}\p{Pi}\p{Pd}"'/\0])"""
KEPT = pattern(
    first=rf"""
        (?P<SUFFIX> (?<=[\0*_:\])]){ATTRIBUTE_LIST} )
      | (?P<MARK> \\?{ATTRIBUTE_LIST}(?=\s*+\Z) | \{{/\*.*?\*/\}}
                | \{{%-?\s*+(?:end\w++|if|elsif|elif|else|unless|for|case|when|assign|capture)\b[^{{}}]*?%\}} )
      | (?P<WORD> \{{%-?\s*+(?P<liquid>raw|comment|highlight)\b.*?\{{%-?\s*+end(?P=liquid)\s*+-?%\}}
                | !\[{LABEL}\]{TARGET} | \[[^\[\]]++\]\[\] | \+\+[^\s+]\S*?\+\+
                | \\\((?=[^()]{{1,3}}\\\)|[^()]*?[\\^_=+{{](?!\))).*?\\\)
                | (?<![^\W_])[^\W_]++(?:(?:\\_)++[^\W_]++)++ | (?<!\w)\w++(?P<script>[~^])\w++(?P=script)\w*+ )
      | (?P<STOP> (?<![^\n])(?::[\w -]++:|[-*+]|\#++)(?=[ \t]) | (?<=>)\n(?=<(?:[A-Z]|button|option|label)) )
    """,
    last=rf"""
        (?P<STOP> \A\[[ xX]\] | \A\[![A-Za-z]+\][-+]? | \\(?=\n) | \A\d++[.)](?=\s) | \A\[TOC\]\Z | (?<=\n):(?=\s)
                | (?=\|)(?<=(?:\A|\n)(?:\|[^\n]*)?)\| )
      | (?P<WORD> \\[!-/:-@\[-`{{-~] | \[\[[^\[\]]*+\]\] | \[\^[^\]\s]++\] )
      | (?P<OPEN> {WORD_START}(?:[*_~]++|==|\^\^)(?=[^\s.,;:!?)=]) | \[(?={LABEL}\](?:{TARGET}|{ATTRIBUTE_LIST})) )
      | (?P<CLOSE> (?<=\S)(?:[*_~]++|==|\^\^)(?!\w) | \](?:{TARGET}|{ATTRIBUTE_LIST}) )
      | (?P<MARK> [*_]++ | [\[\]] )
    """,
)
ALT_ATTRIBUTE = r"""\salt=(?:"(?P<attribute>[^"{]*+)"|'(?P<attribute>[^'{]*+)')"""
ALT_TEXT = regex.compile(
    rf"""(?P<ticks>`++).*?(?P=ticks) | <!--.*?--> | \{{[%/].*?[%/]\}} | (?i:<(?P<code>{CODE_TAGS})\b.*?</(?P=code)>)
       | (?<!\\)!\[(?P<label>{LABEL})\](?=\(|\[[^\]]) | <[A-Za-z](?={ATTRIBUTES}>)[^<>]*?{ALT_ATTRIBUTE}""",
    regex.VERBOSE | regex.DOTALL,
)
LINE_BREAK = re.compile(r"[ \t]*[\r\n][\s>]*")
# Whatever of these the source has is kept apart, so these are the model's own.
SPECIAL = regex.compile(
    r"""[\\`*_\[\]<|~{}] | &(?=\#?\w+;) | (?<=\A\d{1,9})[.)](?=\s|\Z)
      | \A(?:> | [-+\#=](?=[-\#=]*(?:\s|\Z)) | %(?=\s) | (?=:::|!!!|\?\?\?|///).)""",
    regex.VERBOSE,
)

escape_markdown = partial(SPECIAL.sub, r"\\\g<0>")


def escape_html(text: str) -> str:
    return html.escape(text, quote=False).replace("{", "&#123;")  # a brace would open an expression or a template


def escape_attribute(text: str) -> str:
    return escape_html(text).replace('"', "&quot;").replace("'", "&#39;")


def inline_parts(prose: str, breaks: Iterable[Kept], parse: Callable[[str], list[Span]]) -> list[Part]:
    """`parse` finds what the parser knows: links, images, code and maths."""
    parts = marked(prose, breaks, KEPT, parse(prose))
    return [_with_alt_texts(part, parse) if isinstance(part, Kept) else part for part in parts]


def _with_alt_texts(kept: Kept, parse: Callable[[str], list[Span]]) -> Kept:
    """An image is one word of its sentence, and its alt text is a passage of its own."""
    pieces: list[str | Passage] = []
    place = 0
    for found in ALT_TEXT.finditer(kept.text) if kept.role not in SPACES else ():
        for group, escape in (("label", escape_markdown), ("attribute", escape_attribute)):
            if found[group]:
                prose = LINE_BREAK.sub("\n", found[group])
                breaks = [Kept(gap, Role.WRAP) for gap in LINE_BREAK.findall(found[group])]
                alt = Passage(0, "", marked(prose, breaks, KEPT, parse(prose)), escape)
                pieces += [kept.text[place : found.start(group)], alt]
                place = found.end(group)
    return kept._replace(pieces=(*pieces, kept.text[place:])) if pieces else kept
