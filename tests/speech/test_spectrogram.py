import numpy as np
import pytest

from seqdraft.bundle.manifest import Audio
from seqdraft.speech.audio import open_recording
from seqdraft.speech.spectrogram import Spectrogram
from tests.speech import whispers


@pytest.mark.parametrize("name", ["tiny", "large-v3"])
@pytest.mark.parametrize("samples", [1, 9000, 32000, 32001, 32160, 70050])
def test_windows_are_slices_of_the_features_of_transformers(whisper, name, samples):
    model, sound = whispers.load(str(whisper(name))), whispers.sound(samples / whispers.RATE)
    sound[:32000] *= 1e-4  # so that the floor comes from a later window
    expected = whispers.features(model, sound)[0].numpy().T
    spectrogram = Spectrogram(open_recording(sound), Audio(model.config.num_mel_bins, whispers.POSITIONS, ""))
    assert spectrogram.frames == len(expected)
    for start in (0, 1, 74, len(expected) - 1):
        padded = np.pad(expected, ((0, 200), (0, 0)))[start : start + 200]
        assert np.abs(spectrogram.window(start).values - padded).max() < 1e-3
