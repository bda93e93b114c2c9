"""Keeping the links to a page's own headings alive.

A site makes a heading's anchor from its words, so new words would break each link to it. Such a heading gets its old
anchor as a tag, which works whichever way the site spells the new one.
"""

import html
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from unicodedata import normalize
from urllib.parse import unquote

LINK = re.compile(r"""(?:\]\(\s*<?|\]:\s*<?|\b(?:href|to)=["'])#([^\s()<>"']+)""")
EXPLICIT = re.compile(r"""\b(?:id|name)=["']([^"'\s]+)["']|^\((\S+)\)=""", re.MULTILINE)
OWN_ID = re.compile(r"\{(?::|/\*)?\s*(?:\.[\w-]+\s+)*#[^{}]*\}\s*\Z")  # as in "## Title {#name}"
INVISIBLE = re.compile(r"!\[[^\[\]]*\]\([^()]*\)|(?<=\])(?:\([^()]*\)|\[[^\[\]]*\])|</?[A-Za-z][^<>]*>|\{[:. ][^{}]*\}")


class Anchors:
    """Takes a page's headings in order."""

    def __init__(self, page: str) -> None:
        explicit = {"".join(names) for names in EXPLICIT.findall(page)}
        self._linked: defaultdict[str, list[str]] = defaultdict(list)
        for name in dict.fromkeys(map(unquote, LINK.findall(page))):
            if name not in explicit:
                self._linked[_letters(name)].append(name)
        self._seen: Counter[str] = Counter()

    def finisher(self, heading: str) -> Callable[[str], str]:
        """A function that gives the heading's new text the anchors that it needs."""
        if OWN_ID.search(heading):
            return str
        letters = _letters(_slug(heading))
        repeat = self._seen[letters]  # the second "Usage" is #usage-1
        self._seen[letters] += 1
        return partial(_anchored, heading, self._linked.pop(f"{letters}{repeat or ''}", []))


def _anchored(old: str, names: list[str], new: str) -> str:
    if not names or _slug(new) == _slug(old):
        return new
    return "".join(f'<a id="{html.escape(name)}"></a>' for name in names) + new


def _slug(heading: str) -> str:
    """As GitHub makes it."""
    pieces = heading.split("`")  # code is at the odd places, and a tag there is text
    shown = (piece if index % 2 else html.unescape(INVISIBLE.sub("", piece)) for index, piece in enumerate(pieces))
    return re.sub(r"[^\w -]", "", "".join(shown).strip().lower()).replace(" ", "-")


def _letters(name: str) -> str:
    """What all sites' anchors for one heading share. They differ in punctuation, case and accents."""
    return "".join(filter(str.isalnum, normalize("NFKD", name.casefold())))
