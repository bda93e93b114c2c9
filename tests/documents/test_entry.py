import logging
import re
import sys
from itertools import pairwise

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from seqdraft import Generator, SeqdraftError, generate_document
from seqdraft.documents.languages import language_of
from seqdraft.rewriting import rewrite as rewrite_with_edits
from tests import tiny
from tests.documents.models import SAMPLES, careless, copy, plain, shout, shouted


@pytest.mark.parametrize("format", SAMPLES)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-be"])
def test_only_the_prose_changes_however_the_file_was_saved(rewrite, format, end, encoding):
    def saved(text):
        return ("\ufeff" + text.rstrip("\n").replace("\n", end)).encode(encoding)

    source = saved(plain(SAMPLES[format]))
    assert rewrite(shout, source, format).decode(encoding) == saved(shouted(SAMPLES[format])).decode(encoding)
    assert len(rewrite.calls) == 1
    assert rewrite(copy, source, format) == source


@pytest.mark.parametrize("format", SAMPLES)
def test_markup_survives_a_model_that_drops_it(rewrite, format, caplog):
    assert rewrite(careless, plain(SAMPLES[format]), format) == shouted(SAMPLES[format])
    assert "decoded in pieces" in caplog.text


PIECES = [*"\n\n\r\t  *_`[]()<>{}|\\#-.!$&\xa0\f", "ab", "Cd", "X1", "1.", "> ", "    ", "```", "<b>", "</b>", "[^a]: "]
PIECES += ["[a](b)", "\n|-|-|\n", "\n\n0:01.0 --> 0:02.0\n", "好。", "%s", "<div>", "---\n", "\u2028"]
PIECES += ["\n!!! x\n", "\n:::", "{note}", "<T>\n", "</T>", "\n: ", "![", "&#233;", "{%", "%}", "<0:01.0>", ' alt="']


@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join), st.sampled_from(list(SAMPLES)))
def test_any_document_comes_back_from_a_model_that_copies(rewrite, text, format):
    text = f"0:00.0 --> 0:01.0\n{text}" if format in ("srt", "vtt") else text
    assert rewrite(copy, text, format) == text
    for model in (shout, careless):  # and no model can make a letter go missing
        assert len(re.findall("(?i)[a-d]", rewrite(model, text, format))) >= len(re.findall("(?i)[a-d]", text))


def test_a_path_gives_bytes_in_its_own_encoding(rewrite, tmp_path):
    (path := tmp_path / "in").write_bytes("Un café.\n".encode("cp1252"))
    assert rewrite(shout, path, encoding="cp1252") == "UN CAFÉ.\n".encode("cp1252")
    with pytest.raises(SeqdraftError, match=r"Line 1 of .*in: .*not valid UTF-8.*encoding='cp1252'"):
        rewrite(shout, path)
    with pytest.raises(SeqdraftError, match=r"Line 1 of .*'Ł', which cp1252 lacks"):
        rewrite(lambda text: "Łódź", path, encoding="cp1252")


def test_the_splitting_alone_gives_each_sentence_to_the_model(generator):
    one, two, three = (f"{text}!" for text in tiny.sentences(3))
    first, second, third = (result.text.strip() for result in generator("t5").generate([one, two, three]))
    assert len({first, second, third}) == 3
    text = generate_document(generator("t5"), f"{one}  {two}\r\n\n {three}", split="sentences")
    assert text == f"{first}  {second}\r\n\n {third}"


def test_chunks_fit_and_end_at_sentences(rewrite, generator, caplog):
    article = " ".join(f"{text}!" for text in tiny.sentences(30))
    assert rewrite(copy, article, split="chunks", prefix="ban ban ") == article
    (chunks,) = rewrite.calls
    assert len(chunks) > 2
    assert all(chunk.endswith("!") and generator("t5").encode(chunk, "ban ban ") for chunk in chunks)
    for chunk, following in pairwise(chunks):
        with pytest.raises(SeqdraftError, match="limit is 64"):
            generator("t5").encode(f"{chunk} {following.split('!')[0]}!", "ban ban ")
    assert not caplog.text
    rewrite(copy, "Hi!\n" + "ban " * 100, split="chunks")
    assert [len(chunk.split()) for chunk in rewrite.calls[0]] == [1, 63, 37]
    assert "cut between words on line 2" in caplog.text


def test_nothing_is_lost_in_silence(rewrite, caplog):
    caplog.set_level(logging.WARNING)
    assert rewrite(lambda text: "" if "好" in text else "Ja.", "Yes.\n\n你好。") == "Ja.\n\n你好。"
    assert "wrote nothing for a sentence on line 3" in caplog.text


@pytest.mark.parametrize("reply", ["ha " * 200, "Gut, und " + "dann ging er " * 9, "ne" * 30])
def test_a_sentence_on_which_the_model_loops_stays(rewrite, caplog, reply):
    model = {"Yes.": "Ja.", "Ha ha ha ha.": reply, "no " * 29 + "no": "nein " * 29 + "nein"}.get
    assert rewrite(model, "no " * 29 + "no\n\nYes. Ha ha ha ha.") == "nein " * 29 + "nein\n\nJa. Ha ha ha ha."
    assert "repeated itself in a sentence on line 3," in caplog.text


def test_any_model_can_be_told_the_language_to_split_in(rewrite):
    rewrite(copy, "Am 3. Mai kam er. Gut.", src_lang="deu_Latn")
    assert rewrite.calls == [["Am 3. Mai kam er.", "Gut."]]
    codes = {"spa_Latn": "es", "jpn_Jpan": "ja", "arb_Arab": "ar", "en_XX": "en", "pt-BR": "pt", "german": None}
    assert {code: language_of(code) for code in codes} == codes


def test_a_paths_extension_gives_its_format(rewrite, tmp_path):
    (path := tmp_path / "page.MDX").write_bytes(b"    a\n\nb `c`")
    assert rewrite(shout, path) == b"    a\n\nB `c`"
    assert rewrite(shout, path, "lines") == b"    A\n\nB `C`"


@pytest.mark.parametrize("format", [*SAMPLES, "lines"])
def test_edits_have_offsets_into_the_document(rewrite, scripted, format):
    text = "\ufeff" + plain(SAMPLES.get(format, SAMPLES["text"])).replace("\n", "\r\n")
    expected = rewrite(shout, text, format)
    made = rewrite_with_edits(scripted, text, format, split="chunks" if format == "lines" else None)
    for start, end, old, new in reversed(made.edits):
        assert text[start:end] == old
        text = text[:start] + new + text[end:]
    assert text == made.result.text == expected
    assert made.source_tokens > 5


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("html", "<html>\r\n<p title=Tip>Caf&eacute; <img alt='a b'> Pixel"),
        ("json", '{"a": "One\\n\\"two\\"", "b": "Pixel"}'),
        ("po", 'msgid ""\nmsgstr "Language: \\n"\n\nmsgid "a"\nmsgid_plural "%s"\nmsgstr[0] ""\nmsgstr[1] ""\n'),
    ],
)
def test_edits_include_the_changes_that_need_no_model(scripted, format, text):
    made = rewrite_with_edits(scripted.follow(shout), text, format, tgt_lang="ru", glossary={"Pixel": "Dot"})
    assert made.result.text != text
    for start, end, old, new in reversed(made.edits):
        assert text[start:end] == old
        text = text[:start] + new + text[end:]
    assert text == made.result.text


@pytest.mark.parametrize(
    ("document", "options", "message"),
    [
        ("a", {"format": "docx"}, "format is 'docx'"),
        ("a", {"src_lang": "german"}, "src_lang='german' is not a language's code"),
        ("a", {"split": "words"}, "split is 'words'"),
        ("a", {"format": "srt"}, "No line has a cue's times"),
        ("a", {"format": "markdown", "field": "a"}, "field names a table's column"),
        ("a", {"num_return_sequences": 2}, "num_return_sequences is for a whole text"),
        (b"a", {"encoding": "utf-9"}, "Unknown encoding"),
        (b"one\0two", {}, "NUL"),
        (b"%PDF-1.7", {"format": "text"}, "not supported: the document is a PDF"),
        ('<?xml version="1.0"?>', {}, "XML, which is not supported"),
        ("a", {"max_line_width": 30}, "max_line_width is for subtitles"),
        (None, {}, "not NoneType"),
        ("ban\n\n" + "ban " * 99, {}, "Line 3 of the document: .*limit is 64.*truncate=64"),
    ],
)
def test_mistakes_are_named(generator, document, options, message):
    with pytest.raises(SeqdraftError, match=message):
        generate_document(generator("t5"), document, **options)


def test_the_missing_extra_is_named(generator, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencex", None)
    with pytest.raises(SeqdraftError, match=r"pip install .*\[documents]"):
        generate_document(generator("t5"), "ban")


@pytest.mark.real
def test_a_real_model_translates_every_sentence_and_keeps_the_rest():
    source = (
        "Hello {name}, run `make all` and read the [short guide](a_b.md). The house is\n"
        "**wonderful**. It is <i>very</i> old. We like it. The garden is small.\n"
    )
    with Generator("google-t5/t5-small", "cpu", threads=1) as model:
        text = generate_document(model, source, "markdown", prefix="translate English to German: ")
    assert re.search(r"(?s)\{name}.*`make all`.*\[\w[^]]*]\(a_b.md\).*Haus.*\*\*\w.*\*\*.*<i>\w.*</i>.*Garten", text)
    assert text.count("\n") == 2
