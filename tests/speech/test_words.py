from itertools import pairwise

import numpy as np
import pytest
import torch
from transformers.models.whisper.generation_whisper import _dynamic_time_warping, _median_filter

from seqdraft import OptionError
from seqdraft.speech.words import warp, words_of
from tests.speech import whispers
from tests.speech.whispers import PLAIN, TEXT, sound, timed


def entries(costs):
    rows, columns = _dynamic_time_warping(costs)
    return columns[np.diff(rows, prepend=-1) > 0]


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (7, 40), (30, 12)])
def test_the_path_is_that_of_transformers(shape):
    costs = np.random.default_rng(0).normal(size=shape)
    assert warp(costs).tolist() == entries(costs).tolist()


@pytest.mark.parametrize("name", ["tiny", "english", "smaller"])  # whose heads are all in its first layer
def test_words_follow_the_alignment_heads_of_transformers(whisper, listener, name):
    model, samples = whispers.load(str(whisper(name))), sound(1.4, 5)
    settings, options = model.generation_config, {"max_new_tokens": 8}
    options["suppress_tokens"] = range(TEXT, model.config.vocab_size)
    (segment,) = (
        listener(name).transcribe(samples, "en", timestamps=False, word_timestamps=True, **options, **PLAIN).segments
    )
    told = [settings.lang_to_id["<|en|>"], settings.task_to_id["transcribe"]] if settings.is_multilingual else []
    opening = [settings.decoder_start_token_id, *told, settings.no_timestamps_token_id]
    with torch.no_grad():
        read = torch.tensor([[*opening, *segment.token_ids, TEXT]])
        layers = model(
            whispers.features(model, samples), decoder_input_ids=read, output_attentions=True
        ).cross_attentions
    shares = torch.stack([layers[layer][0, head, :, :70] for layer, head in settings.alignment_heads])
    shares = shares / shares.sum(-1, keepdim=True)
    shares = (shares - shares.mean(1, keepdim=True)) / shares.std(1, keepdim=True, unbiased=False)
    times = entries(-_median_filter(shares[None], 7)[0].mean(0)[len(opening) - 1 : -1].numpy()) * 0.02
    assert len(set(times)) > 2
    assert [time for word in segment.words for time in (word.start, word.end)] == pytest.approx(
        np.ravel(list(pairwise(times)))
    )


def test_words_make_up_their_segments_and_change_nothing(listener):
    sounds = [sound(5.3, 2), sound(3, 3)]
    for options in ({}, {"num_beams": 2}):
        results = listener().transcribe(sounds, word_timestamps=True, **options, **PLAIN)
        assert list(map(timed, results)) == list(map(timed, listener().transcribe(sounds, **options, **PLAIN)))
        assert [s.words[0].start for s in results[1].segments if s.words] == [
            s.words[0].start
            for s in listener().transcribe(sounds[1], word_timestamps=True, **options, **PLAIN).segments
            if s.words
        ]
        for segment in (segment for result in results for segment in result.segments):
            times = [segment.start, *(time for word in segment.words for time in (word.start, word.end)), segment.end]
            assert times == sorted(times)
            assert "".join(word.text for word in segment.words) == segment.text
            assert all(0 < word.probability <= 1.0001 for word in segment.words)


@pytest.mark.parametrize(
    ("language", "pieces", "words"),
    [
        ("en", ' She| said|,| "|don|\'t|."| (|Real|ly|)', ' She| said,| "don\'t."| (Really)'),
        ("es", " ¿|Qu|é|?| 3|.|5", " ¿Qué?| 3.5"),
        ("zh", "你好|，|「|世|界|」|。", "你好，|「世|界」。"),
    ],
)
def test_tokens_are_grouped_with_their_punctuation(language, pieces, words):
    parts = [
        part for piece in pieces.split("|") for part in ([piece.encode()] if piece != "世" else [b"\xe4\xb8", b"\x96"])
    ]

    def decode(ids):
        return b"".join(parts[index] for index in ids).decode(errors="replace")

    tokens = [(index, 0.0) for index in range(len(parts))]
    found = words_of(tokens, np.arange(len(parts) + 1), decode, language, float)
    assert "|".join(word.text for word in found) == words


def test_a_teachers_alignment_heads_are_not_used(listener):
    with pytest.raises(OptionError, match="alignment_heads"):
        listener("distilled").transcribe(sound(1), word_timestamps=True)
