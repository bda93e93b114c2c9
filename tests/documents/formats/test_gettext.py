import re
import shutil
import subprocess

import polib
import pytest

from seqdraft import SeqdraftError
from tests.documents.models import careless, copy, shout

HEADER = r"""msgid ""
msgstr ""
"Language: {}\n"
"Content-Type: text/plain; charset={}\n"
"Plural-Forms: {}\n"

"""
TEMPLATE = HEADER.format("", "CHARSET", "nplurals=INTEGER; plural=EXPRESSION;")
GERMAN = HEADER.format("de", "UTF-8", "nplurals=2; plural=(n != 1);")
# What is «added» is marked.
ENTRIES = r"""# a comment
#: app.py:1
#,« fuzzy,» python-format
#| msgid "An old one"
msgctxt "a context"
msgid "Hi %(username)s, \"5%%\"\n"
"\033[1mBye\n"
msgstr ""«
"HI %(username)s, \"5%%\"\n"
"\033[1mBYE\n"»

#,« fuzzy,» c-format
msgid "One file"
msgid_plural "%lu files"
msgstr[0] "«ONE FILE»"
msgstr[1] "«%lu FILES»"

#, fuzzy, c-format
msgid "Size %sx%s at U+%04X in `%s' of http://a.org/%d"
msgstr "«SIZE %sX%s AT U+%04X IN `%s' OF http://a.org/%d»"

#,« fuzzy,» python-brace-format
msgid "A `{name}' or `{other.__name__}'"
msgstr "«A `{name}' OR `{other.__name__}'»"

«#, fuzzy
»msgid "A cat"
msgid_plural "Cats"
msgstr[0] "Eine Katze"
msgstr[1] "«CATS»"

«#, fuzzy
»msgid "E&xit"
msgstr "«&EXIT»"

msgid "Done"
msgstr ""
"Fertig"

#~ msgid "Gone"
#~ msgstr ""
"""
EMPTY, FILLED = re.sub("(?s)«.*?»", "", ENTRIES), re.sub("[«»]", "", ENTRIES)
PLURAL = '#, c-format\nmsgid "One file"\nmsgid_plural "%d files"\nmsgstr[0] ""\nmsgstr[1] ""\n'


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_empty_translations_are_filled_and_marked_and_the_rest_stays(rewrite, end):
    source, expected = ((GERMAN + entries).replace("\n", end) for entries in (EMPTY, FILLED))
    assert rewrite(shout, source, "po") == expected
    assert rewrite(careless, expected, "po") == expected


@pytest.mark.skipif(not shutil.which("msgfmt"), reason="needs gettext's msgfmt")
@pytest.mark.parametrize("language", ["de", "ru", "ja"])
def test_msgfmt_accepts_whatever_the_model_writes(rewrite, language):
    def wild(text):
        backwards = reversed(re.findall(r"X\d", text))
        return re.sub(r"X\d", lambda _: next(backwards), text) + ' 5% {ü} "\\'

    others = [("python", "%d"), ("qt", "%1"), ("boost", "%1%"), ("scheme", "~a"), ("sh", "$n")]
    plurals = [PLURAL.replace("c-", f"{kind}-").replace("file", kind).replace("%d", each) for kind, each in others]
    catalog = rewrite(wild, "\n".join([TEMPLATE, EMPTY, *plurals]).encode(), "po", tgt_lang=language)
    ran = subprocess.run(["msgfmt", "--check-format", "--use-fuzzy", "-o-", "-"], input=catalog, capture_output=True)
    assert (ran.returncode, ran.stderr) == (0, b"")


@pytest.mark.parametrize(
    ("language", "forms"), [("de", ["ONE FILE", "%d FILES"]), ("ru", ["%d FILES"] * 3), ("ja", ["%d FILES"])]
)
def test_a_template_gets_the_header_and_the_plural_forms_of_its_target(rewrite, language, forms):
    catalog = polib.pofile(rewrite(shout, TEMPLATE + PLURAL, "po", tgt_lang=language))
    assert list(catalog[0].msgstr_plural.values()) == forms
    assert catalog.metadata["Plural-Forms"].startswith(f"nplurals={len(forms)};")
    assert (catalog.metadata["Language"], catalog.metadata["Content-Type"][-5:]) == (language, "UTF-8")


def test_a_header_that_names_another_language_gets_a_warning(rewrite, caplog):
    rewrite(shout, GERMAN + PLURAL, "po", tgt_lang="de-AT")
    assert not caplog.text
    assert rewrite(shout, GERMAN + PLURAL, "po", tgt_lang="fr").startswith(GERMAN)
    assert "not in the Language of the header" in caplog.text


def test_a_catalog_is_read_in_its_own_charset(rewrite):
    source = HEADER.format("fr", "ISO-8859-1", "nplurals=2; plural=n>1;") + 'msgid "café"\nmsgstr ""\n'
    assert rewrite(shout, source.encode("latin-1"), "po").endswith(b'msgstr "CAF\xc9"\n')


@pytest.mark.parametrize(
    ("text", "message"),
    [('msgid "a"\nmsgstr "b\n', "Line 2 .*quotation marks"), ('\nmsgid "a"\n', "Line 2 .*needs a msgid and a msgstr")],
)
def test_mistakes_are_named(rewrite, text, message):
    with pytest.raises(SeqdraftError, match=message):
        rewrite(copy, text, "po")
