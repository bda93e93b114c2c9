"""Decoding one window, at higher and higher temperatures until its text passes the tests."""

import hashlib
import zlib
from collections.abc import Generator
from statistics import fmean
from typing import NamedTuple

from seqdraft.runtime.ids import Ids
from seqdraft.runtime.result import Step
from seqdraft.runtime.row import Features, RowState
from seqdraft.runtime.search.base import Search
from seqdraft.runtime.search.choice import open_search
from seqdraft.runtime.search.sampling import noise_key
from seqdraft.runtime.settings.groups import Settings
from seqdraft.speech.request import SpeechRequest
from seqdraft.speech.searches import WindowBeams, WindowProcessors, WindowSearch

QUIET_PEAK = 0.01  # in a window this quiet, the no-speech probability decides alone, whatever the model writes
PROMPT_RESET_TEMPERATURE = 0.5  # text that was sampled at this temperature or above does not prompt the next window


class Prompt(NamedTuple):
    """All that a window's search starts from."""

    tokens: Ids
    forced: Ids  # the forced start of the text that follows the prompt's tokens
    guide: Ids  # the text that the drafter copies from
    recording: int  # the recording's index among the inputs


class Attempt(NamedTuple):
    tokens: Ids  # after the prompt, without the end token
    processed_logprobs: list[float]  # renormalised over the allowed tokens: see `WindowProcessors`
    logprobs: tuple[float, ...]
    trace: list[Step]
    temperature: float
    avg_logprob: float | None
    no_speech_prob: float
    compression_ratio: float
    silent: bool = False
    trusted: bool = True  # the attempt's text may prompt the next window


def decode_with_fallback(
    request: SpeechRequest, features: Features, prompt: Prompt, peak: float
) -> Generator[Search, None, Attempt]:
    """If no attempt passes or proves to be silence, the likeliest is kept. `peak` is the window's largest sample."""
    limits, made = request.speech, list[Attempt]()

    def loops(attempt: Attempt) -> bool:
        return _exceeds(attempt.compression_ratio, limits.compression_ratio_threshold)

    def merit(attempt: Attempt) -> tuple[bool, float]:
        # A repetition loop has a high log-probability, so it ranks last.
        return not loops(attempt), attempt.avg_logprob or 0

    for temperature, settings in request.attempts:
        first = len(made)
        for _ in range(limits.best_of if temperature else 1):
            made.append((yield from _attempt(request, features, prompt, temperature, settings, len(made))))
        best = max(made[first:], key=merit)
        unsure = _exceeds(limits.logprob_threshold, best.avg_logprob)
        silent = _exceeds(best.no_speech_prob, limits.no_speech_threshold) and (unsure or peak < QUIET_PEAK)
        if silent or not (unsure or loops(best)):
            best = best._replace(silent=silent)
            break
    else:
        best = max(made, key=merit)
    return best._replace(trusted=temperature < PROMPT_RESET_TEMPERATURE)


def _attempt(
    request: SpeechRequest, features: Features, prompt: Prompt, temperature: float, settings: Settings, count: int
) -> Generator[Search, None, Attempt]:
    settings, vocabulary = request.after(settings, prompt.tokens), request.vocabulary
    processors = WindowProcessors(
        settings,
        request.capacity,
        prompt.tokens,
        prompt.forced,
        request.shared,
        prompt.recording,
        vocabulary,
        needs_logprobs=request.needs_logprobs,
        no_speech_threshold=request.speech.no_speech_threshold,
    )
    opening = processors.initial_forced_tokens(request.drafters is not None)
    row = RowState(features, prompt.guide, opening, request.block_size is not None, processors)
    key = noise_key(request.seed, hashlib.sha256(features.values.data).digest(), count) if temperature else 0
    yield (search := open_search(row, settings, key, WindowSearch, WindowBeams))
    assert isinstance(search, WindowSearch | WindowBeams)
    output, logprobs, _ = search.hypotheses[0]
    begin, processed_logprobs = processors.begin, search.processed_logprobs()
    tokens = output[begin : len(output) - (output[-1] in processors.ends)]
    mean, text = fmean(processed_logprobs) if processed_logprobs else None, vocabulary.decode(tokens).strip().encode()
    ratio = len(text) / len(zlib.compress(text))
    no_speech = processors.no_speech
    return Attempt(tokens, processed_logprobs, logprobs[begin:], search.trace, temperature, mean, no_speech, ratio)


def _exceeds(high: float | None, low: float | None) -> bool:
    return high is not None and low is not None and high > low
