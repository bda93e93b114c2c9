import numpy as np
import pytest

from seqdraft.speech.voice import Timeline
from tests.speech.whispers import PLAIN, RATE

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
    timeline = Timeline([(RATE, 2 * RATE), (5 * RATE, 7 * RATE)])
    assert [timeline.original(time, ending) for time in (0, 1, 2) for ending in (False, True)] == [1, 1, 5, 2, 6, 6]
