"""Clips of a recording, and a recording decoded as a batch of windows."""

import random

import numpy as np
import pytest

from seqdraft.generator import session_of
from tests.speech.whispers import FIRST_TIME, PLAIN, RATE, TEXT, sound, timed, writing

SAMPLES = sound(9, 1)
SHORT = {"language": "de", "max_new_tokens": 8}


def shifted(transcript, seconds):
    return [(round(start + seconds, 3), round(end + seconds, 3), ids) for start, end, ids in timed(transcript)]


def test_each_clip_is_transcribed_as_if_alone_at_its_own_time(listener, caplog):
    alone = [listener().transcribe(SAMPLES[a * RATE : b * RATE], **SHORT, **PLAIN) for a, b in ((1, 2), (6, 9))]
    for clips in ("1,2, 6", [1, 2, 6, 99], np.array([[1, 2], [6, 9]]).tolist(), [{"start": 1, "end": 2}, (6, 9)]):
        result = listener().transcribe(SAMPLES, clip_timestamps=clips, **SHORT, **PLAIN)
        assert (timed(result), result.duration) == (shifted(alone[0], 1) + shifted(alone[1], 6), 9)
    assert listener().transcribe(SAMPLES, clip_timestamps="20,30", **SHORT, **PLAIN).text == ""
    assert "from 20 s, but the recording ends at 9 s" in caplog.text


def test_a_batch_of_windows_is_cut_at_the_pauses(listener):
    loud = np.random.default_rng(0).normal(0, 0.2, 7 * RATE).astype(np.float32)
    for pause in (0.6, 1.5, 3.2, 4.4, 4.9, 6.1):
        loud[round((pause - 0.1) * RATE) : round((pause + 0.1) * RATE)] = 0
    options = {"language": "de", "batched": True, **PLAIN}
    result = listener().transcribe(loud, timestamps=False, logits_processor=words, **options)
    assert [each.start for each in result.segments] == pytest.approx([0, 1.5, 3.2, 4.9, 6.1], abs=0.02)


def words(ids, scores):
    scores[0, FIRST_TIME:] = -np.inf
    return scores


@pytest.mark.parametrize("options", [{}, {"language": None, "word_timestamps": True}, {"vad_filter": True}], ids=str)
def test_windows_share_steps_and_any_batch_gives_the_same(listener, options):
    sizes, options = [], SHORT | options

    def count(ids, scores):
        sizes[-1].append(len(session_of(listener()).batch.rows))
        return scores

    def transcribe(size):
        sizes.append([])
        both = [SAMPLES, SAMPLES[:RATE]]
        results = listener().transcribe(
            both, batched=True, batch_size=size, logits_processor=count, temperature=0, **options
        )
        return [(timed(result), result.language) for result in results]

    first = transcribe(1)
    assert first == transcribe(3) == transcribe(8)
    assert [max(each) for each in sizes[:2]] == [1, 3]
    assert max(sizes[2]) > 4
    starts = [start for start, *_ in first[0][0]]
    assert starts == sorted(starts)
    assert starts[-1] > 7


def test_speech_after_a_windows_last_segment_is_not_dropped(listener):
    says = writing(FIRST_TIME, 9, FIRST_TIME + 40, FIRST_TIME + 40, 10)  # and so again in a second window
    options = {"language": "de", "batched": True, "logits_processor": says, **PLAIN}
    assert [each.start for each in listener().transcribe(SAMPLES[: 2 * RATE], **options).segments][:2] == [0, 0.8]
    assert len(listener().transcribe(np.pad(SAMPLES[: RATE // 2], (0, RATE)), **options).segments) == 1


def test_a_window_that_was_cut_at_a_pause_is_written_to_its_end(listener):
    first, second = [FIRST_TIME, 9, FIRST_TIME + 40], [FIRST_TIME + 40, 10, FIRST_TIME + 100]

    def stops_early(ids, scores):
        may_end = len(ids[0]) == 3 + 4 and np.isfinite(scores[0, TEXT])
        return writing(*first, *second[: 1 if may_end else 3])(ids, scores)

    options = {"language": "de", "logits_processor": stops_early, "sequence_bias": [[[TEXT], 50.0]], **PLAIN}
    result = listener().transcribe(SAMPLES[: 2 * RATE], batched=True, **options)
    assert timed(result) == [(0, 0.8, first), (0.8, 2, second)]


@pytest.mark.parametrize("seed", range(12))
def test_any_options_together_give_ordered_segments_within_the_recording(listener, seed):
    rng = random.Random(seed)
    samples = np.pad(sound(rng.choice([0.001, 0.3, 2.004, 5]), seed), rng.choice([0, RATE]))
    choices = {
        **dict.fromkeys(("batched", "vad_filter", "word_timestamps", "timestamps"), (True, False)),
        "clip_timestamps": (None, "0.2,0.9,1.5"),
        "language": (None, "fr"),
        "num_beams": (1, 1, 2),
        "temperature": (0, (0, 1)),
        "best_of": (1, 2),
        "hotwords": (None, "ban"),
        "guess": (None, "ban bur"),
        "target_prefix": (None, [9]),
        "max_new_tokens": (None, 5),
    }
    options = {name: rng.choice(values) for name, values in choices.items()}
    if not options["timestamps"]:  # a random model writes times all the same, and no rule orders them
        options["logits_processor"] = words
    result = listener().transcribe(samples, **options)
    times = [time for each in result.segments for time in (each.start, each.end)]
    assert all(0 <= time <= result.duration + 0.02 for time in times)
    assert times[::2] == sorted(times[::2])
    assert result.language == result.segments[0].language if result.segments else not result.text
