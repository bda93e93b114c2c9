"""HTML's elements: which are open at a place, and whether their text is to be translated."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import regex

from seqdraft.errors import SeqdraftError

MAX_DEPTH = 512  # where browsers stop nesting too
CODE_TAGS = "code|kbd|samp|tt|var|pre|script|style|textarea|svg|math|codeblock|mermaid|syntaxhighlighter"
VOID_TAGS = "area|base|basefont|br|col|embed|frame|hr|img|input|keygen|link|meta|param|source|track|wbr"
BLOCK_TAGS = (
    "address|article|aside|blockquote|center|dd|details|dialog|div|dl|dt|fieldset|figcaption|figure|footer|form|h1|h2|h3"
    "|h4|h5|h6|header|hgroup|hr|li|main|menu|nav|ol|p|pre|section|summary|table|tbody|td|tfoot|th|thead|tr|ul"
)
VOID, BLOCKS = frozenset(VOID_TAGS.split("|")), frozenset(BLOCK_TAGS.split("|"))
# End tags that a page may leave out. For each start tag: the elements that it ends, and those that shield them.
IMPLIED_ENDS = {
    name: (ended.split(), barriers.split())
    for names, ended, barriers in (
        ("li", "li", "ul ol menu"),
        ("dt dd", "dt dd", "dl"),
        ("td th", "td th", "table"),
        ("tr", "tr td th caption colgroup", "table"),
        ("thead tbody tfoot", "thead tbody tfoot tr td th caption colgroup", "table"),
        ("option", "option", "select"),
        ("optgroup", "option optgroup", "select"),
        ("rt rp", "rt rp", "ruby"),
        ("a", "a", "table"),
        ("body", "head", ""),
    )
    for name in names.split()
}
ATTRIBUTE = regex.compile(r"""(?P<name>[^\s/>=]++)(?:\s*+=\s*+(?P<value>"[^"]*+"|'[^']*+'|[^\s>]*+))?""")
MARKED = regex.compile(r"""(?i)translate\s*=\s*["'{]*no|notranslate""")
# In other formats than HTML, a tag between backticks or in a comment is no tag.
TAG = regex.compile(
    r"""(?<!`)(?P<ticks>`++)(?:[^`\n]|\n(?!\s*\n))++(?P=ticks) | <!--.*?(?:-->|\Z)
      | <(?P<end>/?)(?P<name>[A-Za-z][\w.:-]*+)(?P<attributes>(?=[\s/>])(?:"[^"]*+"|'[^']*+'|[^<>])*+)>""",
    regex.VERBOSE | regex.DOTALL,
)
BLANK_LINE = regex.compile(r"(?:\r\n?+|\n)[ \t]*+[\r\n]|\Z")


class Element(NamedTuple):
    name: str
    translate: bool  # HTML's translation mode, which covers its attributes too
    code: bool  # its content is code, whatever the mode


class OpenElements:
    """The stack of open elements. `code` names those whose content is never prose."""

    def __init__(self, code: frozenset[str] = frozenset()) -> None:
        self._code, self._stack, self._counts = code, [Element("", True, False)], Counter[str]()

    @property
    def depth(self) -> int:
        return len(self._stack) - 1

    @property
    def in_prose(self) -> bool:
        return self._stack[-1].translate and not self._stack[-1].code

    def has(self, name: str) -> bool:
        return self._counts[name] > 0

    def end_implied(self, name: str) -> None:
        """Close the elements that a start tag of this name ends."""
        if name in BLOCKS:
            self._close_within(["p"], ["button", "table", "object"])
        if name in IMPLIED_ENDS:
            self._close_within(*IMPLIED_ENDS[name])

    def open(self, name: str, attributes: Mapping[str, str], self_closing: bool) -> bool:
        """Return whether the element's own attributes are to be translated."""
        parent, mode = self._stack[-1], attributes.get("translate", "inherit").strip().lower()
        translate = {"no": False, "yes": True, "": True}.get(mode, parent.translate)
        translate &= "notranslate" not in attributes.get("class", "").split()
        if not self_closing and name not in VOID:
            if self.depth == MAX_DEPTH:
                raise SeqdraftError(f"Elements may be nested {MAX_DEPTH} deep, and <{name:.40}> is deeper. Close some.")
            self._stack.append(Element(name, translate, parent.code or name in self._code))
            self._counts[name] += 1
        return translate and not parent.code

    def close(self, name: str) -> None:
        while self.has(name) and self._pop() != name:
            pass

    def _close_within(self, ended: list[str], barriers: list[str]) -> None:
        outermost = self.depth + 1
        for depth in range(self.depth, 0, -1) if any(map(self.has, ended)) else ():
            if self._stack[depth].name in barriers:
                break
            if self._stack[depth].name in ended:
                outermost = depth
        while self.depth >= outermost:
            self._pop()

    def _pop(self) -> str:
        self._counts[name := self._stack.pop().name] -= 1
        return name


class Protected(NamedTuple):
    start: int
    end: int
    whole: bool  # it is one whole element, and not the piece before or after a translate="yes"


def protected_ranges(text: str) -> Iterator[Protected]:
    """Where a text that may hold tags has elements with translate="no" or the class notranslate, in order."""
    place = 0 if MARKED.search(text) else len(text)
    while tag := TAG.search(text, place):
        place = tag.end()
        if tag["name"] and not tag["end"] and MARKED.search(tag["attributes"]):
            for found in _element_ranges(text, tag):
                yield found
                place = found.end


def _element_ranges(text: str, first: regex.Match[str]) -> list[Protected]:
    elements = OpenElements()
    if _open(elements, first):
        return []
    if not elements.depth:
        return [Protected(*first.span(), True)]
    edges, end = [first.start()], None  # each edge starts or ends a range
    for tag in filter(lambda tag: tag["name"], TAG.finditer(text, first.end())):
        name, was_prose = tag["name"].lower(), elements.in_prose
        if not tag["end"]:
            elements.end_implied(name)
        if not elements.depth or (tag["end"] and name in BLOCKS and not elements.has(name)):
            end = tag.start()  # the next item starts, or the parent ends
            break
        if tag["end"]:
            elements.close(name)
        else:
            _open(elements, tag)
        if not elements.depth:
            end = tag.end()
            break
        if elements.in_prose != was_prose:
            edges.append(tag.start() if was_prose else tag.end())
    if end is None and first["name"].lower() not in BLOCKS - {"p"}:  # left open, it ends with its paragraph
        end = next(BLANK_LINE.finditer(text, first.end())).start()
    end = len(text) if end is None else end
    edges = [*(edge for edge in edges if edge < end), end]
    return [Protected(start, stop, len(edges) == 2) for start, stop in zip(edges[::2], edges[1::2], strict=False)]


def _open(elements: OpenElements, tag: regex.Match[str]) -> bool:
    found = ATTRIBUTE.finditer(tag["attributes"].removesuffix("/"))
    attributes = {
        each["name"].lower().replace("classname", "class"): (each["value"] or "").strip("\"'{}") for each in found
    }
    return elements.open(tag["name"].lower(), attributes, tag["attributes"].endswith("/"))
