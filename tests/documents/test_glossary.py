import pytest

from seqdraft import SeqdraftError
from seqdraft.documents.entry import rewrite as rewrite_for_server
from seqdraft.documents.glossary_file import read_glossary
from tests.documents.models import careless, shout

TERMS = {
    "Quick Share": None,
    "Share": "Teilen",
    "cart": "a & <b>",
    "Q&A": "F&A",
    "New York": "ny",
    "York Hall Inn": "yhi",
}


@pytest.mark.parametrize(
    ("format", "source", "expected"),
    [
        (
            "lines",
            "Quick Share's Shared share, Share\nNew York Hall Inn",
            "Quick Share'S SHARED SHARE, Teilen\nNEW yhi",
        ),
        ("lines", "Cart or cart, not Cart", "A & <b> OR a & <b>, NOT CART"),
        ("lines", "打开Quick Share吧", "打开Quick Share吧"),
        ("markdown", "Use Quick\nShare, `Share` or _cart_", "USE Quick\nShare, `Share` OR _a & \\<b>_"),
        ("html", '<p title="Share">A Q&amp;A <b>cart</b>', '<p title="Teilen">A F&amp;A <b>a &amp; &lt;b&gt;</b>'),
        ("json", '{"Share": "{n, select, other {Share it}}"}', '{"Share": "{n, select, other {Teilen IT}}"}'),
        ("po", 'msgid "Share"\nmsgstr ""', '#, fuzzy\nmsgid "Share"\nmsgstr "Teilen"'),
    ],
)
@pytest.mark.parametrize("model", [shout, careless])
def test_whole_terms_are_kept_or_replaced_the_longest_first(rewrite, model, format, source, expected):
    assert rewrite(model, source, format, glossary=TERMS) == expected


def test_a_term_may_run_into_the_next_cue(rewrite):
    cues = "0:01,0 --> 0:02,0\n{}\n\n0:02,0 --> 0:03,0\n{}\n"
    output = rewrite(shout, cues.format("a red", "door here"), "srt", glossary={"red door": "rote Tür"})
    assert output == cues.format("A rote", "Tür HERE")


def test_lines_share_one_call_and_one_without_terms_is_read_as_it_is(rewrite):
    rewrite(shout, "Use  <b>. Go.\nUse Pixel. Go.", "lines", glossary=["Pixel"])
    assert rewrite.calls == [["Use  <b>. Go.", "Use X1. Go."]]


@pytest.mark.parametrize(
    "content",
    [
        'Quick Share\n"Smith, Inc.",Café\n'.encode(),
        '\ufeffTerm,Translation,\r\n,,\r\nQuick Share,,\r\n"Smith, Inc.",Café,\r\n'.encode(),
        'Shop glossary,,\n,,\n,Quick Share,\n,"Smith, Inc.",Café'.encode(),
        "Our terms;\n\nen;de\nQuick Share;\nSmith, Inc.;Café\n".encode(),
        "sep=;\nNotes;Target;Source\na name;;Quick Share\n;Café;Smith, Inc.\n".encode(),
        "Source (en)|Target (de)\nQuick Share|\nSmith, Inc.|Café".encode(),
        "Term;Auf Deutsch\nQuick Share\nSmith, Inc.;Café".encode(),
        "English\tGerman\nQuick Share\nSmith, Inc.\tCafé\n".encode("utf-16"),
    ],
)
def test_a_file_is_read_as_spreadsheets_save_it(tmp_path, content):
    (path := tmp_path / "terms.csv").write_bytes(content)
    assert read_glossary(path).terms == {"Quick Share": None, "Smith, Inc.": "Café"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,b\nc,d\na,e", "Rows 1 and 3 .* differently"),
        (b"a,b,c", "Row 1 .* more than a term and its translation"),
        (b"term,translation\nSmith, Inc.,b", "Row 2 .* more than a term"),
        (b"a,b\n,c", "Row 2 .* no term"),
        (b"en,de,fr\na,b,c", "3 languages"),
        (b'a,"b\nc,d', "quotation marks"),
        (b"caf\xe9", "CSV UTF-8"),
        (b"term\n", "no terms"),
    ],
)
def test_an_ambiguous_file_is_refused(tmp_path, content, message):
    (path := tmp_path / "terms.csv").write_bytes(content)
    with pytest.raises(SeqdraftError, match=message):
        read_glossary(path)


def test_a_first_row_that_may_be_a_title_is_a_term_with_a_warning(tmp_path, caplog):
    (path := tmp_path / "terms.csv").write_text("Pixel,\n\nGlossary,Glossar\n\ncart,Korb")
    assert list(read_glossary(path).terms) == ["Pixel", "Glossary", "cart"]
    assert not caplog.messages
    path.write_text("Spring 2024,\n,\ncart,Korb")
    assert list(read_glossary(path).terms) == ["Spring 2024", "cart"]
    assert "'Spring 2024', is read as a term" in caplog.text


def test_only_python_takes_a_path(rewrite, scripted, tmp_path):
    (path := tmp_path / "terms.tsv").write_text("Pixel")
    assert rewrite(shout, "a Pixel", glossary=path) == "A Pixel"
    for wrong in (path, str(path), [1]):
        with pytest.raises(SeqdraftError, match="glossary must be a list of terms"):
            rewrite_for_server(scripted, "a Pixel", glossary=wrong)
