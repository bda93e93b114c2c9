"""Clips of a recording, and a recording decoded as a batch of windows."""

import numpy as np
import pytest

from seqdraft.generator import session_of
from tests.speech.whispers import FIRST_TIME, PLAIN, RATE, sound, timed, writing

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
    says = writing(FIRST_TIME, 9, FIRST_TIME + 40, FIRST_TIME + 40, 10)
    options = {"language": "de", "batched": True, "logits_processor": says, **PLAIN}
    assert [each.start for each in listener().transcribe(SAMPLES[: 2 * RATE], **options).segments][:2] == [0, 0.8]
    assert len(listener().transcribe(np.pad(SAMPLES[: RATE // 2], (0, RATE)), **options).segments) == 1
