"""Dividing a recording into the passages that are transcribed. No window reaches from one into the next."""

import logging
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from seqdraft.errors import Option
from seqdraft.speech.recording import RATE, Excerpt, Recording, Samples
from seqdraft.speech.request import SpeechRequest
from seqdraft.speech.spectrogram import HOP, Spectrogram
from seqdraft.speech.voice import runs, voiced_spans

log = logging.getLogger("seqdraft")

# These lengths are in frames of 10 ms, and are the same as faster-whisper's.
# `vad_filter` drops silences longer than `MIN_SILENCE`, but keeps `SPEECH_PAD` of each at both ends.
MIN_SILENCE, SPEECH_PAD = 200, 40
MIN_PAUSE = 16  # the shortest pause to cut at
PAUSE_POWER = 10 ** (-25 / 10)  # the most power of a pause, relative to the loud parts around it


def passages(request: SpeechRequest, recording: Recording) -> list[Samples]:
    """The passages of a recording. There is always at least one, which may be empty."""
    found: list[Samples] = [*_clips(request, recording)] if request.clips else [recording]
    if request.speech.vad_filter:
        found = [part for each in found for part in _utterances(Spectrogram(each, request.audio))]
    if request.speech.batched:
        found = [Excerpt(each, *span) for each in found for span in _between_pauses(each, request.audio.frames)]
    return found


def _clips(request: SpeechRequest, recording: Recording) -> Iterator[Excerpt]:
    for clip in request.clips:
        if clip[0] >= recording.seconds:
            message = "%s has a clip from %g s, but the recording ends at %g s."
            log.warning(message, Option("clip_timestamps"), clip[0], recording.seconds)
        start, end = (round(min(time, recording.seconds) * RATE) for time in clip)
        yield Excerpt(recording, start, end)


def _utterances(spectrogram: Spectrogram) -> list[Excerpt]:
    """Make each utterance a passage. If they were joined, the model would write across the cuts and skip some."""
    whole = spectrogram.recording
    spans = voiced_spans(spectrogram.powers(), whole.samples // HOP, MIN_SILENCE)
    padded = [(max(0, (a - SPEECH_PAD) * HOP), min((b + SPEECH_PAD) * HOP, whole.samples)) for a, b in spans]
    return [Excerpt(whole, *span) for span in padded or [(0, 0)]]


def _between_pauses(whole: Samples, frames: int) -> Iterator[tuple[int, int]]:
    """Spans of at most a window. Every span costs the encoder the same, so each is as long as a pause allows."""
    start = 0
    while whole.samples - start > frames * HOP:
        power = whole.read(start, start + frames * HOP).reshape(frames, HOP).var(axis=1)
        half = frames // 2
        pauses = sliding_window_view(power[half:], MIN_PAUSE).mean(axis=1)
        first, last = runs(pauses <= max(PAUSE_POWER * np.quantile(power, 0.9), pauses.min()))[-1]
        end = start + (half + (first + last + MIN_PAUSE) // 2) * HOP
        yield start, end
        start = end
    yield start, whole.samples
