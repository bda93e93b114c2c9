import shutil

import numpy as np
import pytest
import torch

from seqdraft import Generator
from seqdraft.errors import OptionError
from seqdraft.training import train_drafter
from seqdraft.training.distil import read_shard
from seqdraft.training.distil_speech import SpeechDistiller
from tests.cli.running import run
from tests.speech import whispers
from tests.speech.whispers import PLAIN, sound, timed

SOUNDS = [sound(2, seed) for seed in range(12)]


@pytest.mark.parametrize("kind", ["ar", "nar", "blockwise"])
def test_a_drafter_learns_from_audio_and_keeps_the_output(kind, whisper_bundle, listener, tmp_path):
    bundle = shutil.copytree(whisper_bundle(), tmp_path / "bundle")
    audio = whispers.write(tmp_path / "talk.wav", np.concatenate(SOUNDS))
    ran = run("train", bundle, audio, "--kind", kind, "--steps", 40, "--device", "cpu", "--threads", 1)
    assert ran.status == 0, ran.err
    sounds = [*SOUNDS[1:3], sound(5, 20)]
    plain = listener().transcribe(sounds, drafter="none", **PLAIN)
    with Generator(bundle, "cpu", threads=1) as generator:
        drafted = generator.transcribe(sounds, drafter=kind, block_size=4, trace=True, **PLAIN)
        assert list(map(timed, drafted)) == list(map(timed, plain))
        assert list(map(timed, generator.transcribe(sounds, **PLAIN))) == list(map(timed, plain))
        prompted = {"prompt": list(range(9, 30)), "condition_on_prev_tokens": True, **PLAIN}
        expected = timed(listener().transcribe(sounds[2], drafter="none", **prompted))
        assert timed(generator.transcribe(sounds[2], drafter=kind, block_size=4, **prompted)) == expected
    assert sum(result.steps for result in drafted) < 0.9 * sum(result.steps for result in plain)
    assert any(step.rejected for result in drafted for step in result.trace)


def test_shards_hold_the_states_of_transformers_and_are_bounded(whisper, whisper_bundle, caplog):
    with Generator(whisper_bundle(), "cpu", threads=1) as generator:
        distiller = SpeechDistiller(generator, {}, most_bytes=2 * 2 * whispers.POSITIONS * 32)
        (shard,) = distiller.shards(distiller.encoded([SOUNDS[0], 0 * SOUNDS[0], *SOUNDS], {}))
    assert "Only the first 2 windows" in caplog.text
    model = whispers.load(str(whisper("tiny")))
    for example, samples in zip(read_shard(shard), SOUNDS[:2], strict=True):
        read = torch.tensor([[distiller.start, *example.target[:-1]]])
        with torch.no_grad():
            made = model.model(whispers.features(model, samples), decoder_input_ids=read)
        np.testing.assert_allclose(example.memory, made.encoder_last_hidden_state[0], atol=0.02)
        np.testing.assert_allclose(example.states, made.last_hidden_state[0], atol=0.02)


@pytest.mark.parametrize("option", [{"own_encoder": True}, {"prefix": "a"}, {"language": "klingon"}], ids=str)
def test_options_that_do_not_suit_speech_are_refused(whisper_bundle, option):
    with pytest.raises(OptionError) as caught:
        train_drafter(whisper_bundle(), "ar", SOUNDS, steps=1, device="cpu", **option)
    assert caught.value.option in option
