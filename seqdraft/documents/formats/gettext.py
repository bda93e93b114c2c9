"""gettext's catalogs and templates. Each empty msgstr is filled in and marked fuzzy, and all else stays.

polib checks the file and reads its flags and header. It would write the file back in its own layout, so the new lines
are put into the original text.
"""

import codecs
import gettext
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from seqdraft.documents.formats.message import placeholders, read_message, with_leading_mnemonic
from seqdraft.documents.formats.settings import FormatOptions
from seqdraft.documents.notes import Note
from seqdraft.documents.passage import Kept, Part, Passage, Role, line_ends, placed, raw_text, replacement
from seqdraft.errors import InputError
from seqdraft.extras import require
from seqdraft.lines import LINE

STRING = re.compile(r'"((?:[^"\\\r\n]++|\\.)*+)"')
FIELD = re.compile(rf"(?P<keyword>msg\w++(?:\[(?P<form>\d{{1,3}})\])?)?[ \t]*+(?P<strings>(?:{STRING.pattern}\s*+)++)")
ESCAPE = re.compile(r"\\(?:[0-7]{1,3}|x[0-9a-fA-F]{2}|[abfnrtv\\\"])")
ESCAPES = {"\\": r"\\", '"': r"\"", "\n": r"\n", "\t": r"\t", "\r": r"\r"}
CHARSET = re.compile(rb'^[^#\n]*"Content-Type:[^"]*?charset=([\w-]+)', re.MULTILINE | re.IGNORECASE)
SEPARATOR = "\0"  # between the singular and the plural, as in a compiled catalog
MAX_FORMS = 20
# In these, a form cannot leave out an argument that is given by its position or number.
EVERY_ARGUMENT = frozenset(["python-format", "lua-format", "qt-format", "lisp-format", "scheme-format"])
OTHER_LANGUAGE = Note("The output, from {} on, is not in the Language of the header. Correct that, and Plural-Forms.")


class QuotedString(NamedTuple):
    start: int  # of its first opening quotation mark
    end: int
    raw: str  # what stands between its quotation marks


@dataclass
class CatalogEntry:
    fields: dict[str, QuotedString]  # by keyword
    start: int  # of its first line that must follow the flags
    flags: int | None  # the offset after the "#," of its last line of flags

    @property
    def forms(self) -> list[QuotedString]:
        return [field for keyword, field in self.fields.items() if keyword.startswith("msgstr")]


class PluralRule(NamedTuple):
    count_of_forms: int | None  # None if the catalog does not say
    form: Callable[[int], int]


def declared_encoding(data: bytes) -> str | None:
    return found[1].decode() if (found := CHARSET.search(data)) else None


def passages(text: str, reading: FormatOptions) -> Iterator[Passage]:
    require("documents", "Reading gettext's files", "polib", "babel")
    entries, catalog = list(_entries(text)), _catalog(text)
    line_end = found[0] if (found := re.search(r"\r\n?|\n", text)) else "\n"
    header = next((entry for entry in entries if not entry.fields["msgid"].raw and "msgctxt" not in entry.fields), None)
    messages = [entry for entry in entries if entry is not header]
    stated = catalog.metadata.get("Plural-Forms", "")
    wanted = None
    if header and not re.search(r"nplurals\s*=\s*\d", stated) and (stated or any(map(_has_plural, messages))):
        wanted = _plural_forms(catalog.metadata.get("Language") or reading.language)
    rule = _plural_rule(wanted or stated)
    flags = {(each.msgctxt, each.msgid): each.flags for each in catalog if not each.obsolete}
    changes = [
        _filling(text, entry, flags.get(_key(entry), []), rule, line_end)
        for entry in messages
        if not all(form.raw for form in entry.forms)
    ]
    stated_language = re.split("[-_@]", catalog.metadata.get("Language", ""))[0].lower()
    if changes and reading.language and stated_language not in ("", reading.language.partition("-")[0]):
        changes[0] = replace(changes[0], notes=frozenset([OTHER_LANGUAGE]))
    if header and changes:
        changes += _header_changes(text, header.forms[0], reading, wanted, line_end)
    return placed(text, sorted(changes, key=lambda passage: passage.start))


def _entries(text: str) -> Iterator[CatalogEntry]:
    """Where the lines of each entry are. Obsolete entries are comments."""
    entry, keyword, start, flags = None, "", None, None
    for number, line in enumerate(LINE.finditer(text)):
        content = line[1].lstrip()
        offset = line.end(1) - len(content)
        if content.startswith("#,"):
            flags = offset + 2
        elif content.startswith("#|"):
            start = line.start() if start is None else start
        elif content.startswith("#~"):
            start = flags = None
        if not content or content.startswith("#"):
            continue
        if not (found := FIELD.fullmatch(content)) or not (keyword := found["keyword"] or keyword):
            reason = (
                'it is neither a comment nor a line such as msgid "Text". Check its keyword and its quotation marks.'
            )
            raise InputError(reason, number)
        if entry is None or (found["keyword"] in ("msgctxt", "msgid") and "msgid" in entry.fields):
            yield from _complete(text, entry)
            entry, start, flags = CatalogEntry({}, line.start() if start is None else start, flags), None, None
        field = QuotedString(offset + found.start("strings"), offset + len(content.rstrip()), "")
        first = entry.fields.setdefault(keyword, field)
        entry.fields[keyword] = first._replace(end=field.end)
    yield from _complete(text, entry)


def _complete(text: str, entry: CatalogEntry | None) -> Iterator[CatalogEntry]:
    if entry is None:
        return
    if "msgid" not in entry.fields or not entry.forms or _has_plural(entry) == ("msgstr" in entry.fields):
        reason = "an entry needs a msgid and a msgstr, or a msgid_plural and msgstr[0]. Add what is missing."
        raise InputError(reason, line_ends(text, 0, entry.start))
    for keyword, (start, end, _) in entry.fields.items():
        entry.fields[keyword] = QuotedString(start, end, "".join(STRING.findall(text, start, end)))
    yield entry


def _catalog(text: str) -> Any:
    import polib

    # polib would end a line at a form feed, and would open the file that a text of one line names.
    lines = (" ".join(line[1].splitlines()) for line in LINE.finditer(text))
    try:
        return polib.pofile("\n".join(lines) + "\n\n", encoding="utf-8")
    except OSError as error:
        number = int(found[1]) if (found := re.search(r"line (\d+)", str(error))) else 1
        raise InputError("it is not valid in a PO file there. msgfmt says why.", number - 1) from error


def _key(entry: CatalogEntry) -> tuple[str | None, str]:
    """As polib knows an entry."""
    from polib import unescape

    context, msgid = entry.fields.get("msgctxt"), entry.fields["msgid"]
    return context and unescape(" ".join(context.raw.splitlines())), unescape(" ".join(msgid.raw.splitlines()))


def _has_plural(entry: CatalogEntry) -> bool:
    return "msgid_plural" in entry.fields


def _plural_forms(language: str | None) -> str | None:
    """The header's value for a language that Unicode's CLDR knows."""
    from babel import UnknownLocaleError
    from babel.messages.plurals import get_plural

    with suppress(UnknownLocaleError, ValueError):
        return get_plural(language.replace("-", "_")).plural_forms if language else None
    return None


def _plural_rule(header: str) -> PluralRule:
    count = found and int(found[1]) if (found := re.search(r"nplurals\s*=\s*(\d{1,9})", header)) else None
    if count is not None and not 1 <= count <= MAX_FORMS:
        raise InputError(f"the header has nplurals={count}, and the limit is {MAX_FORMS}. Correct its Plural-Forms.")
    with suppress(ValueError, ArithmeticError):
        if expression := re.search(r"\bplural\s*=([^;]+)", header):
            form = gettext.c2py(expression[1].strip())
            return PluralRule(count, [form(number) for number in range(200)].__getitem__)
    return PluralRule(count, lambda number: int(number != 1 and count != 1))


def _header_changes(
    text: str, header: QuotedString, reading: FormatOptions, plural: str | None, line_end: str
) -> Iterator[Passage]:
    """Fill in what a template leaves open. Without a charset, no program could read the new text."""
    blanks = {
        r"(?<=charset=)(?i:CHARSET|(?:US-)?ASCII)(?=\\n|\")": _charset(reading.encoding),
        r'(?<="Language:) *(?=\\n)': reading.language and " " + reading.language.replace("-", "_"),
        r'(?<="Plural-Forms:)[^"\\]*(?=\\n)': plural and f" {plural}",
    }
    for blank, value in blanks.items():
        if value and (found := re.compile(blank).search(text, header.start, header.end)):
            yield replacement(found.start(), found[0], value)
    if plural and "Plural-Forms:" not in header.raw and header.raw.endswith(r"\n"):
        yield replacement(header.end, "", rf'{line_end}"Plural-Forms: {plural}\n"')


def _charset(encoding: str | None) -> str:
    name = (encoding or "utf-8").upper().replace("ISO8859", "ISO-8859")
    return "UTF-8" if name.startswith("UTF") else name


def _filling(text: str, entry: CatalogEntry, flags: Sequence[str], rule: PluralRule, line_end: str) -> Passage:
    """From an entry's flags to its last msgstr. Its text is the msgid, and then any plural."""
    fields = [entry.fields[keyword] for keyword in ("msgid", "msgid_plural") if keyword in entry.fields]
    sources = [ESCAPE.sub(lambda found: _unescaped(found[0]), field.raw) for field in fields]
    if SEPARATOR in "".join(sources):
        raise InputError("a msgid has a NUL, which ends a string. Remove it.", line_ends(text, 0, entry.start))
    messages = [read_message(with_leading_mnemonic(source), flags) for source in sources]
    parts: list[Part] = [*messages[0].parts]
    if len(messages) > 1:
        parts += [Kept(SEPARATOR, Role.STOP), *messages[1].parts]
    forms, start = entry.forms, entry.start if entry.flags is None else min(entry.flags, entry.start)
    escapes = ESCAPES | {_unescaped(escape): escape for field in fields for escape in ESCAPE.findall(field.raw)}
    singular = _singular_form(rule, flags, *(placeholders(each.parts) for each in messages)) if len(messages) > 1 else 0

    def finish(new: str) -> str:
        pairs = zip(new.split(SEPARATOR), messages, sources, strict=True)
        outputs = [source if output == raw_text(message.parts) else output for output, message, source in pairs]
        quoted = [_quoted(output, escapes, line_end) for output in outputs]
        written, place = _fuzzy(text, entry, start, "fuzzy" in flags, line_end), entry.start
        # An entry with no translation gets as many forms as its language has.
        count = rule.count_of_forms if len(quoted) > 1 and not any(form.raw for form in forms) else None
        for index, form in enumerate(forms[:count]):
            written += text[place : form.end if form.raw else form.start]
            written, place = written + ("" if form.raw else quoted[0 if index == singular else -1]), form.end
        extra = range(len(forms), count or 0)
        return written + "".join(f"{line_end}msgstr[{n}] {quoted[0 if n == singular else -1]}" for n in extra)

    return Passage(0, "", parts, messages[-1].escape, finish, start, raw=text[start : forms[-1].end])


def _singular_form(rule: PluralRule, flags: Sequence[str], of_singular: list[str], of_plural: list[str]) -> int | None:
    """The form that takes the singular's words, if any can. In Russian, the form for 1 serves 21 too."""
    if rule.count_of_forms == 1:
        return None
    form = rule.form(1)
    only_for_one = all(rule.form(number) != form for number in range(2, 200))
    by_name = all(re.match(r"%\(|%?\{\w|\$", placeholder) for placeholder in of_plural)
    fits = set(of_singular) <= set(of_plural) if by_name else not of_singular and EVERY_ARGUMENT.isdisjoint(flags)
    return form if of_singular == of_plural or (only_for_one and fits) else None


def _fuzzy(text: str, entry: CatalogEntry, start: int, already: bool, line_end: str) -> str:
    """What stands from `start` to the entry's start, with the flag."""
    between = text[start : entry.start]
    if already:
        return between
    if entry.flags != start:
        return f"#, fuzzy{line_end}"
    return " fuzzy" + "," * bool(re.match(r"[ \t]*\S", between)) + between


def _unescaped(escape: str) -> str:
    return codecs.decode(escape, "unicode_escape")


def _quoted(value: str, escapes: dict[str, str], line_end: str) -> str:
    """As gettext writes a string: one of several lines starts with an empty one."""
    lines = [line.translate(str.maketrans(escapes)) for line in re.findall(r"[^\n]*\n|[^\n]+", value)]
    return line_end.join(f'"{line}"' for line in (lines if len(lines) == 1 else ["", *lines]))
