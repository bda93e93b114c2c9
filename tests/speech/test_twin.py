"""On our kernels, the twin drafts speech from an int8 copy of each window's keys and values."""

from functools import partial

import pytest

from tests.speech.whispers import PLAIN, sound, timed
from tests.watching import WatchedEngine, record_runs, watched

SOUNDS = [sound(1.9, seed) for seed in range(5)]


@pytest.mark.parametrize(("batch_size", "sets"), [(1, None), (3, None), (3, ())])  # with no set it runs on its graph
def test_it_is_mostly_right_as_recordings_change_slots(batch_size, sets, whisper_bundle):
    options = {"language": "en", "timestamps": False, "min_new_tokens": 30, "batch_size": batch_size, **PLAIN}
    with watched(whisper_bundle(), partial(WatchedEngine, sets=sets)) as listener:
        plain, runs = listener.transcribe(SOUNDS, drafter="none", **options), record_runs(listener)
        drafted = listener.transcribe(SOUNDS, drafter="twin", block_size=8, **options)
    assert list(map(timed, drafted)) == list(map(timed, plain))
    assert len({tuple(result.token_ids) for result in plain}) > 1, "the output must depend on the sound"
    assert sum(result.steps for result in plain) > 4 * sum(result.steps for result in drafted)
    assert sum(role == "twin_source" for role, _ in runs) == len(SOUNDS) * (sets is None)
    keys = "int8_cross.0.key" if sets is None else "cross.0.key"
    assert any(role == "twin" and tensors[keys].shape[0] == batch_size for role, tensors in runs)
