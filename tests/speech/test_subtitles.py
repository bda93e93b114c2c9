from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from seqdraft.cues import read_cues
from seqdraft.linebreaks import CueLayout, line_spans
from seqdraft.speech.subtitles import CueWriter
from seqdraft.speech.transcript import Segment, Word

FIRST, SECOND = "We walked along the river for a whole long afternoon,", "and then we took the last train to the city."


def cues(text, start=0, end=30, words=None, layout=CueLayout(), vtt=False):  # noqa: B008
    segment = Segment(start=start, end=end, text=text, token_ids=[], words=words)
    return "".join(CueWriter(layout, vtt=vtt).cues(segment, 3601))


@pytest.mark.parametrize(
    "lines",
    [
        ["When we got there,", "nobody had seen him for many years."],
        ["They carried all the old boxes", "into the cellar of the house"],
        ["今天天气非常好，", "我们一起去公园散步然后回家吃饭。"],
    ],
)
def test_lines_break_at_punctuation_or_between_phrases(lines):
    text = (" " if lines[0].isascii() else "").join(lines)
    assert [text[start:end] for start, end in line_spans(text, 42)] == lines


def test_a_long_segment_becomes_cues_that_its_words_time():
    times = [*range(len(FIRST.split())), *range(20, 30)]
    words = [
        Word(time, time + 0.5, f" {word}", 1) for time, word in zip(times, f"{FIRST} {SECOND}".split(), strict=True)
    ]
    found = [
        (start, end, " ".join(text.split())) for start, end, text in read_cues(cues(f"{FIRST} {SECOND}", words=words))
    ]
    assert found == [(0, 9.5, FIRST), (20, 30, SECOND)]
    (_, cut, _), (same, _, _) = read_cues(cues(f"{FIRST} {SECOND}"))
    assert cut == same == pytest.approx(30 * 44 / 79, abs=0.01)  # by their letters


@settings(max_examples=100, derandomize=True)
@given(
    st.lists(
        st.sampled_from([" a", " the", " river,", " afternoon.", "公园", "。", " ที่นี่", " 42"]), min_size=1, max_size=60
    ),
    st.builds(CueLayout, st.integers(12, 50), st.integers(1, 3)),
    st.sampled_from([0, 9]),
)
def test_cues_fit_keep_all_the_text_and_follow_each_other(pieces, layout, end):
    text = "".join(piece for piece, before in zip(pieces, ["", *pieces], strict=False) if piece != before)
    found = list(read_cues(cues(text, end=end, layout=layout)))
    assert "".join("".join(lines for *_, lines in found).split()) == "".join(text.split())
    assert all(len(lines.splitlines()) <= layout.lines and start < end for start, end, lines in found)
    too_wide = [line for *_, lines in found for line in lines.splitlines() if cell_len(line) > layout.width]
    assert not any(" " in line for line in too_wide)
    assert all(one[1] <= other[0] for one, other in pairwise(found))


def test_text_stays_text_in_a_cue():
    text = " a <b> -->\n\n& c"
    assert cues(text, 3599.9996, 4000) == "1\n01:00:00,000 --> 01:00:01,000\na <b> -> & c\n\n"
    assert cues(text, 3599.9996, 4000, vtt=True) == "01:00:00.000 --> 01:00:01.000\na &lt;b&gt; --&gt; &amp; c\n\n"
