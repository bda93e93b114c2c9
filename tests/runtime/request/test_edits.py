import random
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqdraft.runtime.text.edits import edits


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


@pytest.mark.parametrize("vocabulary", [3, 5000])
def test_a_long_text_gets_no_more_edits_than_were_made(vocabulary):
    words = [f"w{n}" for n in random.Random(0).choices(range(vocabulary), k=30_000)]
    changed = [word if place % 50 else "new words" for place, word in enumerate(words)]
    found = edits(" ".join(words), " ".join(changed))
    assert sum(len(edit.old.split()) for edit in found) == 600
    assert sum(len(edit.new.split()) for edit in found) == 1200


TEXT = st.lists(st.sampled_from(["a", "ab", " ", "  ", "\n", ".", "'", "é", "\u0301", "好", "😀"])).map("".join)


@given(TEXT, TEXT)
def test_making_the_edits_gives_the_output(source, output):
    found, text = edits(source, output), source
    for start, end, old, new in reversed(found):
        assert source[start:end] == old != new
        text = text[:start] + new + text[end:]
    assert text == output
    assert all(first.end < second.start for first, second in pairwise(found))
