"""What to keep inside a paragraph of Markdown, and how to keep the model's words from reading as markup."""

import re
from collections.abc import Callable, Iterable
from functools import partial

import regex

from seqdraft.documents.elements import CODE_TAGS
from seqdraft.documents.markup import ATTRIBUTES, KeptSpan, escape_attribute, marked, pattern
from seqdraft.documents.passage import SPACES, Kept, Part, Passage, Role, role

LABEL = r"(?:\\.|[^\[\]\\]|\[[^\[\]]*+\])*+"
# Targets that the parser takes for text: one with a template in it, and a reference that another file defines.
TARGET = r"(?:\((?=[^()]*\{[{%])(?:[^()]|\([^()]*+\))*+\)|\[[^\[\]^][^\[\]]*+\])"
ATTRIBUTE_LIST = r"\{:?\s*+(?:[.\#][^\W\d]|[\w-]++=)[^{}]*+\}"  # as in { .button } or {: target="_blank"}
WORD_START = r"""(?<![^\s\p{Ps}\p{Pi}\p{Pd}"'/\0])"""
# Hugo's shortcodes and Liquid's tags whose content is code, by their names.
CODE_SHORTCODES = (
    "highlight|code|code-?block|code-toggle|mermaid|katex|math|comment|goat|plantuml|chart"
    "|terminal|command|console|shell"
)
# ...or by a parameter. A `lang` of two letters is a natural language, unless a programming language is known by them.
NAMES_CODE = r"""\s(?:code-?lang|syntax|lang(?:uage)?(?!=["']?(?!sh|go|[jtcfrhp]s|py|rb|kt|vb)[a-z]{2}\b))=["']?\w"""
PARAMETERS = r"""(?:"[^"]*+"|`[^`]*+`|(?![>%]\}\}|\{\{[<%])[^"`])*"""
CODE_SHORTCODE = (
    rf"\{{\{{[<%]\s*+(?P<shortcode>(?:{CODE_SHORTCODES})(?![\w/-])|text(?=\s++[a-z]++[\s>])"
    rf"|[\w-]++(?={PARAMETERS}?{NAMES_CODE})(?!{PARAMETERS}?\stext=.?true)){PARAMETERS}+(?<!/\s*)[>%]\}}\}}"
)
KEPT = pattern(
    first=rf"""
        (?P<SUFFIX> (?<=[\0*_:\])]){ATTRIBUTE_LIST} )
      | (?P<MARK> \\?{ATTRIBUTE_LIST}(?=\s*+\Z) | \{{/\*.*?\*/\}}
                | \{{%-?\s*+(?:end\w++|if|elsif|elif|else|unless|for|case|when|assign|capture)\b[^{{}}]*?%\}} )
      | (?P<WORD> {CODE_SHORTCODE}.*?\{{\{{[<%]\s*+/\s*+(?P=shortcode)\s*+[>%]\}}\}}
                | \{{%-?\s*+(?P<liquid>raw|comment|highlight|codeblock)\b.*?\{{%-?\s*+end(?P=liquid)\s*+-?%\}}
                | !\[{LABEL}\]{TARGET} | \[[^\[\]]++\]\[\] | \+\+[^\s+]\S*?\+\+
                | \\begin\{{(?P<environment>[a-zA-Z]++\*?)\}}.*?\\end\{{(?P=environment)\}}
                | \\\[\n.*?\\\] | \\\((?=[^()]{{1,3}}\\\)|[^()]*?[\\^_=+{{](?!\))).*?\\\)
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
DISPLAY_MATHS = re.compile(r"\$\$|\\begin\{|\\\[\s")
LINE_BREAK = re.compile(r"[ \t]*[\r\n][\s>]*")
# Whatever of these the source has is kept apart, so these are the model's own.
SPECIAL = regex.compile(
    r"""[\\`*_\[\]<|~{}] | &(?=\#?\w+;) | (?<=\A\d{1,9})[.)](?=\s|\Z)
      | \A(?:> | [-+\#=](?=[-\#=]*(?:\s|\Z)) | %(?=\s) | (?=:::|!!!|\?\?\?|///).)""",
    regex.VERBOSE,
)

escape_markdown = partial(SPECIAL.sub, r"\\\g<0>")


def inline_parts(prose: str, breaks: Iterable[Kept], parse: Callable[[str], list[KeptSpan]]) -> list[Part]:
    """`parse` finds what the parser knows: links, images, code and maths."""
    parts = marked(prose, breaks, KEPT, parse(prose))
    for index, part in enumerate(parts):
        if isinstance(part, Kept) and DISPLAY_MATHS.match(part.text):
            _keep_line_breaks(parts, index)
    return [_with_alt_texts(part, parse) if isinstance(part, Kept) else part for part in parts]


def _keep_line_breaks(parts: list[Part], formula: int) -> None:
    """Those on either side of a formula, which a site shows as a block only if it has lines of its own."""
    for index in (formula - 1, formula + 1):
        if 0 <= index < len(parts) and isinstance(gap := parts[index], Kept) and role(gap) is Role.WRAP:
            parts[index] = gap._replace(role=Role.STOP)
    if isinstance(kept := parts[formula], Kept) and LINE_BREAK.search(kept.text):
        parts[formula] = kept._replace(role=Role.STOP)


def _with_alt_texts(kept: Kept, parse: Callable[[str], list[KeptSpan]]) -> Kept:
    """An image is one word of its sentence, and its alt text is a passage of its own."""
    pieces: list[str | Passage] = []
    place = 0
    for found in ALT_TEXT.finditer(kept.text) if kept.role not in SPACES and not kept.pieces else ():
        for group, escape in (("label", escape_markdown), ("attribute", escape_attribute)):
            if found[group]:
                prose = LINE_BREAK.sub("\n", found[group])
                breaks = [Kept(gap, Role.WRAP) for gap in LINE_BREAK.findall(found[group])]
                alt = Passage(0, "", marked(prose, breaks, KEPT, parse(prose)), escape)
                pieces += [kept.text[place : found.start(group)], alt]
                place = found.end(group)
    return kept._replace(pieces=(*pieces, kept.text[place:])) if pieces else kept
