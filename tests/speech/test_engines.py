"""Speech on the GPU engines, which pad a window's 100 positions to 112."""

import pytest

from tests.engines.conftest import compiled, on_gpu, rtx, simulated  # noqa: F401
from tests.engines.test_graphs import check
from tests.speech.whispers import PLAIN, sound, timed


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_tensorrt_compiles_every_graph(whisper_bundle, compiled, precision):  # noqa: F811
    check(compiled(whisper_bundle("tiny", precision)))


def test_segments_and_words_are_those_of_the_cpu(whisper_bundle, listener, on_gpu):  # noqa: F811
    sounds, options = [sound(3, 1), sound(1, 2)], {"word_timestamps": True, "max_new_tokens": 12, **PLAIN}
    expected = listener().transcribe(sounds, **options)

    def times(results):
        return [[(word.start, word.end) for word in segment.words] for each in results for segment in each.segments]

    with on_gpu(whisper_bundle()) as generator:
        itself = {"drafter": generator, "block_size": 3}  # whose encoder is, of course, the same
        for drafting in ({}, itself):
            results = generator.transcribe(sounds, **options, **drafting)
            assert list(map(timed, results)) == list(map(timed, expected))
            assert times(results) == times(expected)
