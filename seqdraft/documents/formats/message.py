"""One message of a locale file or a catalog: its placeholders, and what would break them in the model's words.

Each library has a syntax of its own, and a file seldom names its library. So all placeholders are kept, and the model's
words are escaped only for the syntax that their message already has.
"""

from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from typing import NamedTuple

import regex

from seqdraft.documents import icu
from seqdraft.documents.formats import text
from seqdraft.documents.markup import BRACES, pattern
from seqdraft.documents.passage import WORDS, Kept, Part, Role, raw_text

# gettext's names for the languages whose format strings are like printf's.
PRINTF_FLAGS = regex.compile(
    r"(?:possible-)?(?:c|objc|python|php|perl|awk|tcl|lua|ruby|javascript|java-printf|elisp|librep|gcc-internal|boost|go"
    r"|object-pascal|d|gfc-internal)-format"
)
DOUBLED_BRACES = {"python-brace-format", "csharp-format", "c++-format", "rust-format"}
WIDTH = r"(?:\*(?:\d++\$)?|\d*+)"
CONVERSION = rf"{WIDTH}(?:\.{WIDTH})?(?:<PRI\w++>|(?:(?:hh?|ll?|[qLjzZtw])(?=[diouxXnfegsc]))?[A-Za-z@])"
NAMED = rf"%(?:\([^()]*+\)|\d++\$|<(?!PRI)\w++>)[-+0\#\ ']*+{CONVERSION}"
# Without a flag, "50% done" has no placeholder.
BY_POSITION = {True: rf"%[-+0\#\ ']*+{CONVERSION}", False: rf"(?<!\d)%[-+0\#_]?{CONVERSION}(?![a-z]{{2}})"}
# Qt's %1 and Symfony's %name%, which printf would read in another way.
OTHER_PERCENTS = r"%L?[1-9]\d?+%?(?![\d.]*+[dfisuxX](?![a-z])) | %[A-Za-z]\w{2,}+%"
BOOST, LISP = r"%\d++%", r"~[\d,:@]*+[A-Za-z%&](?![a-z])"
PLACEHOLDERS = rf"""
    `[^`'\s]++'(?!\w*`) | \$\w++\$ | \$\d++ | \$t\([^()]*+\)
  | @(?:\.\w++)?:(?:\([^()]*+\)|[\w.-]*\w) | (?<![\w:]):[A-Za-z]\w++(?!:) | __\w+?__ | <\d++\s*/> | <\w++></\w++>
  | (?<![\w'])(?P<quote>''?)(?!{icu.HEAD}){BRACES}(?P=quote) | (?<![\w-])-[A-Za-z](?![\w-])
"""
MNEMONIC = r"(?<![\w&])&(?=\p{L}++(?![;\d]))"  # the key of a menu's item, as in "&Open"
INNER_MNEMONIC = regex.compile(r"\A([^&_]*?)\b(\p{Lu}\p{Ll}*+)([&_])(\p{Ll}++(?![;\w])[^&_]*+)\Z")  # as in "E&xit"
# Whole values that are settings: a colour, a locale's code, a direction, the pattern of a date, or data.
DATE_FIELD = r"(?:y+|Y+|M+|L+|Do|D+|d+|E+|H+|h+|m+|s+|S+|[aAzZ])"
SETTING = regex.compile(
    rf"\#\p{{AHex}}{{3,8}}|[a-z]{{2,3}}[-_](?:[A-Z]{{2}}|Han[st]|Latn|Cyrl)|ltr|rtl|data:\S++|[!-~]{{200,}}+"
    rf"|(?=.*(\w)\1){DATE_FIELD}(?:[-./:, ]++{DATE_FIELD})++"
)
TAG = regex.compile(r"<(?!\w++(?: \w++)++>)/?\w[^<>]*+>|&\#?\w++;")


class ParsedMessage(NamedTuple):
    parts: Sequence[Part]
    escape: Callable[[str], str]


def read_message(value: str, flags: Collection[str] = ()) -> ParsedMessage:
    """`flags` are gettext's."""
    if SETTING.fullmatch(value):
        return ParsedMessage([Kept(value, Role.WORD)], str)
    printf = any(map(PRINTF_FLAGS.fullmatch, flags))
    parts = [_in_order(part, printf) for part in text.parts(value, _kept(printf))]
    return ParsedMessage(parts, _escaper(value, parts, flags, printf))


def with_leading_mnemonic(label: str) -> str:
    """A marker inside a word moves to the word's start, so that the model reads the word whole."""
    return INNER_MNEMONIC.sub(r"\1\3\2\4", label) if len(label) <= 40 else label


def placeholders(parts: Sequence[Part]) -> list[str]:
    kept = raw_text(part for part in parts if isinstance(part, Kept))
    return sorted(
        regex.findall(rf"{NAMED}|{BY_POSITION[True]}|{LISP}|%\d|\$\w+|\{{[^{{}}]*\}}", kept.replace("%%", ""))
    )


@cache
def _kept(printf: bool) -> regex.Pattern[str]:
    return pattern(
        first=rf"""(?P<WORD> %% | {NAMED} | {BOOST if printf else OTHER_PERCENTS} | {PLACEHOLDERS} )
                 | (?P<SLOT> {BY_POSITION[printf]} | {LISP} ) | (?P<STOP> \| )
                 | (?P<OPEN> <\d++> | {MNEMONIC} | \[(?=[^\[\]]*+\]\([^\s()]) )
                 | (?P<CLOSE> </\d++> | \]\((?:[^\s()]|\([^\s()]*+\))++\) ) | {text.PHRASE}""",
        last=rf"{text.LAYOUT} | (?P<MARK> [\x00-\x08\x0b-\x1f] )",
    )


def _in_order(part: Part, printf: bool) -> Part:
    """An address or a piece of code must keep its place too, if it has a placeholder that is filled in by position."""
    if isinstance(part, Kept) and part.role is Role.WORD:
        unnamed = regex.sub(rf"%%|{NAMED}", "", part.text)
        if regex.search(rf"{BY_POSITION[printf]}|\{{(?:[:!][^{{}}]*+)?\}}", unnamed):
            return part._replace(role=Role.SLOT)
    return part


def _escaper(value: str, parts: Sequence[Part], flags: Collection[str], printf: bool) -> Callable[[str], str]:
    kept = " ".join(part.text for part in parts if isinstance(part, Kept) and part.role in WORDS)
    rules: list[tuple[str, str]] = []  # patterns, and what replaces them
    if printf or ("%" not in parts and regex.search(rf"%%|{NAMED}|{BY_POSITION[False]}", kept)):
        rules += [("%", "%%")]
    elif regex.search(r"%L?\d", kept):
        rules += [(r"%(?=\w)", "% ")]
    if "java-format" in flags:
        rules += [("'++", "''"), ("[{}]++", r"'\g<0>'")]
    elif not DOUBLED_BRACES.isdisjoint(flags):
        rules += [("[{}]", r"\g<0>\g<0>")]
    elif "{" in value and not icu.ARGUMENT.search(value):
        # It may be ICU's, where the apostrophe of l'{name} would quote the placeholder, or another library's.
        rules += [(r"\{", "("), (r"\}", ")"), (r"'\Z", "’")]
    if "lisp-format" in flags or "scheme-format" in flags:
        rules += [("~", "~~")]
    if "sh-format" in flags:  # which has no escape
        rules += [(r"\$", "＄")]
    elif "$" in kept:
        rules += [(r"\$(?=[\w{])", "$ ")]
    if "|" in value:  # between the plural forms of vue-i18n, Laravel and Symfony
        rules += [(r"\|", "¦")]
    if TAG.search(value):
        rules += [(r"&(?=\#?\w+;)", "&amp;"), ("<", "&lt;")]
    return partial(_escaped, rules)


def _escaped(rules: Sequence[tuple[str, str]], words: str) -> str:
    for special, escaped in rules:
        words = regex.sub(special, escaped, words)
    return words
