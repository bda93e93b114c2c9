import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from seqdraft import InputError, OptionError
from seqdraft.generator import session_of
from seqdraft.speech import transcription
from tests.speech.whispers import PLAIN, RATE, sound, timed

SOUNDS = [sound(seconds, seed) for seed, seconds in enumerate((4.5, 1, 2.5))]


def test_any_batch_and_any_thread_give_the_same(listener):
    languages, options = ["de", None, "fr"], {"condition_on_prev_tokens": True, "max_new_tokens": 12, **PLAIN}

    def alone(samples, language):
        return timed(listener().transcribe(samples, language, **options))

    expected = list(map(alone, SOUNDS, languages))
    for size in (1, 2, 8):
        assert list(map(timed, listener().transcribe(SOUNDS, languages, batch_size=size, **options))) == expected
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(alone, SOUNDS, languages)) == expected
    assert listener().transcribe([]) == []


def test_segments_come_before_the_rest_is_decoded(listener):
    whole, stream = listener().transcribe(SOUNDS[0], **PLAIN), listener().transcribe_stream(SOUNDS[0], **PLAIN)
    first, before = next(stream), listener().timings.encode
    assert (stream.result, stream.language) == (None, whole.language)
    assert [first, *stream] == list(stream.result.segments)
    assert listener().timings.encode > before
    assert timed(stream.result) == timed(whole)
    next(stream := listener().transcribe_stream(SOUNDS[0], **PLAIN))
    stream.close()
    assert list(stream) == []


def test_a_stream_knows_its_duration_and_language_before_its_first_segment(listener):
    samples = np.pad(SOUNDS[0], (3 * RATE, 0))
    whole, stream = listener().transcribe(samples, temperature=0), listener().transcribe_stream(samples, temperature=0)
    before = listener().timings.encode
    assert (stream.duration, stream.lost, listener().timings.encode) == (7.5, (), before)
    assert (stream.language, stream.language_probability) == (whole.language, whole.language_probability)
    assert stream.result is None
    assert [(each.start, each.end, each.token_ids) for each in stream] == timed(whole)
    assert listener().transcribe_stream(samples, "de", max_new_tokens=2).language_probability == 1
    assert listener().transcribe_stream(np.zeros(RATE)).language is None
    missing = listener().transcribe_stream("missing.wav")
    for ask in (lambda: missing.duration, lambda: next(missing)):
        with pytest.raises(InputError, match="No such file"):
            ask()


def test_an_error_in_a_processor_ends_the_call_and_frees_its_rows(listener):
    with pytest.raises(ZeroDivisionError):
        listener().transcribe(SOUNDS, logits_processor=lambda *_: 1 / 0)
    assert listener().transcribe(SOUNDS[1], **PLAIN).text
    assert len(session_of(listener()).batch.rows) == 1


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("tiny", {"language": "Germna"}, "Did you mean german"),
        ("tiny", {"language": "yue"}, "not a language"),
        ("tiny", {"language": ["de", "fr"]}, "2 values for 1"),
        ("english", {"language": "de"}, "only English"),
        ("english", {"task": "translate"}, "only English"),
        ("tiny", {"task": "sing"}, "transcribe or translate"),
        ("tiny", {"temperature": -1}, "temperature"),
        ("tiny", {"temperature": ()}, "temperature"),
        ("tiny", {"beam_size": 5}, "Use num_beams"),
        ("tiny", {"prompt": [9999]}, "prompt"),
        ("tiny", {"guess": "old.srt"}, "give a Path"),
        ("tiny", {"target_prefix": [9] * 60}, "room for"),
        ("tiny", {"clip_timestamps": "30,10"}, "its later end"),
        ("tiny", {"clip_timestamps": "0:30"}, "in seconds"),
        ("tiny", {"clip_timestamps": [{"start": 1}]}, "clip_timestamps"),
        ("tiny", {"sampling_rate": 44.1}, "sampling_rate"),
        ("tiny", {"chunk_length_s": 30}, "migrating.md"),
        ("tiny", {"best_of": 0}, "best_of"),
        ("tiny", {"batched": True, "condition_on_prev_tokens": True}, "cannot be combined with batched"),
        ("tiny", {"word_timestamp": True}, "word_timestamps"),
    ],
)
def test_a_wrong_option_is_named_before_any_audio_is_read(listener, name, options, message):
    with pytest.raises(OptionError, match=message):
        listener(name).transcribe("missing.wav", **options)


def test_text_and_speech_are_not_mixed_up(listener, generator, bundle, whisper_bundle):
    with pytest.raises(OptionError, match="Use transcribe"):
        listener().generate("ban")
    with pytest.raises(OptionError, match="Use generate"):
        generator("t5").transcribe(SOUNDS[1])
    for drafter in (bundle("t5"), whisper_bundle("turbo")):
        with pytest.raises(OptionError, match="read different inputs"):
            listener().transcribe(SOUNDS[1], drafter=drafter)


def test_as_many_calls_from_asyncio_run_at_once_as_the_batch_holds(listener, monkeypatch):
    everyone = threading.Barrier(40, timeout=30)
    monkeypatch.setattr(transcription, "transcribe", lambda request, audio: everyone.wait())

    async def main():
        return await asyncio.gather(*(listener().atranscribe(SOUNDS[1], batch_size=40) for _ in range(40)))

    assert sorted(asyncio.run(main())) == list(range(40))
