"""Whole recordings against transformers."""

import random

import numpy as np
import pytest
import torch

from seqdraft import Generator
from seqdraft.speech.options import FALLBACK
from tests import tiny
from tests.speech import whispers
from tests.speech.whispers import PLAIN, RATE, TEXT, oracle, sound, timed
from tests.watching import WatchedEngine, watched

SOUNDS = [sound(seconds, seed) for seed, seconds in enumerate((0.7, 2, 5.3, 4.011))]
SHORT = {"max_new_tokens": 16}  # for cases that are not about the end of the decoder's positions


class Forger:
    """Drafts the right tokens, with a wrong word or time here and there."""

    def __init__(self, size):
        self.size, self.rng, self.outputs = size, random.Random(0), []

    def draft(self, rows, block_size):
        return [self._after(row.output) for row in rows]

    def _after(self, output):
        matches = [known for known in self.outputs if known[: len(output)] == output]
        right = matches[0][len(output) :] if matches else [0] * 4
        return [self.rng.randrange(self.size) if self.rng.random() < 0.25 else token for token in right]


@pytest.fixture(scope="module")
def counting(whisper_bundle):
    """A generator, and the role of each graph that reads a window on its engine or on a smaller model's."""
    roles = []

    class Counting(WatchedEngine):
        def __init__(self, bundle):
            super().__init__(bundle)
            self.hooks = [lambda role, tensors: roles.extend([role] * bool({"features", "encoded"} & tensors.keys()))]

    with watched(whisper_bundle(), Counting) as generator:
        yield generator, roles


@pytest.mark.parametrize("name", whispers.SHAPES)
def test_every_shape_gives_the_segments_of_transformers(whisper, listener, name):
    limit = {} if name == "tiny" else SHORT
    expected = [oracle(whisper(name), samples, **limit) for samples in SOUNDS]
    assert len({str(segments[0][2]) for segments in expected}) > 1
    assert len(expected[2]) > 2
    assert list(map(timed, listener(name).transcribe(SOUNDS, **limit, **PLAIN))) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"language": "German", "task": "translate", **SHORT},
        {"prompt": [9, 10, 11], **SHORT},
        {"condition_on_prev_tokens": True},
        {"condition_on_prev_tokens": True, "prompt": list(range(8, 38))},
        {"num_beams": 3, **SHORT},
        {"num_beams": 2, "condition_on_prev_tokens": True, "length_penalty": 2.0, **SHORT},
        {"max_new_tokens": 7, "suppress_tokens": list(range(0, TEXT, 2))},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "prompt": [9, 10], **SHORT},
    ],
    ids=str,
)
def test_options_with_every_drafter(whisper, whisper_bundle, listener, options):
    sounds = [SOUNDS[0], SOUNDS[2][: 3 * RATE]]
    expected = [oracle(whisper("tiny"), samples, **options) for samples in sounds]
    limit = options.get("max_new_tokens")
    assert expected[1] != timed(listener().transcribe(sounds[1], drafter="none", max_new_tokens=limit, **PLAIN))
    for drafter in ("none", "twin", whisper_bundle("smaller"), whisper_bundle("distilled")):
        results = listener().transcribe(sounds, drafter=drafter, block_size=4, **PLAIN, **options)
        assert list(map(timed, results)) == expected, drafter


@pytest.mark.parametrize("name", ["tiny", "english"])
@pytest.mark.parametrize("beams", [1, 3])
def test_without_timestamps(whisper, listener, name, beams):
    options = {"timestamps": False, "num_beams": beams, "max_new_tokens": 12}
    options["sequence_bias"] = [[[token], -50.0] for token in range(TEXT + 13, TEXT + 113)]  # as training would
    for samples in SOUNDS[:2]:
        ((*_, expected),) = oracle(whisper(name), samples, **options)
        result = listener(name).transcribe(samples, **PLAIN, **options)
        assert timed(result) == [(0, len(samples) / RATE, expected)]


def test_the_rules_hold_at_every_place_of_a_draft(whisper, listener):
    forger, seen = Forger(whispers.load(str(whisper("tiny"))).config.vocab_size), []

    def record(ids, scores):
        seen.append(tuple(ids[0, 1:].tolist()))
        return scores

    plain = listener().transcribe(SOUNDS[1], drafter="none", logits_processor=record, **PLAIN)
    forger.outputs = sorted(seen, key=len, reverse=True)
    result = listener().transcribe(SOUNDS[1], drafter=forger, block_size=8, trace=True, **PLAIN)
    assert timed(result) == timed(plain) == oracle(whisper("tiny"), SOUNDS[1])
    assert result.steps < plain.steps
    assert any(step.rejected for step in result.trace)


def test_the_language_is_that_of_transformers(whisper, listener):
    model = whispers.load(str(whisper("large-v3")))
    names = {token: name.strip("<|>") for name, token in model.generation_config.lang_to_id.items()}
    sounds = [sound(1, seed) * level for seed in range(4) for level in (1, 0.01)]
    expected = [names[model.detect_language(whispers.features(model, samples)).item()] for samples in sounds]
    results = listener("large-v3").transcribe(sounds, max_new_tokens=2, **PLAIN)
    assert [result.language for result in results] == expected
    assert listener("english").transcribe(sounds[0], max_new_tokens=2).language == "en"


@pytest.mark.parametrize("beams", [1, 2])
def test_the_numbers_behind_the_fallback_are_those_of_transformers(whisper, listener, monkeypatch, beams):
    model, seen = whispers.load(str(whisper("tiny"))), []

    def note(tokens, outputs, index, processors, *_):
        silence = next(each for each in processors if hasattr(each, "no_speech_prob"))
        seen.append((model._retrieve_avg_logprobs(outputs[index]["scores"], tokens, 0.0), silence.no_speech_prob[0]))
        return False, False

    monkeypatch.setattr(model, "_need_fallback", note)
    options = {"prompt": [9, 10], "num_beams": beams, "temperature": 0.0}
    oracle(whisper("tiny"), SOUNDS[1], logprob_threshold=-1.0, no_speech_threshold=0.6, **options)
    first = listener().transcribe(SOUNDS[1], **options).segments[0]
    assert (first.avg_logprob, first.no_speech_prob) == pytest.approx(tuple(map(float, seen[0])), rel=1e-3, abs=0)


def test_a_window_that_fails_a_test_is_sampled_without_being_encoded_again(counting):
    generator, encodings = counting
    encodings.clear()
    short, lenient = {"max_new_tokens": 2}, {"logprob_threshold": None, "compression_ratio_threshold": None}
    greedy = generator.transcribe(SOUNDS[1], temperature=0, logprob_threshold=0.0, **short)
    assert greedy.segments == generator.transcribe(SOUNDS[1], **lenient, **short).segments
    for strict in ({"logprob_threshold": 0.0}, {"compression_ratio_threshold": 0.01}):
        encodings.clear()
        results = generator.transcribe(SOUNDS[:2], "de", word_timestamps=True, num_beams=2, **lenient | strict, **short)
        assert all(result.steps >= len(FALLBACK) for result in results)  # the likeliest attempt may be the first
        assert any(result.segments[0].temperature for result in results)
        assert encodings == ["encoder"] * 2


def attempts(listener, **options):
    """The first segment, and how many attempts were made."""
    seen = []

    def record(ids, scores):
        seen.append(ids.shape[1])
        return scores

    options |= {"max_new_tokens": 6, "drafter": "none", "logits_processor": record, "no_speech_threshold": None}
    first = listener().transcribe(SOUNDS[0], "en", timestamps=False, **options).segments[0]
    return first, seen.count(seen[0])


def test_if_every_temperature_fails_the_likeliest_attempt_is_kept(listener):
    greedy, _ = attempts(listener, temperature=(0, 0), logprob_threshold=0.0)
    for strict in ({"logprob_threshold": 0.0}, {"logprob_threshold": None, "compression_ratio_threshold": 0.01}):
        kept, count = attempts(listener, temperature=(0, 20, 50), **strict)
        assert (kept.token_ids, kept.temperature, count) == (greedy.token_ids, 0, 3)


def test_a_loop_is_not_kept_for_being_likely(listener):
    def loop(ids, scores):
        scores[0, 9] += 30
        return scores

    options = {"temperature": (0, 100), "logprob_threshold": 0.0, "compression_ratio_threshold": 2.4}
    result = listener().transcribe(SOUNDS[0], "en", timestamps=False, logits_processor=loop, **options)
    assert result.segments[0].temperature == 100


def test_the_best_of_several_samples_is_kept(listener):
    found = [attempts(listener, temperature=3, seed=1, best_of=count, word_timestamps=True) for count in (1, 2, 8)]
    means = [first.avg_logprob for first, _ in found]
    assert [count for _, count in found] == [1, 2, 8]
    assert means[0] <= means[1] <= means[2] != means[0]
    assert attempts(listener, temperature=3, seed=1, best_of=8)[0].token_ids == found[2][0].token_ids


def test_samples_follow_the_seed_and_not_the_drafter(listener):
    def sample(seed, **options):
        return timed(listener().transcribe(SOUNDS[2], temperature=1.5, seed=seed, **options))

    assert sample(1, drafter="none") == sample(1, drafter="twin", block_size=4) != sample(2)


def test_silence(counting):
    generator, encodings = counting
    encodings.clear()
    quiet = np.zeros(10 * RATE, np.float32)
    result = generator.transcribe(quiet)
    assert (result.text, result.segments, result.duration, encodings) == ("", (), 10, [])
    assert generator.transcribe(quiet, **PLAIN).text
    for timestamps in (True, False):  # any chance of silence is now enough, if the text is doubtful too
        options = {"no_speech_threshold": 0.0, "temperature": 0, "timestamps": timestamps}
        assert not generator.transcribe(SOUNDS[1], logprob_threshold=0.0, **options).text
        assert generator.transcribe(SOUNDS[1], logprob_threshold=-50.0, **options).text


@pytest.mark.parametrize(("name", "role"), [("smaller", "encoder"), ("distilled", "project")])
def test_an_equal_encoder_runs_once(whisper_bundle, counting, name, role):
    generator, encodings = counting
    encodings.clear()
    generator.transcribe(SOUNDS[1], drafter=whisper_bundle(name), block_size=2, max_new_tokens=2, **PLAIN)
    assert encodings == ["encoder", role]


def test_a_shared_encoding_drafts_as_its_own_would(whisper, listener):
    plain = listener().transcribe(SOUNDS[2], drafter="none", **PLAIN)
    result = listener().transcribe(SOUNDS[2], drafter=whisper("tiny"), block_size=8, trace=True, **PLAIN)
    assert timed(result) == timed(plain)
    assert not any(step.rejected for step in result.trace)
    assert result.steps < plain.steps / 3


def test_a_prompt_as_text_and_one_that_is_too_long(listener, caplog):
    ids = [index % TEXT for index in range(100)]
    result = listener().transcribe(SOUNDS[1], prompt=" ".join(tiny.WORDS[index] for index in ids), **PLAIN)
    assert "only the last 31" in caplog.text
    assert timed(result) == timed(listener().transcribe(SOUNDS[1], prompt=ids[-31:], **PLAIN))


def test_hotwords_stay_in_front_of_the_earlier_text(listener):
    prompts = set()

    def record(ids, scores):
        prompts.add(tuple(ids[0, 1 : ids[0].tolist().index(TEXT + 1)].tolist()))
        return scores

    options = {"condition_on_prev_tokens": True, "logits_processor": record, "prompt": [20], "max_new_tokens": 20}
    listener().transcribe(SOUNDS[2], hotwords=" ".join(tiny.WORDS[9:11]), **options, **PLAIN)
    assert (9, 10, 20) in prompts
    assert {prompt[:2] for prompt in prompts} == {(9, 10)}
    assert max(map(len, prompts)) == 31


def test_a_target_prefix_starts_the_transcript(listener):
    start = " ".join(tiny.WORDS[10:13])
    assert listener().transcribe(SOUNDS[2], target_prefix=start, **PLAIN).text.count(start) == 1


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_lower_precisions_score_as_fp32_does(listener, precision):
    def first_scores(generator):
        seen = []
        generator.transcribe(SOUNDS[1], "de", logits_processor=lambda _, s: seen.append(s[0].copy()) or s, **PLAIN)
        return seen[0][np.isfinite(seen[0])]

    exact, quantised = first_scores(listener()), first_scores(listener("tiny", precision))
    assert 0 < np.abs(exact - quantised).max() < 0.2 * exact.std()
    options = {"word_timestamps": True, **PLAIN}
    plain = listener("tiny", precision).transcribe(SOUNDS[2], drafter="none", **options)
    assert any(segment.words for segment in plain.segments)


@pytest.mark.real
def test_whisper_tiny():
    samples = sound(33)
    with Generator("openai/whisper-tiny", "cpu", threads=1) as generator, torch.no_grad():
        result = generator.transcribe(samples, max_new_tokens=12, **PLAIN)
        assert timed(result) == oracle("openai/whisper-tiny", samples, max_new_tokens=12)
        assert generator.transcribe(np.random.default_rng(0).normal(0, 2e-4, 10 * RATE)).text == ""
