import numpy as np
import pytest

from seqdraft.speech.recording import Excerpt, Recording
from seqdraft.speech.segments import SegmentSpan, fitted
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


@pytest.mark.parametrize("noise", ["hiss", "hum", "rumble"])
@pytest.mark.parametrize("level", [0.1, 10])
def test_steady_noise_gives_no_text_and_a_voice_in_it_is_heard(listener, noise, level):
    rumble = np.convolve(NOISES["hiss"], np.hanning(100), "same") / 5
    noise = level * (NOISES | {"rumble": rumble})[noise]
    options = {"language": "en", "logits_processor": writing(FIRST_TIME, 9, FIRST_TIME + 100), "temperature": 0}
    for seconds in (0.8, 20):
        assert listener().transcribe(noise[-round(seconds * RATE) :], no_speech_threshold=1, **options).steps == 0
    voice, noise = VOICE[round(5.5 * RATE) :][: 2 * RATE], noise[-2 * RATE :]
    assert listener().transcribe(noise + voice * noise.std() / voice.std() / 2, no_speech_threshold=1, **options).text
    assert listener().transcribe(noise, no_speech_threshold=None, **options).text


@pytest.mark.parametrize("options", [{}, {"batched": True}, {"word_timestamps": True}, PLAIN], ids=str)
def test_no_segment_spans_a_pause_that_was_left_out(listener, options):
    syllables = VOICE * (np.minimum(abs(TIME - 6.17), abs(TIME - 15.17)) < 0.17)
    says = writing(FIRST_TIME, 9, FIRST_TIME + 100)
    options = {"language": "en", "temperature": 0, "no_speech_threshold": 1, "logits_processor": says} | options
    first, second = listener().transcribe(syllables, vad_filter=True, **options).segments
    assert 5.5 < first.start < 6.1 < first.end < 6.8
    assert 14.5 < second.start < 15.1 < second.end < 15.8


def test_an_excerpt_of_an_excerpt_keeps_the_recordings_times():
    excerpt = Excerpt(Excerpt(Recording([TIME]), RATE, 9 * RATE), RATE, 3 * RATE)
    assert excerpt.read(RATE // 2, 3 * RATE)[:: RATE // 2].tolist() == [2.5, 3, 3.5, 0, 0]
    assert excerpt.original(1) == 3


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
    assert fitted(SegmentSpan(slice(0), 100, 1500), [(0, 110), (700, 900)], 1000)[1:] == (688, 912)
    assert fitted(SegmentSpan(slice(0), 100, 1500), [], 1000)[1:] == (100, 1000)
