import asyncio

import pytest

from seqdraft import Generator, SeqdraftError
from seqdraft.documents.glossary_file import read_glossary
from seqdraft.rewriting import rewrite as rewrite_for_server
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


def test_generate_takes_a_glossary_for_plain_texts(scripted, caplog):
    texts = ["Open Quick Share. Go.", "", "cart", "no <term>"]
    results = Generator.generate(scripted.follow(shout), texts, glossary=TERMS)
    assert [result.text for result in results] == ["OPEN Quick Share. GO.", "", "a & <b>", "NO <TERM>"]
    assert [result.source for result in results] == texts
    assert scripted.calls == [["Open X1. Go.", "no <term>"]]
    assert Generator.generate(scripted.follow(careless), "a Share b", glossary=TERMS).text == "A Teilen B"
    assert "in pieces to keep its markup on input 0" in caplog.text


def test_agenerate_agrees_with_generate_and_a_text_without_terms_is_unchanged(bundle):
    async def together():
        return await asyncio.gather(*(generator.agenerate(text, **options) for text in texts))

    texts, options = ["the Share is red", "a red door"], {"glossary": TERMS, "max_new_tokens": 4}
    with Generator(bundle("t5"), "cpu", threads=1) as generator:
        results = generator.generate(texts, **options)
        assert "Teilen" in results[0].text
        assert results[1].token_ids == generator.generate(texts[1], max_new_tokens=4).token_ids
        assert [result.text for result in asyncio.run(together())] == [result.text for result in results]
        for text, wrong, message in (
            ([5, 1], {}, "needs a string"),
            ("Share", {"num_beems": 2}, "num_beams"),
            ("Share", {"target_prefix": "a"}, "cannot be combined"),
            ("Share", {"glossary": {"a": {}}}, "must be a list of terms"),
        ):
            with pytest.raises(SeqdraftError, match=message):
                generator.generate(text, **options | wrong)
        with pytest.raises(SeqdraftError, match="Use generate"):
            generator.stream("Share", **options)
