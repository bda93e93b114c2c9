"""`generate` on documents and on lines that are split, and its edits."""

import json

import pytest

from seqdraft import Generator
from tests import tiny
from tests.cli.running import FAST, run
from tests.documents.models import SAMPLES, Scripted, plain, shout, shouted


@pytest.fixture
def generate(bundle):
    """Once `generate.model` is a function of a text, that answers. `generate.calls` has its latest inputs."""

    def opened(**flags):
        return Scripted(**flags).follow(call.model, call.calls) if call.model else Generator(**flags)

    def call(*flags, stdin=""):
        call.calls = []
        return run("generate", bundle("t5"), *FAST, *flags, stdin=stdin.encode(), generator=opened)

    call.model = None
    return call


def correct(text):
    return text.replace("have", "has").replace(" .", ".")


@pytest.mark.parametrize("format", SAMPLES)
def test_a_document_goes_through_a_pipe(generate, format):
    generate.model = shout
    ran = generate("--format", format, "-q", stdin=plain(SAMPLES[format]))
    assert ran == (0, shouted(SAMPLES[format]), "")


def test_a_table_resumes_where_it_stopped(generate, tmp_path):
    def until_row_twenty(text):
        if text == "row 20":
            raise KeyboardInterrupt
        return text.upper()

    source, output = tmp_path / "in.csv", tmp_path / "out.csv"
    source.write_bytes(("n;Text\r\n" + "".join(f"{n};row {n}\r\n" for n in range(30))).encode("utf-16"))
    flags = ("-i", source, "-o", output, "--format", "csv", "--field", "text", "--batch-size", 1, "--resume")
    generate.model = until_row_twenty
    assert "Kept 16 passages" in generate(*flags).err
    assert not output.exists()
    generate.model = shout
    assert "has changed: --split" in generate(*flags, "--split", "chunks").err
    assert generate(*flags).status == 0
    assert generate.calls[0][0] == "row 15"
    expected = "n;Text;output\r\n" + "".join(f"{n};row {n};ROW {n}\r\n" for n in range(30))
    assert output.read_bytes() == expected.encode("utf-16")


def test_split_lines_are_put_together_again(generate, generator):
    texts = [f"{text}!" for text in tiny.sentences(12)]
    results = generator("t5").generate(texts)
    stdin = json.dumps({"id": 1, "en": " ".join(texts)}) + "\n\n"
    assert "limit is 64" in generate("--field", "en", stdin=stdin).err
    ran = generate("--field", "en", "--jsonl", "--split", "sentences", stdin=stdin)
    record, blank = map(json.loads, ran.out.splitlines())
    assert (record["id"], record["text"]) == (1, " ".join(result.text.strip() for result in results))
    assert record["token_ids"] == [token for result in results for token in result.token_ids]
    assert blank["finish_reason"] == "blank"


def test_unknown_text_is_counted_and_its_places_named(generate):
    ran = generate("--jsonl", "-q", stdin="ban\n\nban 好\nban")
    assert [json.loads(line)["unknown_source"] for line in ran.out.splitlines()] == [0, 0, 1, 0]
    assert ran.err.count("lacks") == 1
    assert "source on line 3:" in ran.err
    cues = "7\n0:01,0 --> 0:02,0\nban\n\n8\n0:03,0 --> 0:04,0\n好\n"
    assert "source on cue 8:" in generate("--format", "srt", stdin=cues).err


def test_edits_and_the_diff(generate, monkeypatch, tmp_path):
    generate.model = correct
    stdin = "Zoë have it .\n \nFine\n"
    first, blank, same = (json.loads(line)["edits"] for line in generate("--edits", stdin=stdin).out.splitlines())
    assert first == [
        {"start": 4, "end": 8, "old": "have", "new": "has"},
        {"start": 11, "end": 12, "old": " ", "new": ""},
    ]
    assert blank == same == []
    assert generate("--diff", stdin=stdin).out == "Zoë [-have-]{+has+} it[- -].\n\nFine\n"
    ran = generate("--diff", "-q", "-o", tmp_path / "out", stdin=stdin)
    assert (ran.err, (tmp_path / "out").read_text("utf-8")) == (
        "Line 1: Zoë [-have-]{+has+} it[- -].\n",
        "Zoë has it.\n\nFine\n",
    )
    ran = generate("--diff", "-q", "--format", "markdown", stdin="# Hi\n\nIt have `have`")
    assert (ran.out, ran.err) == ("# Hi\n\nIt has `have`", "Line 3: It [-have-]{+has+} `have`\n")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[9;31mhave\x1b[0m\x1b[4;32mhas\x1b[0m" in generate("--diff", stdin=stdin).out


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("a.MD", (), "    a\n"),
        ("a.mdx", (), "    a\n"),
        ("a.txt", (), "    A\n"),
        ("a.md", ("--format", "lines"), "    A\n"),
    ],
)
def test_a_files_extension_gives_its_format(generate, tmp_path, name, flags, expected):
    generate.model = shout
    (path := tmp_path / name).write_text("    a\n")
    assert generate("-i", path, "-q", *flags) == (0, expected, "")


@pytest.mark.parametrize("name", ["a.srt", "a.vtt", "a.csv", "a.TSV"])
def test_a_file_that_belies_its_extension_gets_the_way_out(generate, tmp_path, name):
    (path := tmp_path / name).write_text("ban\n")
    ran = generate("-i", path)
    assert (ran.status, ran.out) == (1, "")
    assert "add --format lines" in ran.err


@pytest.mark.parametrize(("last", "mark"), [("ä", "\ufeff"), ("b", "")])
def test_a_csv_gets_a_mark_for_excel_however_late_it_needs_one(generate, tmp_path, last, mark):
    generate.model = lambda text: last if text == "z" else text
    (source := tmp_path / "in.csv").write_text("text\n" + "a\n" * 20 + "z\n")
    flags, output = ("-i", source, "--field", "text", "--batch-size", 1), tmp_path / "out.csv"
    expected = f"{mark}text,output\n" + "a,a\n" * 20 + f"z,{last}\n"
    assert generate(*flags).out == expected
    assert generate(*flags, "-o", output, "--resume").status == 0
    assert "already complete" in generate(*flags, "-o", output, "--resume").err
    assert (output.read_text("utf-8"), len(list(tmp_path.iterdir()))) == (expected, 2)


@pytest.mark.parametrize(
    ("flags", "source", "places"),
    [
        ("markdown", "# Zoë\r\n\r\n> It have\r\n> `have` and have.\r\n", [("line", 1), ("line", 3)]),
        ("csv --field text", 'n, text\n"1", "It ""have"", too"\n2, I have\n3\n', [("row", 2), ("row", 3)]),
    ],
)
def test_a_documents_edits_have_offsets_into_the_file(generate, flags, source, places):
    generate.model = correct
    records = list(map(json.loads, generate("--edits", "--format", *flags.split(), stdin=source).out.splitlines()))
    assert [next(iter(record.items())) for record in records] == places
    changes = [edit for record in records for edit in record["edits"]]
    assert [(source[edit["start"] : edit["end"]], edit["new"]) for edit in changes] == [("have", "has")] * 2
    assert all(record["start"] <= edit["start"] < record["end"] for record in records for edit in record["edits"])


def test_the_summary_says_lossless_only_when_nothing_was_lost(generate):
    whole = ("--target-prefix", "ber</s>")
    assert generate(*whole, stdin="ban ban").err.endswith("lossless\n")
    for flags, stdin, loss in [
        ((*whole, "--truncate", 2), "ban ban", "sources cut"),
        (whole, "ban 好", "characters lost"),
        (("--min-new-tokens", 2, "--max-new-tokens", 2, "--suppress-tokens", 2), "ban", "outputs cut off"),
        (("--target-prefix", "</s>", "--format", "text"), "ban", "sentences left as they were"),
    ]:
        assert generate(*flags, stdin=stdin).err.endswith(f"per step, with {loss}\n")


def test_a_model_with_no_languages_takes_one_for_splitting(generate):
    assert generate("--split", "sentences", "--src-lang", "de", stdin="ban").status == 0
    assert "--src-lang applies only" in generate("--src-lang", "de", stdin="ban").err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--format docx", "--format is 'docx'"),
        ("--format csv", "--field must name the column"),
        ("--split words", "--split is 'words'"),
        ("--split sentences --jsonl --num-return-sequences 2", "--num-return-sequences is for a whole text"),
        ("--split sentences --field a --guess-field b", "--guess-field is for a whole line"),
        ("--format text", "Line 3 of standard input: it has 100 tokens"),
    ],
)
def test_mistakes_get_one_message(generate, flags, message):
    ran = generate("-q", *flags.split(), stdin="ban\n\n" + "ban " * 99)
    assert (ran.status, ran.err.count("\n")) == (1, 0)
    assert message in ran.err
