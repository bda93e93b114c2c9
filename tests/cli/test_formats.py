"""Which format `generate` reads a file in, and the glossary."""

import json

import pytest

from tests.cli.running import FAST, run
from tests.documents.models import Scripted, shout


@pytest.fixture
def generate(bundle, tmp_path, monkeypatch):
    def call(name, content, *flags):
        (tmp_path / name).write_bytes(content)
        return run("generate", bundle("t5"), *FAST, "-i", name, *flags, generator=opened)

    def opened(**arguments):
        return Scripted(**arguments).follow(shout)

    monkeypatch.chdir(tmp_path)
    return call


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.HTM", "<html><p>a Pixel", '<html lang="de"><p>A Dot'),
        ("a.pot", 'msgid "Pixel"\nmsgstr ""\n', '#, fuzzy\nmsgid "Pixel"\nmsgstr "Dot"\n'),
        ("a.json", '{"a": "a Pixel"}', '{"a": "A Dot"}'),
        ("a.txt", "a Pixel\n\nb\n", "A Dot\n\nB\n"),
    ],
)
def test_the_extension_gives_the_format_and_each_takes_a_glossary(generate, tmp_path, name, content, expected):
    (tmp_path / "terms.csv").write_text("Pixel,Dot\n")
    flags = "--glossary", "terms.csv", "--tgt-lang", "de"
    assert generate(name, content.encode(), *flags).out == expected
    if name != "a.txt":
        records = map(json.loads, generate(name, content.encode(), *flags, "--edits").out.splitlines())
        for edit in reversed([edit for record in records for edit in record["edits"]]):
            content = content[: edit["start"]] + edit["new"] + content[edit["end"] :]
        assert content == expected


@pytest.mark.parametrize("name", ["a.json", "a.yaml", "a.md"])
def test_a_field_means_json_lines_whatever_the_name(generate, name):
    assert generate(name, b'{"a": "one"}\n{"a": "two"}\n', "--field", "a").out == "ONE\nTWO\n"


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("a.DOCX", b"PK\3\4\0", (), "not supported. Save it as"),
        ("a.docx", b"PK\3\4\0", ("--format", "lines"), "not supported"),
        ("a.yaml", b"a: b", (), "--format text for paragraphs or --format lines"),
        ("a.ts", b'<?xml version="1.0"?>\n<TS/>', (), "XML, which is not supported"),
        ("a.ts", b"<!DOCTYPE TS>\n<TS/>", (), "XML, which is not supported"),
        ("view", b'<Page title="a" xmlns="b">', (), "XML, which is not supported"),
        ("index", b"<!DOCTYPE html>", (), "--format html"),
    ],
)
def test_other_structured_files_are_refused(generate, tmp_path, name, content, flags, message):
    ran = generate(name, content, *flags, "-o", "out")
    assert (ran.status, [file.name for file in tmp_path.iterdir()]) == (1, [name])
    assert message in ran.err


def test_a_named_format_reads_any_text(generate):
    assert generate("a.xml", b"<?xml a?>", "--format", "lines").out == "<?XML A?>\n"
