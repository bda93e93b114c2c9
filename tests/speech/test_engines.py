"""Speech on the GPU engines, which pad a window's 100 positions to 112."""

import pytest

from seqdraft.engines.tensorrt import plans
from seqdraft.engines.tensorrt.adapt import adapted_model
from seqdraft.engines.tensorrt.child_process import input_ranges
from tests.engines.conftest import compiled, on_gpu, rtx, simulated  # noqa: F401
from tests.engines.test_graphs import check
from tests.speech.whispers import PLAIN, sound, timed


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_tensorrt_compiles_every_graph(whisper_bundle, compiled, precision):  # noqa: F811
    check(compiled(whisper_bundle("tiny", precision)))


def test_tensorrt_is_tuned_for_the_one_shape_of_a_window(whisper_bundle, compiled):  # noqa: F811
    path = compiled(whisper_bundle())
    encoder, verify = (plans.read_receipt(path / f"engines/{role}.json").recipe for role in ("encoder", "verify"))
    assert input_ranges(adapted_model(path / "encoder.onnx", 80), encoder)["source"][1:] == [(1, 112), (1, 112)]
    assert input_ranges(adapted_model(path / "verify.onnx", 80), verify)["cross.0.key"][1] == (4, 2, 112, 16)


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
