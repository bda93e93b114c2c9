"""One recording's way through the model, a window at a time."""

import hashlib
import zlib
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from seqdraft.errors import Option, OptionError
from seqdraft.runtime.model.alignment import attention_scores
from seqdraft.runtime.model.decoder import Verdict
from seqdraft.runtime.row import Features, Row
from seqdraft.runtime.search import Step
from seqdraft.runtime.search.base import Search
from seqdraft.runtime.search.choice import open_search
from seqdraft.runtime.search.rules import Ids, Rules
from seqdraft.runtime.search.sampling import noise_key
from seqdraft.speech.audio import open_recording
from seqdraft.speech.options import Transcribing
from seqdraft.speech.script import Script
from seqdraft.speech.searches import Probe, WindowBeams, WindowRules, WindowSearch
from seqdraft.speech.segments import Stretch, as_earlier_text, cut
from seqdraft.speech.spectrogram import FRAME, HOP, Spectrogram
from seqdraft.speech.transcript import Segment, Window
from seqdraft.speech.vocabulary import TICK
from seqdraft.speech.voice import Timeline, only_voice
from seqdraft.speech.words import token_ticks, words_of

# Whisper finds words in silence, and is sure of them. So the silence test also looks at a window's largest sample.
INAUDIBLE = 1e-4  # three steps of 16-bit audio: the model is not asked
FAINT = 0.01  # its word is taken that nobody speaks, however sure it is of its text
TRUSTED = 0.5  # the temperature from which a window's text does not prompt the next


class Attempt(NamedTuple):
    tokens: Ids  # after the prompt, without the end token
    weights: list[float]  # see WindowRules
    logprobs: tuple[float, ...]
    trace: list[Step]
    marks: dict[str, Any]  # the fields of a segment that describe its window
    silent: bool


class Listener:
    def __init__(self, plan: Transcribing, sound: Any, index: int, own: dict[str, Any]) -> None:
        """`own` has this recording's value for each of FOR_EACH."""
        self._plan, self._sound, self.index, self._vocabulary = plan, sound, index, plan.vocabulary
        stated = own["language"] or plan.session.bundle.manifest.generation.get("language")
        self._language, self._prompt = plan.vocabulary.language(stated), plan.prompt(own["prompt"])
        self._forced = plan.tokens("target_prefix", own["target_prefix"])
        if len(self._forced) > (most := plan.capacity - len(self._prompt) - 8):
            problem = f" has {len(self._forced)} tokens, and a window has room for {most}. Shorten it, or use "
            raise OptionError(Option("target_prefix"), problem, Option("guess"), ".", limit=most)
        self._script = None if own["guess"] is None else Script(own["guess"], plan)
        self._history, self._trusted, self._frame, self._steps = self._prompt, True, 0, 0
        self._timeline = Timeline()
        self._heard = False

    def run(self) -> Generator[Search | Window, None, None]:
        """Yield each window, and before it the searches that it needs. One must be finished before going on."""
        plan = self._plan
        with ExitStack() as stack:
            recording = stack.enter_context(closing(open_recording(self._sound, self.index)))
            self._duration = recording.seconds
            if plan.listening.vad_filter:
                recording, self._timeline = only_voice(Spectrogram(recording, plan.audio))
                stack.callback(recording.close)
            spectrogram = Spectrogram(recording, plan.audio)
            while self._frame < spectrogram.frames:
                window = yield from self._window(spectrogram)
                self.pass_over(window)
                yield window

    def pass_over(self, window: Window) -> None:
        """Go on from the end of a window, which may be from an earlier run."""
        self._frame, self._trusted, self._language = window.next_frame, window.trusted, window.language
        for tokens in (tuple(segment.token_ids) for segment in window.segments):
            self._history += as_earlier_text(tokens, self._vocabulary.times.first)
            self._history, self._heard = self._history[-self._plan.most_earlier :], True
        if self._script:
            self._script.follow(self._vocabulary.spoken(_tokens(window)))

    def _window(self, spectrogram: Spectrogram) -> Generator[Search, None, Window]:
        plan, start, recording = self._plan, self._frame, spectrogram.recording
        done = frames = min(plan.audio.frames, spectrogram.frames - start)
        peak, self._steps, attempt = spectrogram.peak(start), 0, None
        segments: list[Segment] = []
        if recording.samples and (peak >= INAUDIBLE or plan.listening.no_speech_threshold is None):
            features = spectrogram.window(start)
            if self._language is None:
                self._language = yield from self._probe(features, self._detect)
            attempt = yield from self._decode(features, self._language, peak)
            if not attempt.silent:
                spans, done = cut(attempt.tokens, self._vocabulary.times.first, frames)
                heard = max(1, min(frames, recording.samples // HOP - start) // 2)
                if not plan.listening.timestamps:
                    spans = [span._replace(end=min(span.end, heard)) for span in spans]
                segments = [self._segment(attempt, span) for span in spans if attempt.tokens]
                if plan.listening.word_timestamps and segments:
                    segments = yield from self._with_words(features, attempt, spans, segments, heard)
        over = start + done >= spectrogram.frames
        return Window(
            segments=tuple(segments),
            language=self._language,
            next_frame=start + done,
            reached=self._duration if over else min(self._seconds(done // 2), self._duration),
            duration=self._duration,
            steps=self._steps,
            trusted=attempt is None or attempt.marks["temperature"] < TRUSTED,
            lossy=plan.settings.acceptance.lossy,
            trace=tuple(attempt.trace if attempt else ()),
        )

    def _decode(self, features: Features, language: str, peak: float) -> Generator[Search, None, Attempt]:
        """Try each temperature, until the text passes the tests or proves to be silence."""
        plan, vocabulary, tests = self._plan, self._vocabulary, self._plan.listening
        earlier = self._history if tests.condition_on_prev_tokens and self._trusted else self._prompt
        prompt = (vocabulary.previous, *earlier) if earlier else ()
        prompt += vocabulary.opening(language, tests.task, tests.timestamps)
        forced = (vocabulary.times.first,) * tests.timestamps + self._forced if self._forced and not self._heard else ()
        timed = tests.timestamps and not tests.vad_filter
        guide = self._script.ahead(self._frame * FRAME if timed else None) if self._script else ()
        needs = {"weighs": tests.word_timestamps or (len(plan.attempts) > 1 and tests.logprob_threshold is not None)}
        for count, (temperature, settings) in enumerate(plan.attempts):
            settings, doubt = plan.after(settings, prompt), tests.no_speech_threshold
            rules = WindowRules(
                settings, plan.capacity, prompt, forced, plan.shared, self.index, vocabulary, doubt=doubt, **needs
            )
            row = Row(features, guide, rules.opening(plan.planner is not None), plan.block_size is not None, rules)
            key = (
                noise_key(plan.seed, tuple(hashlib.sha256(features.values.data).digest()), count) if temperature else 0
            )
            yield (search := open_search(row, settings, key, WindowSearch, WindowBeams))
            assert isinstance(search, WindowSearch | WindowBeams)
            self._steps += search.steps
            output, logprobs, _ = search.hypotheses[0]
            tokens, weights = output[rules.begin : len(output) - (output[-1] in rules.ends)], search.weights()
            mean, text = fmean(weights) if weights else None, vocabulary.decode(tokens).strip().encode()
            ratio = len(text) / len(zlib.compress(text))
            unsure = _beyond(tests.logprob_threshold, mean)
            silent = _beyond(rules.no_speech, doubt) and (unsure or peak < FAINT)
            if silent or not (unsure or _beyond(ratio, tests.compression_ratio_threshold)):
                break
        marks = {"temperature": temperature, "avg_logprob": mean}
        marks |= {"no_speech_prob": rules.no_speech, "compression_ratio": ratio}
        return Attempt(tokens, weights, logprobs[rules.begin :], search.trace, marks, silent)

    def _segment(self, attempt: Attempt, span: Stretch) -> Segment:
        return Segment(
            start=self._seconds(span.start),
            end=self._seconds(span.end, ending=span.end > span.start),
            text=self._vocabulary.decode(attempt.tokens[span.tokens]),
            token_ids=list(attempt.tokens[span.tokens]),
            logprobs=list(attempt.logprobs[span.tokens]) if self._plan.settings.report.logprobs else None,
            **attempt.marks,
        )

    def _with_words(
        self, features: Features, attempt: Attempt, spans: list[Stretch], segments: list[Segment], heard: int
    ) -> Generator[Search, None, list[Segment]]:
        """The text is read once more, without times or earlier text, to see where the alignment heads look."""
        vocabulary, language = self._vocabulary, self._language or "en"
        opening = vocabulary.opening(language, self._plan.listening.task, timestamps=False)
        text = vocabulary.spoken(attempt.tokens[: spans[-1].tokens.stop])
        read = (*opening, *text, vocabulary.end)
        scores = yield from self._probe(features, partial(attention_scores, tokens=read))
        ticks, timed = token_ticks(scores[..., :heard], len(opening)), []
        for span, segment in zip(spans, segments, strict=True):
            pairs = zip(attempt.tokens[span.tokens], attempt.weights[span.tokens], strict=True)
            spoken = [pair for pair in pairs if pair[0] < vocabulary.end]
            own, ticks = ticks[: len(spoken) + 1].clip(span.start, span.end), ticks[len(spoken) :]
            written = "en" if self._plan.listening.task == "translate" else language
            timed.append(
                replace(segment, words=tuple(words_of(spoken, own, vocabulary.decode, written, self._seconds)))
            )
        return timed

    def _probe(self, features: Features, look: Any) -> Generator[Search, None, Any]:
        yield (probe := Probe(Row(features, (), (), True, Rules(self._plan.settings, self._plan.capacity, ())), look))
        self._steps += probe.steps
        return probe.found

    def _detect(self, verdict: Verdict) -> str:
        codes, logits = self._vocabulary.codes, verdict.logits(0)
        return codes[max(sorted(codes), key=logits.__getitem__)]

    def _seconds(self, ticks: float, ending: bool = False) -> float:
        """From a time in the present window to one in the recording."""
        return round(self._timeline.original(self._frame * FRAME + ticks * TICK, ending), 3)


def _tokens(window: Window) -> Iterator[int]:
    return (token for segment in window.segments for token in segment.token_ids)


def _beyond(high: float | None, low: float | None) -> bool:
    return high is not None and low is not None and high > low
