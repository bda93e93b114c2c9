"""The parser, with rules for the blocks that MDX, Docusaurus, MkDocs, MyST, Jekyll and Hugo add to Markdown.

Nothing is rendered. A rule only steps over its markers and its code, and leaves tokens for its prose. As in
markdown-it, a rule gets its first line and the line to stop before. If `silent`, it only says whether it applies.
"""

from bisect import bisect_left
from functools import cache, partial
from typing import Any

import regex
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from mdit_py_plugins.deflist import deflist_plugin
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.footnote import footnote_plugin

from seqdraft.documents import icu
from seqdraft.documents.elements import CODE_TAGS
from seqdraft.documents.formats.markdown.inline import ALT_ATTRIBUTE, CODE_SHORTCODE, PARAMETERS
from seqdraft.documents.markup import ATTRIBUTES, BRACES, KeptSpan
from seqdraft.documents.passage import Role

# The parser recurses into each container, and past its limit it skips the rest of the page. So from this depth on,
# each line is read by itself.
DEEPEST = 80
FENCE = regex.compile(r"(?P<fence>`{3,}+(?!.*`)|~{3,}).*")
LIST_MARKERS = regex.compile(r"(?:>\s*|(?:[-*+:]|\d{1,9}[.)]|#+)\s+)*+(?P<prose>.*)")

# MkDocs' boxes and tabs, whose content is indented.
BOX = regex.compile(r"""(?:(?:!!!|\?\?\?\+?)(?:\s*\w[^"]*+|\s+(?="))|===[!+]*\s+(?="))(?:"(?P<prose>.*)")?\s*""")
# Lines that are markers in themselves, with a title at most.
MARKER = regex.compile(
    r"""  :{3,}+ \s*+ [\w-]++ (?: \[(?P<prose>.*)\](?:\{.*\})? | (?:\{.*\})?\s++(?P<prose>[^{\[].*) ) \s*
        | :{3,}+ .*                                                # :::tip, with or without a title
        | /{3,}+ (?: \s*+[\w-]++ \s*+ (?:\|(?P<prose>.*))? )? \s*  # /// note | Title
        | \*\[[^\]]++\]: (?P<prose>.*)                             # an abbreviation
        | ;?-+8<-+ \s++ \S.*                                       # a file to include
        | \([^\s()]++\)= \s* | \+\+\+ (?:\s.*)? | %++ (?:\s.*)?    # MyST's target, break and comment
        | \[[^\]^][^\]]*+\]: \s*+ \S*\{[{%].*                      # a link's definition with a template in it
    """,
    regex.VERBOSE,
)
REST_OF_LINE = regex.compile(r"(?P<prose>.*)")
API_OPTIONS = regex.compile(r"(?:options|handler|rendering|selection):.*")  # of mkdocstrings' "::: module"

# MyST's directives. Those between backticks are code unless they are named here, and those between colons are prose.
DIRECTIVE = regex.compile(r"(?P<fence>:{3,}|`{3,}|~{3,})\s*\{(?P<name>\w[\w:-]*)\}(?P<prose>.*)")
TITLED = regex.compile(  # what follows the name is prose too
    "admonition|attention|caution|danger|error|hint|important|note|seealso|tip|warning|todo|topic|sidebar|margin|rubric"
    r"|dropdown|toggle|card|grid-item-card|tab-item|tab|tabbed|table|list-table|exercise|prf:\w+"
)
UNTITLED = regex.compile(
    "figure|figure-md|image|epigraph|highlights|pull-quote|compound|container|div|only|grid|grid-item|tab-set"
    "|card-carousel|hlist|solution|version-?(?:added|changed|removed)|deprecated"
)
CODE_DIRECTIVE = regex.compile(
    r"code(?:-block|-cell)?|sourcecode|(?:literal)?include|math|raw|toctree|eval-rst|csv-table|mermaid|graphviz|uml"
    r"|bibliography|contents|index|glossary|parsed-literal|test\w+|doctest|auto\w+"
)
OPTION = regex.compile(r":(?:alt|caption):\s(?P<prose>.*)|:[\w-]+:(?:\s.*)?")

SHORTCODES = rf"(?:\{{\{{[<%]{PARAMETERS}+[>%]\}}\}}[ \t]*+)*"
SHORTCODE_END = r"\{\{[<%]\s*/\s*NAME\s*[>%]\}\}"
# In Docsy's pane, each tab is code unless the pane or the tab says text=true.
CODE_PANE = regex.compile(rf"\{{\{{<\s*+tabpane\b(?!{PARAMETERS}?\s(?:text=.?true|code=.?false))")
PANE_TAB = regex.compile(
    rf"{SHORTCODES}?\{{\{{<\s*+(tab)\b(?!{PARAMETERS}?\s(?:text=.?true|code=.?false)){PARAMETERS}+(?<!/\s*)>\}}\}}"
)
AFTER_CODE = regex.compile(rf"\s*+(?:{SHORTCODES}|\([^\s()]++\)|\{{[^{{}}]*+\}}|[.,;])\s*+")  # or a formula's label
# Code between two markers, as patterns for the first and the second. NAME stands for the first's first group.
VERBATIM = [
    (regex.compile(opening), closing)
    for opening, closing in (
        (
            r"\{%-?\s*(highlight|codeblock|comment|schema|javascript|stylesheet|mermaid|katex)\b",
            r"\{%-?\s*endNAME\s*-?%\}",
        ),
        (rf"{SHORTCODES}?{CODE_SHORTCODE}", SHORTCODE_END),
        (r"\{::(comment|nomarkdown)\b(?!.*/\})", r"\{:/(?:NAME)?\}"),
        (rf"<(?=[A-Z])((?i:{CODE_TAGS}))(?=[\s>]){ATTRIBUTES}(?<!/)>", "</NAME>"),
        (r"\\begin\{([a-zA-Z]+\*?)\}", r"\\end\{NAME\}"),
        (r"(?m)()\\\[(?=[ \t]*$|.*[\\^_={].*\\\][ \t]*$)", r"\\\]"),
        (r"(?m)(-+8<-+)[ \t]*$", "NAME"),
    )
]
MODULE = regex.compile(  # MDX's own statements
    r"""import\s+(?:["'{*]|(?:type\s+)?[\w$]+\s*(?:,\s*[{*]|\sfrom\s*["'])|type\s+\{)"""
    r"|export\s+(?:[{*]|(?:const|let|var|function|async|class|default|type|interface)\s)"
)
UNINDENTED = regex.compile(r"[^\s)\]}]")  # and not the end of a function
TAG = rf"</?(?:(?P<name>[A-Za-z][\w.-]*+)(?=[\s/>]){ATTRIBUTES})?>"
TAGS_ALONE = regex.compile(rf"(?:(?:{TAG}|{BRACES})[ \t]*+)++$", regex.MULTILINE)
COMPONENT = regex.compile(r"\A\{|</?[A-Z>]|=\{|\sclassName=|\smarkdown(?=[\s=>])")  # not plain HTML
PLACEHOLDER = regex.compile(r"\{\{?\s*\w[\w-]*+(?!=)")  # which is a word of its sentence, even on a line of its own
REFERENCE_ROLE = regex.compile(r"\{(?:ref|doc|term|numref|download)\}(`)([^`<]+?) ?<[^`<>]+>`")


class State(StateBlock):
    component_end = 0  # the line that closes the components that are open
    pane_end = 0  # the offset at which a pane of code tabs closes

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._found: dict[str, tuple[int, Any]] = {}

    def is_code_block(self, line: int) -> bool:
        """Inside a component, indentation is only layout."""
        return line >= self.component_end and self.level < DEEPEST and super().is_code_block(line)

    def text_start(self, line: int) -> int:
        return self.bMarks[line] + self.tShift[line]

    def match(self, pattern: regex.Pattern[str], line: int) -> regex.Match[str] | None:
        """Of a line's whole text."""
        return pattern.fullmatch(self.src, self.text_start(line), self.eMarks[line])

    def line_of(self, offset: int) -> int:
        return bisect_left(self.eMarks, offset)

    def search(self, pattern: str, offset: int) -> regex.Match[str] | None:
        """The last answer is used again, or each unclosed marker would cost a search of the whole page."""
        start, found = self._found.get(pattern, (len(self.src) + 1, None))
        if offset < start or (found and found.start() < offset):
            self._found[pattern] = offset, (found := regex.compile(pattern).search(self.src, offset))
        return found

    def add_prose(self, found: regex.Match[str], group: str = "prose") -> None:
        if (text := found.groupdict().get(group)) and "\n" not in text:
            token, line = self.push("inline", "", 0), self.line_of(start := found.start(group))
            token.content, token.map = text, [line, line + 1]
            token.meta = {"column": start - self.src.rfind("\n", 0, start) - 1, "attribute": group == "attribute"}

    def parse_inside(self, first: int, end: int, indent: int) -> None:
        """Read a container's lines, as far as they have its indentation."""
        outer = self.blkIndent, self.lineMax, self.parentType
        self.blkIndent, self.lineMax, self.parentType, self.line = indent, end, "container", first
        self.level += 1
        self.md.block.tokenize(self, first, end)
        self.level -= 1
        self.blkIndent, self.lineMax, self.parentType = outer

    def parse_indented(self, marker: int, first: int, end: int, most: int) -> None:
        """Read the lines from `first` that are indented further than the line `marker`, by up to `most` columns."""
        self.line = first
        if (body := self.skipEmptyLines(first)) < end and self.sCount[body] > self.sCount[marker]:
            self.parse_inside(first, end, min(self.sCount[body], self.sCount[marker] + most))

    def closing_line(self, fence: str, first: int, end: int) -> int:
        closing = regex.compile(rf"{fence}{fence[0]}*\s*")
        return next((line for line in range(first, end) if self.match(closing, line)), end)


def parse(source: str, environment: dict[str, Any]) -> list[Any]:
    state = State(source, parser(), environment, [])
    parser().block.tokenize(state, 0, state.lineMax)
    return state.tokens


@cache
def parser() -> Any:
    made: Any = MarkdownIt("commonmark", {"maxNesting": DEEPEST + 20}).enable("table")
    made.use(footnote_plugin, inline=False).use(deflist_plugin)
    made.use(dollarmath_plugin, allow_space=False, allow_digits=False, double_inline=True).disable("footnote_ref")
    made.validateLink = lambda url: True  # nothing is rendered
    made.block.ruler.before("table", "too_deep", _too_deep)
    made.block.ruler.after("code", "module", _module)
    made.block.ruler.after("code", "site", _site_block, {"alt": ["paragraph", "reference", "blockquote"]})
    ruler = made.inline.ruler
    for name, rule in zip(ruler.get_active_rules(), ruler.getRules(""), strict=True):
        if name in ("backticks", "link", "image", "autolink", "math_inline"):
            ruler.at(name, partial(_recorded, rule, name))
    return made


def _site_block(state: State, line: int, end: int, silent: bool) -> bool:
    if state.is_code_block(line) or state.src[state.text_start(line) : state.text_start(line) + 1].isalnum():
        return False
    return any(rule(state, line, end, silent) for rule in (_directive, _verbatim, _formula, _box, _marker, _tags))


def _too_deep(state: State, line: int, end: int, silent: bool) -> bool:
    if state.level < DEEPEST:
        return False
    if fence := state.match(FENCE, line):
        state.line = min(state.closing_line(fence["fence"], line + 1, end) + 1, end)
    elif found := state.match(LIST_MARKERS, line):
        state.add_prose(found)
        state.line = line + 1
    return True


def _module(state: State, line: int, end: int, silent: bool) -> bool:
    """It ends at a blank line, unless that is inside a function or a template string."""
    if state.level or state.sCount[line] or not MODULE.match(state.src, state.text_start(line)):
        return False
    ticks = 0
    for last in range(line, end):
        state.line, ticks = last + 1, ticks + state.src.count("`", state.bMarks[last], state.eMarks[last])
        if state.isEmpty(last) and ticks % 2 == 0 and UNINDENTED.match(state.src, state.bMarks[last + 1]):
            break
    return True


def _directive(state: State, line: int, end: int, silent: bool) -> bool:
    """Also a plain fence inside a component, where its code need not be indented as it is."""
    found = state.match(DIRECTIVE, line)
    name, colons = (found["name"], found["fence"][0] == ":") if found else ("", False)
    prose = TITLED.fullmatch(name) or UNTITLED.fullmatch(name) or (colons and not CODE_DIRECTIVE.fullmatch(name))
    if not (prose or colons):
        found = state.match(FENCE, line) if line < state.component_end else None
    if silent or not found:
        return bool(found)
    first, closing = line + 1, state.closing_line(found["fence"], line + 1, end)
    if prose:
        if TITLED.fullmatch(name):
            state.add_prose(found)
        if first < closing and state.src.startswith("---", state.text_start(first)):
            first = state.closing_line("---", first + 1, closing) + 1
        while first < closing and (option := state.match(OPTION, first)):
            state.add_prose(option)
            first += 1
        indents = [state.sCount[each] for each in range(first, closing) if not state.isEmpty(each)]
        state.parse_inside(first, closing, min(indents, default=0))
    state.line = min(closing + 1, end)
    return True


def _verbatim(state: State, line: int, end: int, silent: bool) -> bool:
    start = state.text_start(line)
    if CODE_PANE.match(state.src, start) and (close := state.search(SHORTCODE_END.replace("NAME", "tabpane"), start)):
        state.pane_end = close.start()
    for opening, closing in [*VERBATIM, *[(PANE_TAB, SHORTCODE_END)] * (start < state.pane_end)]:
        if found := opening.match(state.src, start):
            close = state.search(closing.replace("NAME", regex.escape(found[1])), found.end())
            last = state.line_of(close.end()) if close else end
            if close and last < end and AFTER_CODE.fullmatch(state.src, close.end(), state.eMarks[last]):
                state.line = state.line if silent else last + 1
                return True
    return False


def _formula(state: State, line: int, end: int, silent: bool) -> bool:
    """Display maths may follow prose without a blank line, and a line of it such as "+ b" starts no list."""
    start = state.text_start(line)
    if not state.src.startswith("$$", start) or state.src.count("$$", state.bMarks[state.line], start) % 2:
        return False
    close = state.search(r"\$\$|\n[ \t>]*\n", start + 2)
    if not close or close[0] != "$$" or (last := state.line_of(close.end())) >= end:
        return False
    prose = not AFTER_CODE.fullmatch(state.src, close.end(), state.eMarks[last])
    if prose and last == line:  # a formula within a line of prose
        return False
    if not silent:
        if prose and (rest := REST_OF_LINE.match(state.src, close.end())):
            state.add_prose(rest)
        state.line = last + 1
    return True


def _box(state: State, line: int, end: int, silent: bool) -> bool:
    if (found := state.match(BOX, line)) and not silent:
        state.add_prose(found)
        state.parse_indented(line, line + 1, end, most=4)
    return bool(found)


def _marker(state: State, line: int, end: int, silent: bool) -> bool:
    found = state.match(MARKER, line)
    if not found or (found[0][0] == "%" and line and state.src[state.eMarks[line - 1] - 1].isdigit()):  # "5\n% of"
        return False
    if not silent:
        state.add_prose(found)
        state.line = line + 1
        if state.line < end and found[0][0] == ":" and state.match(API_OPTIONS, state.line):
            while state.line < end and (state.isEmpty(state.line) or state.sCount[state.line] > state.sCount[line]):
                state.line += 1
    return True


def _tags(state: State, line: int, end: int, silent: bool) -> bool:
    """Components, expressions and a template's tags, on lines of their own."""
    found = TAGS_ALONE.match(state.src, state.text_start(line))
    if not found or not (COMPONENT.search(found[0]) or line < state.component_end):
        return False
    if (last := state.line_of(found.end())) >= end or regex.match(rf"(?i)<(?:{CODE_TAGS})\b.*(?<!/)>\s*$", found[0]):
        return False
    if (PLACEHOLDER.match(found[0]) and last == line) or icu.ARGUMENT.match(found[0]):
        return False
    if silent:
        return True
    for alt in regex.finditer(ALT_ATTRIBUTE, state.src, pos=found.start(), endpos=found.end()):
        state.add_prose(alt, "attribute")
    state.line = last + 1
    for start, name in zip(found.starts("name"), found.captures("name"), strict=True):
        if state.src[start - 1] == "<" and (close := state.search(f"</{regex.escape(name)}>", start)):
            state.component_end = max(state.component_end, state.line_of(close.start()) + 1)
    if last + 1 < state.component_end or found[0].startswith(("{%", "{{")):
        state.parse_indented(line, last + 1, end, most=len(state.src) if last < state.component_end else 3)
    return True


def _recorded(rule: Any, name: str, state: Any, silent: bool) -> bool:
    """Run one of the parser's inline rules and note what it took, since its tokens have no offsets."""
    start = state.pos
    if not rule(state, silent):
        return False
    if silent or state.src is not state.env["prose"]:  # an image's description is parsed apart
        return True
    opening, label = start + 1, state.md.helpers.parseLinkLabel(state, start) if name == "link" else -1
    if name == "backticks" and state.src[start - 1 : start] == "}":
        role = REFERENCE_ROLE.fullmatch(state.src, max(0, state.src.rfind("{", 0, start)), state.pos)
        start, label = (role.start(), role.end(2)) if role else (start, -1)
    if label > 0 and state.src[label : state.pos] not in ("]", "][]"):  # where the text is not the link's name too
        state.env["spans"] += [KeptSpan(start, opening, Role.OPEN), KeptSpan(label, state.pos, Role.CLOSE)]
    else:
        state.env["spans"].append(KeptSpan(start, state.pos, Role.WORD))
    return True
