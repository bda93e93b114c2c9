"""Whisper's decoder on the kernels, with its timestamp rules and its test for silence on the device."""

import numpy as np
import pytest
import torch

from seqdraft import Generator
from tests.engines.fused import models
from tests.speech import whispers
from tests.speech.whispers import PLAIN, sound, timed

SOUNDS = [sound(2, 1), sound(1, 2)]
OPTIONS = {"language": "en", "max_new_tokens": 12, **PLAIN}


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 5e-3), ("bf16", 4e-2)])
def test_scores_are_transformers_and_the_same_in_any_block(precision, tolerance, fused_bundle, on_kernels):
    path = fused_bundle("whisper", precision)
    with on_kernels(path) as generator:
        recorder = models.Recorder(generator)
        first = generator.transcribe(SOUNDS[0], drafter="none", **OPTIONS)
        (source, output), known = max(recorder.scores, key=lambda key: len(key[1])), dict(recorder.scores)
        generator.transcribe(SOUNDS, drafter="none", **OPTIONS)
        generator.transcribe(SOUNDS[0], guess=first.text, block_size=6, **OPTIONS)
        generator.transcribe(SOUNDS[0], drafter="none", num_beams=3, **OPTIONS)
    assert (recorder.repeated > 20, recorder.changed) == (True, 0)
    model = whispers.load(str(path.parent / "checkpoint"))
    features = torch.tensor(np.frombuffer(source, np.float32).reshape(1, -1, 80).transpose(0, 2, 1))
    with torch.no_grad():
        read = torch.tensor([[model.config.decoder_start_token_id, *output]])
        expected = model(features, decoder_input_ids=read).logits[0, 2:].numpy()
    ours = np.stack([known[source, output[:end]] for end in range(2, len(output) + 1)])
    assert np.linalg.norm(ours - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
def test_segments_are_those_of_the_cpu(options, fused_bundle, on_kernels):
    with Generator(fused_bundle("whisper", "fp32"), "cpu", threads=1) as generator:
        expected = generator.transcribe(SOUNDS, **OPTIONS, **options)
    with on_kernels(fused_bundle("whisper")) as generator:
        results = generator.transcribe(SOUNDS, **OPTIONS, **options)
    assert list(map(timed, results)) == list(map(timed, expected))
    for ours, theirs in zip(results[0].segments, expected[0].segments, strict=True):
        assert ours.avg_logprob == pytest.approx(theirs.avg_logprob, abs=0.02)
        assert ours.no_speech_prob == pytest.approx(theirs.no_speech_prob, rel=0.1)
