from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqdraft.runtime.request.edits import edits


@pytest.mark.parametrize(
    ("source", "output", "expected"),
    [
        ("She have two cat.", "She has two cats.", [(4, 8, "have", "has"), (13, 16, "cat", "cats")]),
        ("I went shop.", "I went to the shop.", [(7, 7, "", "to the ")]),
        ("It is is fine", "It is fine.", [(6, 9, "is ", ""), (13, 13, "", ".")]),
        ("He don't go .", "He doesn't go.", [(3, 8, "don't", "doesn't"), (11, 12, " ", "")]),
        ("😀 cafe\u0301 no", "😀 cafe no", [(2, 7, "cafe\u0301", "cafe")]),
        ("我很号。", "我很好。", [(2, 3, "号", "好")]),
        ("Same.", "Same.", []),
    ],
)
def test_changes_are_whole_words(source, output, expected):
    assert list(edits(source, output)) == expected


TEXT = st.lists(st.sampled_from(["a", "ab", " ", "  ", "\n", ".", "'", "é", "\u0301", "好", "😀"])).map("".join)


@given(TEXT, TEXT)
def test_making_the_edits_gives_the_output(source, output):
    found, text = edits(source, output), source
    for start, end, old, new in reversed(found):
        assert source[start:end] == old != new
        text = text[:start] + new + text[end:]
    assert text == output
    assert all(first.end < second.start for first, second in pairwise(found))
