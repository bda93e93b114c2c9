import gzip
import json
import re
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqdraft import SeqdraftError, lines
from seqdraft.lines import read_lines

TEXTS = ["Grüße", "", "a\u2028b\x0cc\x85d", "  ", "日本語 😀"]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("lines") / "in.txt"

    def read(data, **options):
        path.write_bytes(data)
        return [line.text for line in read_lines(path, **options)]

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("last", [True, False])
def test_marks_and_line_ends(read, encoding, end, last):
    assert read(("\ufeff" + end.join(TEXTS) + end * last).encode(encoding)) == TEXTS


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"", []),
        (b"\xef\xbb\xbf", []),
        (b"\n", [""]),
        (b"a\rb\nc\n", ["a\rb", "c"]),
        (b"\xef\xbb\xbfa\n\xef\xbb\xbfb\n", ["a", "b"]),
    ],
)
def test_only_real_line_ends_split(read, data, expected):
    assert read(data) == expected


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_wide_text_without_a_mark(read, encoding):
    assert read("\n".join(TEXTS).encode(encoding)) == TEXTS


def test_a_named_encoding(read):
    assert read("café\n".encode("cp1252"), encoding="cp1252") == ["café"]
    assert read("a\nb".encode("utf-16-le"), encoding="utf-16-le") == ["a", "b"]
    assert read("a\nb".encode("utf-16-le"), encoding="utf-16") == ["a", "b"]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (b"ok\n" * 5000 + b"caf\xe9\n", {}, "Line 5001 of .*not valid UTF-8.*--encoding"),
        ("a\nb\n".encode("utf-16") + b"c", {}, "Line 3 of .*not valid UTF-16"),
        ("日本\nb".encode("utf-16-le"), {}, "Line 1 of .*--encoding"),
        (b"one\0two\0", {}, "Line 1 of .*NUL.*--encoding utf-16-le"),
        (gzip.compress(b"a\n", mtime=0), {}, "compressed"),
        (b"a", {"encoding": "utf-9"}, "Unknown encoding 'utf-9'"),
        (b"a", {"encoding": "hex"}, "Unknown encoding 'hex'"),
        (b'{"a": "x"}\n{"b": "y"}', {"field": "a"}, "Line 2 of .*'a' is missing.*'b'"),
        (b'{"a": 1}', {"field": "a"}, "is a number"),
        (b'["a"]', {"field": "a"}, "not a JSON object"),
        (b'{\n"a": "x"\n}', {"field": "a"}, "Line 1 of .*one whole object a line"),
        (b"[" * 100_000, {"field": "a"}, "not JSON"),
    ],
    ids=range(12),
)
def test_bad_input_gets_its_line_and_a_fix(read, data, options, message):
    with pytest.raises(SeqdraftError, match=message):
        read(data, **options)


def test_unreadable_paths(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(SeqdraftError, match=re.escape(f"Could not read {path}")):
            list(read_lines(path))


def test_json_lines_keep_their_records(tmp_path):
    records = [{"pair": {"en": "one"}, "id": 1}, {"pair.en": "two"}]
    (path := tmp_path / "in").write_text("\n\n".join(map(json.dumps, records)))
    assert list(read_lines(path, field="pair.en")) == [(1, "one", records[0]), (2, "", None), (3, "two", records[1])]


def test_long_lines_are_joined_up_to_a_limit(read, tmp_path):
    long = "b" * (2 * lines.PIECE - 1)  # a piece ends between its CR and its LF
    assert read(f"a\n{long}\r\nhij\r\n".encode()) == ["a", long, "hij"]
    with (path := tmp_path / "in").open("wb") as file:
        file.write(b"a\n")
        file.truncate(lines.LONGEST + 10)
    with pytest.raises(SeqdraftError, match=r"Line 2 of .*over 268,435,456 characters"):
        list(read_lines(path))


def test_memory_does_not_grow_with_the_file(tmp_path):
    (path := tmp_path / "in").write_bytes((b"x" * 999 + b"\n") * 5000)
    tracemalloc.start()
    count = sum(1 for _ in read_lines(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 5000
    assert peak < 500_000


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\n\0\ufeff"))))
def test_any_text_comes_back(read, texts):
    assert read("".join(f"{text}\n" for text in texts).encode()) == texts


PARTS = [b"\n", b"\r", b"\xff\xfe", b"\xfe\xff", b"\0\0", b"\xef\xbb\xbf", b'{"a":', b'"x"', b'"\\ud800"', b"}", b"["]


@given(
    st.lists(st.sampled_from(PARTS) | st.binary(max_size=4)).map(b"".join),
    st.sampled_from([None, "utf-16", "utf-7", "shift_jis", "cp1252", "idna"]),
    st.sampled_from([None, "a", "a.a"]),
)
def test_any_bytes_give_lines_or_a_message(read, data, encoding, field):
    try:
        outcome = read(data, encoding=encoding, field=field)
    except SeqdraftError as error:
        outcome = str(error)
    assert outcome.startswith("Line ") if isinstance(outcome, str) else not any("\n" in text for text in outcome)
