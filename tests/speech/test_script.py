import pytest

from seqdraft import OptionError
from seqdraft.cues import VTT_HEADER, read_cues
from seqdraft.generator import speech_request_of
from seqdraft.linebreaks import CueLayout
from seqdraft.speech.script import Script
from seqdraft.speech.subtitles import CueWriter
from tests import tiny
from tests.speech.whispers import PLAIN, sound, timed

SAMPLES, FIRST_TIME = sound(7, 1), 73


@pytest.mark.parametrize("timestamps", [True, False])
def test_a_known_text_takes_few_steps_and_a_wrong_one_changes_nothing(listener, tmp_path, timestamps):
    options = {
        "language": "de",
        "timestamps": timestamps,
        "sequence_bias": [[[t], -6.0 * (not timestamps) - 2] for t in range(FIRST_TIME, 174)],
    } | PLAIN
    plain = listener().transcribe(SAMPLES, drafter="none", **options)
    cues = [cue for segment in plain.segments for cue in CueWriter(CueLayout(1000), vtt=True).cues(segment, 99)]
    (tmp_path / "old.vtt").write_text(VTT_HEADER + "".join(cues), "utf-16", newline="\r\n")
    steps, times = [], []
    for guess in (tmp_path / "old.vtt", plain.text, tiny.sentences(1, longest=200)[0], ""):
        result = listener().transcribe(SAMPLES, guess=guess, drafter="input", block_size=16, trace=True, **options)
        assert timed(result) == timed(plain)
        steps.append(result.steps)
        times.append(sum(token > FIRST_TIME for step in result.trace for token in step.accepted))
    assert max(steps[:2]) < 0.6 * min(steps[2:]), (steps, plain.steps)
    assert times[0] > times[1] or not timestamps


def test_a_guess_joins_the_drafter_that_is_named(listener):
    plain = listener().transcribe(SAMPLES, drafter="none", **PLAIN)
    for guess in ("ban", plain.text):
        result = listener().transcribe(SAMPLES, guess=guess, drafter="twin", block_size=8, **PLAIN)
        assert timed(result) == timed(plain)
        assert result.steps < 0.6 * plain.steps
    with pytest.raises(OptionError, match="guess cannot be combined"):
        listener().transcribe(SAMPLES, guess="ban", drafter="none")


def test_the_place_in_a_script_survives_skips_and_refrains(listener):
    refrain, plan = list(range(10)), speech_request_of(listener(), {})
    script = Script([*refrain, *range(10, 40), *refrain, *range(40, 60), *range(59, 40, -1)], plan)
    for said, following in ((refrain, 10), (range(22, 40), 0), (refrain, 40), ([1, 1, 1, 1], 40)):
        script.follow(tuple(said))
        assert script.ahead(None)[0] == following


def test_cues_as_people_save_them():
    text = "\ufeff1\r\n00:00:01,5 --> 00:00:02,000 X1:3\r\n<i>A &amp; b</i>\r\n{\\an8}c\r\n"
    text += "2\r\n01:00.000 -> 01:01.250\r\n42"
    assert list(read_cues(text)) == [(1.5, 2, "A & b\nc\n"), (60, 61.25, "42\n")]


def test_a_byte_order_mark_and_a_colon_before_the_milliseconds():
    text = "\ufeffWEBVTT\n\na\n00:00:01:500 --> 00:00:02:000\nhi\n\nb\n00:03.000 --> 00:04.000\nho\n"
    assert list(read_cues(text)) == [(1.5, 2, "hi\n"), (3, 4, "ho\n")]
