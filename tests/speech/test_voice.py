import numpy as np
import pytest

from seqdraft.speech.recording import Excerpt, Recording
from seqdraft.speech.segments import Span, fitted
from tests.speech.whispers import FIRST_TIME, PLAIN, RATE, writing

TIME = np.arange(20 * RATE) / RATE
NOISES = {
    "nothing": 0 * TIME,
    "hiss": np.random.default_rng(0).normal(0, 0.01, len(TIME)),
    "hum": 0.05 * np.sign(np.sin(2 * np.pi * 100 * TIME)) * (TIME > 2),
}
# Syllables of a buzz, from 6 to 7 seconds and from 15 to 16.
VOICE = 0.6 * (TIME * 130 % 1 - 0.5) * np.sin(3 * np.pi * TIME) ** 2 * np.isin(TIME // 1, (6, 15))


@pytest.mark.parametrize("noise", NOISES)
def test_only_the_voice_is_transcribed_at_its_own_times(listener, noise):
    options = {"vad_filter": True, "timestamps": False, "max_new_tokens": 2, **PLAIN}
    options["begin_suppress_tokens"] = range(60, 174)
    alone = listener().transcribe(NOISES[noise], **options)
    assert (alone.steps, alone.text, alone.duration) == (0, "", 20)
    first, second = listener().transcribe(VOICE + NOISES[noise], **options | {"max_new_tokens": 1}).segments
    assert (first.start, second.end) == pytest.approx((5.6, 16.4), abs=0.15)


def test_a_time_at_a_cut_lies_on_its_own_side():
    excerpt = Excerpt(Recording([TIME]), [(RATE, 2 * RATE), (5 * RATE, 7 * RATE)])
    assert excerpt.read(RATE // 2, 4 * RATE)[:: RATE // 2].tolist() == [1.5, 5, 5.5, 6, 6.5, 0, 0]
    assert [excerpt.original(time, ending) for time in (0, 1, 2) for ending in (False, True)] == [1, 1, 5, 2, 6, 6]


@pytest.mark.parametrize("noise", ["nothing", "hiss"])
def test_a_segment_does_not_hang_through_silence(listener, noise):
    word = (VOICE * (abs(TIME - 6.17) < 0.17) + NOISES[noise])[round(5.2 * RATE) :][: round(1.95 * RATE)]
    options = {"language": "en", "logits_processor": writing(FIRST_TIME, 9, FIRST_TIME + 100), "temperature": 0}
    (segment,) = listener().transcribe(word, no_speech_threshold=1, word_timestamps=True, **options).segments
    assert (segment.start, segment.end) == pytest.approx((0.6, 1.37), abs=0.1)
    assert segment.start <= segment.words[0].start <= segment.words[0].end <= segment.end
    (exact,) = listener().transcribe(word, no_speech_threshold=None, **options).segments
    assert (exact.start, exact.end) == (0, 2)


def test_a_neighbours_voice_does_not_hold_a_segment_open():
    assert fitted(Span(slice(0), 100, 1500), [(0, 110), (700, 900)], 1000)[1:] == (688, 912)
    assert fitted(Span(slice(0), 100, 1500), [], 1000)[1:] == (100, 1000)
