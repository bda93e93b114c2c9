import re

import pytest

from tests.documents.models import copy, plain, shout, shouted


@pytest.mark.parametrize(
    ("second", "joined"),
    [("00:05:05,000", True), ("00:05:05.5", True), ("00:05:09,000", False), ("01:05:04,000", False), ("0:01,0", False)],
)
def test_a_sentence_runs_on_only_over_a_short_pause(rewrite, second, joined):
    rewrite(copy, f"00:05:03,000 --> 00:05:04,000\nWait for me\n\n{second} --> 02:00:00,000\nand eat.\n", "srt")
    assert rewrite.calls == [["Wait for me and eat."] if joined else ["Wait for me", "and eat."]]


def test_text_after_a_blank_line_is_the_cues(rewrite):
    times = "00:01.000 --> 00:02.000 line:90%\n"
    sample = f"WEBVTT\n\n{times}\n«One.»\n\n«Two.»\n\nNOTE a\nb\n\nname\n{times}\nname\n{times}\nNOTE c\n\n«Three.»"
    assert rewrite(shout, plain(sample), "vtt") == shouted(sample)


@pytest.mark.parametrize(
    "reply", ["wir bauen ein Haus", "wir wollen heute ein kleines Haus bauen", "los", "我们盖房子"]
)
@pytest.mark.parametrize(
    "line",
    [
        "we<00:01.000><c> build</c><00:02.000><c> a</c><00:03.000><c> house</c>",
        "<c.white>we<00:01.000><c> build</c></c><c.grey><00:02.000><c> a</c><00:03.000><c> house</c></c>",
        "we <00:01.000>build <00:02.000>a <00:03.000>house",
        r"{\k10}we {\k20}build {\k10}a {\k30}hou{\k5}se",
    ],
)
def test_a_caption_with_word_times_is_one_sentence_and_keeps_them(rewrite, line, reply):
    tags, times = r"<.*?>|\{.*?\}", "00:00.000 --> 00:08.000\n"
    output = rewrite({"we build a house": reply}.get, times + line, "vtt").removeprefix(times)
    assert (re.sub(tags, "", output), re.findall(tags, output)) == (reply, re.findall(tags, line))
    if len(reply.split()) == 4 and "<" in line:
        assert re.sub(r"\w+", "w", output) == re.sub(r"\w+", "w", line)


def test_a_line_that_rolls_up_gets_the_same_words_both_times(rewrite):
    cues = ["we go", "we go\nto the<00:03.000><c> house</c>", "to the house", "to the house\nand eat"]
    rewrite(copy, "".join(f"00:0{n}.000 --> 00:0{n + 1}.000\n{cue}\n\n" for n, cue in enumerate(cues)), "vtt")
    assert rewrite.calls == [["we go", "we go", "to the house", "to the house", "to the house", "and eat"]]


def test_markup_that_the_model_invents_stays_text(rewrite):
    times = "1\n00:00:01,000 --> 00:00:02,000\n"
    output = rewrite(lambda _: r'{\an8}<font color="red">a</font>\Nb < 3', times + "<i>Hello</i>", "srt")
    assert output == times + r'<i>(\an8)‹font color="red"›a‹/font›\ Nb < 3</i>'


def test_a_translated_cue_is_wrapped_and_never_split(rewrite):
    cue = "7\r\n00:00:01,000 --> 00:00:02,000\r\n- <i>{}</i>\r\n- {}\r\n"
    replies = {"So we go": "Also gehen wir los, wenn es hell ist, und kommen nie wieder", "Yes": "Ja"}
    expected = cue.format("Also gehen wir los,\r\nwenn es hell ist,\r\nund kommen nie wieder", "Ja")
    assert rewrite(replies.get, cue.format("So we\r\ngo", "Yes"), "srt", max_line_width=21) == expected
    expected = cue.format("Also gehen wir los,\r\nwenn es hell ist, und kommen nie wieder", "Ja")
    assert rewrite(replies.get, cue.format("So we go", "Yes"), "srt") == expected
