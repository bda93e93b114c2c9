"""Recordings that change language."""

import numpy as np
import pytest
import torch

from seqdraft.speech.languages import Language, following
from tests.speech import whispers
from tests.speech.whispers import FIRST_TIME, PLAIN, RATE, TEXT, sound, writing

GERMAN, SPANISH = sound(2, 0), 0.05 * sound(2, 1)  # to the tiny model
OPTIONS = {"temperature": 0, "no_speech_threshold": 1, "drafter": "none"}


@pytest.mark.parametrize("batched", [False, True])
def test_each_window_is_in_its_own_language(listener, batched):
    samples = np.concatenate([GERMAN, SPANISH, SPANISH])
    options = {"logits_processor": writing(FIRST_TIME, 9, FIRST_TIME + 100), "batched": batched}
    result = listener().transcribe(samples, **options, **OPTIONS)
    assert (result.language, result.segments[0].language, result.segments[-1].language) == ("de", "de", "es")
    for fixed in (PLAIN, OPTIONS | {"language": "de"}):
        assert {each.language for each in listener().transcribe(samples, **options, **fixed).segments} == {"de"}


def test_text_in_one_language_does_not_prompt_another(listener):
    prompts = {}

    def record(ids, scores):
        start = (read := ids[0].tolist()).index(TEXT + 1)
        prompts.setdefault(read[start + 1], []).append(start)
        return writing(FIRST_TIME, 9, FIRST_TIME + 100)(ids[:, start:], scores)

    samples = np.concatenate([GERMAN, SPANISH, SPANISH])
    listener().transcribe(samples, condition_on_prev_tokens=True, logits_processor=record, **OPTIONS)
    assert prompts[TEXT + 5][0] == 0 < prompts[TEXT + 5][-1]


def test_a_voice_that_the_model_passes_over_is_tried_as_another_language(listener):
    samples = np.concatenate([GERMAN[: round(1.4 * RATE)], SPANISH[: round(0.6 * RATE)]])
    options = {"logits_processor": writing(FIRST_TIME, 9, FIRST_TIME + 70), **OPTIONS}
    first, second = listener().transcribe(samples, **options).segments
    assert (first.language, second.language) == ("de", "es")
    assert first.end <= 1.4 <= second.start < second.end <= 2
    assert len(listener().transcribe(samples, "de", **options).segments) == 1


def test_the_probability_is_among_the_languages(whisper, listener):
    model, samples = whispers.load(str(whisper("tiny"))), sound(2, 2)
    start = torch.tensor([[TEXT + 1]])
    logits = model(whispers.features(model, samples), decoder_input_ids=start).logits[0, 0, TEXT + 2 : TEXT + 7]
    result = listener().transcribe(samples, max_new_tokens=2, **PLAIN)
    assert result.language_probability == pytest.approx(logits.softmax(0).max().item(), abs=1e-3)


@pytest.mark.parametrize(("before", "urdu", "code"), [(0.9, 0.7, "hi"), (0.9, 0.99, "ur"), (0.3, 0.7, "ur")])
def test_a_language_that_was_sure_gives_way_only_to_a_clear_one(before, urdu, code):
    assert following({"hi": 1 - urdu, "ur": urdu}, Language("hi", before)).code == code
