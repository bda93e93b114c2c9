"""One window of audio on its way to segments."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from statistics import fmean
from typing import Any

import numpy as np

from seqdraft.runtime.model.alignment import attention_scores
from seqdraft.runtime.processors.logits import LogitsProcessors
from seqdraft.runtime.row import Features, RowState
from seqdraft.runtime.search.base import Search
from seqdraft.speech.fallback import Attempt, Prompt, decode_with_fallback
from seqdraft.speech.languages import language_probabilities
from seqdraft.speech.recording import Excerpt
from seqdraft.speech.request import SpeechRequest
from seqdraft.speech.searches import Probe
from seqdraft.speech.segments import MAX_EDGE_SILENCE, SegmentSpan, cut, fitted
from seqdraft.speech.spectrogram import FRAME, HOP, Spectrogram
from seqdraft.speech.transcript import Segment
from seqdraft.speech.vocabulary import TICK
from seqdraft.speech.voice import is_steady, runs, voiced_spans
from seqdraft.speech.words import token_ticks, words_of

# Whisper hallucinates words in silence, with high confidence. So it is not run on a window whose peak is below three
# steps of 16-bit audio, nor on steady noise.
INAUDIBLE = 1e-4
LOW_LOGPROB = -0.6  # the mean log-probability below which a segment may be the model's guess at another language
ONE_LANGUAGE = 0.8  # a window whose likeliest language has a lower probability may hold two languages
MIN_VOICED_SHARE = 0.07  # a voice must fill this share of a window for its language to be detected


class WindowDecoder:
    def __init__(self, request: SpeechRequest, spectrogram: Spectrogram, start: int) -> None:
        """`start` is the window's first frame."""
        self._request, self._spectrogram, self.start = request, spectrogram, start
        self.done = self._frames = min(request.audio.frames, spectrogram.frames - start)
        self._ticks = max(1, min(self._frames, spectrogram.recording.samples // HOP - start) // 2)  # ticks of sound
        self._peak = spectrogram.peak(start)
        self.audible = start * HOP < spectrogram.recording.samples or (request.pads and start > 0)
        if self.audible and request.speech.no_speech_threshold is not None:
            self.audible = self._peak >= INAUDIBLE and not is_steady(spectrogram.power(start)[: 2 * self._ticks])
        self.attempt: Attempt | None = None
        self.segments: list[Segment] = []
        self._spans: list[SegmentSpan] = []  # one for each segment, with the model's times
        self._mixed = False

    @cached_property
    def _features(self) -> Features:
        return self._spectrogram.window(self.start)

    @cached_property
    def _voiced(self) -> list[tuple[int, int]]:
        """The spans that have a voice, in ticks."""
        spans = voiced_spans([self._spectrogram.power(self.start)], 2 * self._ticks, 2 * MAX_EDGE_SILENCE)
        return [(start // 2, end // 2) for start, end in spans]

    def tells_language(self, start: int = 0, end: int | None = None) -> bool:
        """Whether there is enough voice between two ticks to detect the language."""
        return self._voice_in(start, end or self._ticks) >= MIN_VOICED_SHARE * self._request.audio.positions

    def languages(self) -> Generator[Search, None, dict[str, float]]:
        read = partial(language_probabilities, self._request.vocabulary.codes)
        found: dict[str, float] = yield from self._probe(read)
        self._mixed = max(found.values()) < ONE_LANGUAGE
        return found

    def transcribe(self, prompt: Prompt, language: str) -> Generator[Search, None, None]:
        """Set `attempt`, `segments`, and the frames that are `done`."""
        request = self._request
        self.attempt = attempt = yield from decode_with_fallback(request, self._features, prompt, self._peak)
        if attempt.silent or not attempt.tokens:
            return
        self._spans, self.done = cut(attempt.tokens, request.vocabulary, self._frames)
        if request.speech.batched:
            self.attempt = attempt = yield from self._finish(prompt, attempt)
        spans = self._spans
        if not request.like_transformers:
            spans = [fitted(span, self._voiced, self._ticks) for span in spans]
        elif request.speech.vad_filter:  # a time past the sound would lie in a pause that was left out
            spans = [fitted(span, [], self._ticks) for span in spans]
        elif not request.speech.timestamps:
            spans = [span._replace(end=min(span.end, self._ticks)) for span in spans]
        self.segments = [self._segment(attempt, span, language) for span in spans]
        if request.speech.word_timestamps:
            self.segments = yield from self._with_words(attempt, spans, language)

    def other_language_parts(self) -> Iterator[tuple[int, "WindowDecoder"]]:
        """The parts that may be in another language than the rest: each one's first frame, and a window on it."""
        whole, last_tick = self._spectrogram.recording, min(self._ticks, self.done // 2)
        parts = self._skipped_or_unlikely()
        # The part is the whole window, whose language is known.
        if parts and parts[0][0] == 0 and parts[0][1] >= last_tick:
            seams = [span.end for span in self._spans if 0 < span.end < last_tick]
            middle = min(seams, key=lambda tick: abs(2 * tick - last_tick), default=last_tick // 2)
            parts = [(0, middle), (middle, last_tick)] if self._mixed else []
        for start, end in (part for part in parts if self.tells_language(*part)):
            first = self.start + 2 * start
            # A part at the window's end may go on after it.
            last = first + self._request.audio.frames if end >= last_tick else self.start + 2 * end
            part = Excerpt(whole, first * HOP, min(last * HOP, whole.samples))
            yield first, WindowDecoder(self._request, Spectrogram(part, self._request.audio), 0)

    def stop_at(self, frame: int) -> None:
        """Drop the segments that start at or after one of the passage's frames."""
        self.done = frame - self.start
        self.segments = [
            each for each, span in zip(self.segments, self._spans, strict=True) if 2 * span.start < self.done
        ]

    def frames_of_sound(self) -> int:
        """The frames that are done, less any padding."""
        return min(self.done, 2 * self._ticks)

    def seconds(self, ticks: float) -> float:
        """From a time in the window to one in the recording."""
        return round(self._spectrogram.recording.original(self.start * FRAME + ticks * TICK), 3)

    def _finish(self, prompt: Prompt, attempt: Attempt) -> Generator[Search, None, Attempt]:
        """Make the model write the last segment of a passage that was cut at a pause.

        The model leaves a segment near the window's edge for the next window, in case the speech goes on. At a pause it
        does not go on, and finishing here saves a run of the encoder.
        """
        request = self._request
        if self._voice_in(self.done // 2, self._ticks) and attempt.temperature == 0:
            kept = self._spans[-1].tokens.stop
            longer = yield from decode_with_fallback(
                request, self._features, prompt._replace(forced=attempt.tokens[:kept]), self._peak
            )
            spans, done = cut(longer.tokens, request.vocabulary, self._frames)
            if not longer.silent and done > self.done:
                processed_logprobs = attempt.processed_logprobs[:kept] + longer.processed_logprobs[kept:]
                mean = fmean(processed_logprobs) if processed_logprobs else None
                attempt = longer._replace(processed_logprobs=processed_logprobs, avg_logprob=mean)
                self._spans, self.done = spans, done
        if not self._voice_in(self.done // 2, self._ticks):
            self.done = self._frames
        return attempt

    def _skipped_or_unlikely(self) -> list[tuple[int, int]]:
        """The ticks that the model skipped or was unsure of, which is how it treats a second language."""
        if self.attempt is None or not self._spans:
            return []
        unsure, processed_logprobs = np.ones(self.done // 2, bool), self.attempt.processed_logprobs
        for span in self._spans:
            unsure[span.start : span.end] = (
                bool(processed_logprobs) and fmean(processed_logprobs[span.tokens]) < LOW_LOGPROB
            )
        return [(start, end) for start, end in runs(unsure)]

    def _voice_in(self, start: int, end: int) -> int:
        return sum(max(0, min(last, end) - max(first, start)) for first, last in self._voiced)

    def _segment(self, attempt: Attempt, span: SegmentSpan, language: str) -> Segment:
        return Segment(
            start=self.seconds(span.start),
            end=self.seconds(span.end),
            text=self._request.vocabulary.decode(attempt.tokens[span.tokens]),
            token_ids=list(attempt.tokens[span.tokens]),
            language=language,
            logprobs=list(attempt.logprobs[span.tokens]) if self._request.settings.report.logprobs else None,
            temperature=attempt.temperature,
            avg_logprob=attempt.avg_logprob,
            no_speech_prob=attempt.no_speech_prob,
            compression_ratio=attempt.compression_ratio,
        )

    def _with_words(
        self, attempt: Attempt, spans: Sequence[SegmentSpan], language: str
    ) -> Generator[Search, None, list[Segment]]:
        """Add word times.

        The text is run again, with no timestamps or prompt, to get the alignment heads' attention.
        """
        vocabulary, task = self._request.vocabulary, self._request.whisper_task
        opening = vocabulary.opening(language, task, timestamps=False)
        read = (*opening, *vocabulary.spoken(attempt.tokens[: spans[-1].tokens.stop]), vocabulary.end)
        scores = yield from self._probe(partial(attention_scores, tokens=read))
        ticks, timed = token_ticks(scores[..., : self._ticks], len(opening)), []
        for span, segment in zip(spans, self.segments, strict=True):
            pairs = zip(attempt.tokens[span.tokens], attempt.processed_logprobs[span.tokens], strict=True)
            spoken = [pair for pair in pairs if vocabulary.is_text(pair[0])]
            own, ticks = ticks[: len(spoken) + 1].clip(span.start, span.end), ticks[len(spoken) :]
            words = words_of(spoken, own, vocabulary.decode, "en" if task == "translate" else language, self.seconds)
            timed.append(replace(segment, words=tuple(words)))
        return timed

    def _probe(self, look: Any) -> Generator[Search, None, Any]:
        processors = LogitsProcessors(self._request.settings, self._request.capacity, ())
        yield (probe := Probe(RowState(self._features, (), (), True, processors), look))
        return probe.found
