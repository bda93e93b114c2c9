"""Where the scores lie on a device, it applies the timestamp rules, and the transcript is the same."""

import numpy as np
import pytest

from tests.speech.whispers import PLAIN, sound, timed
from tests.watching import RemoteEngine, StepClock, engine_of, watched

SOUNDS = [sound(5, 1), sound(2, 2), sound(1, 3)]


class NoLogits(RemoteEngine):
    """Fails on any download but a launch's own."""

    def download(self, tensor):
        pytest.fail(f"{tensor.shape} came down")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"timestamps": False},
        {"logprobs": True},
        {"no_repeat_ngram_size": 2, "repetition_penalty": 1.2},
        {"num_beams": 3},
        {"temperature": 0.6, "seed": 1},
        {"temperature": (0, 0.5), "seed": 1, "no_speech_threshold": 0.6},
        {"drafter": "itself", "block_size": 5},
    ],
    ids=lambda options: "-".join(options) or "greedy",
)
def test_the_transcript_is_the_hosts(options, whisper_bundle, listener):
    options = {"language": "en", "drafter": "none", **PLAIN, **options}
    options |= {"drafter": whisper_bundle("smaller")} if options["drafter"] == "itself" else {}
    expected = listener().transcribe(SOUNDS, **options)
    with watched(whisper_bundle(), NoLogits, StepClock()) as remote:
        results = remote.transcribe(SOUNDS, **options)
    assert list(map(timed, results)) == list(map(timed, expected))
    for ours, theirs in (
        pair
        for one, other in zip(results, expected, strict=True)
        for pair in zip(one.segments, other.segments, strict=True)
    ):
        assert ours.avg_logprob == pytest.approx(theirs.avg_logprob, abs=1e-3)
        assert ours.no_speech_prob == pytest.approx(theirs.no_speech_prob, rel=1e-3)


def test_the_device_follows_the_timestamps_from_step_to_step(whisper_bundle):
    with watched(whisper_bundle(), RemoteEngine, StepClock()) as remote:
        result = remote.transcribe(SOUNDS[0], language="en", drafter="none", **PLAIN)
        tokens = np.concatenate([segment.token_ids for segment in result.segments])
        assert len(result.segments) > 4
        assert engine_of(remote).launches < len(tokens) / 2
