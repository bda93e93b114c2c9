"""One recording's way through the model, a window at a time."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from typing import Any

from seqdraft.errors import InputError, Option, OptionError
from seqdraft.runtime.search.base import Search
from seqdraft.speech.attempts import Prompt
from seqdraft.speech.audio import open_recording
from seqdraft.speech.hearing import Hearing
from seqdraft.speech.languages import Language, differs, following, likeliest
from seqdraft.speech.passages import passages
from seqdraft.speech.recording import Recording, Samples
from seqdraft.speech.request import SpeechRequest
from seqdraft.speech.script import Script
from seqdraft.speech.segments import as_earlier_text
from seqdraft.speech.spectrogram import HOP, Spectrogram
from seqdraft.speech.transcript import Window

# Each window, and before it the searches that it needs. One must be finished before going on.
Steps = Generator[Search | Window, None, None]


class Listener:
    def __init__(self, request: SpeechRequest, sound: Any, index: int, own: dict[str, Any]) -> None:
        """`own` has this recording's value for each of FOR_EACH."""
        self._request, self._sound, self.index, self._vocabulary = request, sound, index, request.vocabulary
        stated = request.language(own["language"])
        self._language = Language(stated) if stated else None  # the latest
        self._follows = not stated and not request.exact  # the language may change
        self._prompt, self._forced = (
            request.prompt(own["prompt"]),
            request.tokens("target_prefix", own["target_prefix"]),
        )
        if len(self._forced) > (most := request.capacity - len(request.hotwords + self._prompt) - 8):
            problem = f" has {len(self._forced)} tokens, and a window has room for {most}. Shorten it, or use "
            raise OptionError(Option("target_prefix"), problem, Option("guess"), ".", limit=most)
        self._script = None if own["guess"] is None else Script(own["guess"], request)
        self._history, self._trusted, self._heard = self._prompt, True, False
        self._history_language: str | None = None
        self._place = 0, 0  # the passage and its frame where work starts
        self._opened: Recording | InputError | None = None

    @property
    def recording(self) -> Recording:
        """It is read when this is first asked for."""
        if self._opened is None:
            try:
                self._opened = open_recording(self._sound, self.index, self._request.listening.sampling_rate)
            except InputError as error:
                self._opened = error
        if isinstance(self._opened, InputError):
            raise self._opened
        return self._opened

    def works(self) -> list[Steps]:
        """In the recording's order. They may run side by side."""
        self._passages = passages(self._request, self.recording)
        numbers = range(self._place[0], len(self._passages))
        return [self.run([number]) for number in numbers] if self._request.listening.batched else [self.run(numbers)]

    def close(self) -> None:
        if isinstance(self._opened, Recording):
            self._opened.close()

    def run(self, numbers: Iterable[int]) -> Steps:
        """Transcribe some of the passages, one after another."""
        steps = 0
        for number in numbers:
            for item in self._passage(number, self._passages[number]):
                if isinstance(item, Window):
                    self._remember(item)
                    yield replace(item, steps=steps)
                    steps = 0
                else:
                    yield item
                    steps += item.steps

    def pass_over(self, window: Window) -> None:
        """Start after a window from an earlier run."""
        self._place = window.passage, window.next_frame
        self._language = Language(window.language, window.language_probability or 0) if window.language else None
        self._remember(window)

    def _remember(self, window: Window) -> None:
        request, tokens = self._request, [tuple(segment.token_ids) for segment in window.segments]
        self._trusted, self._heard = window.trusted, self._heard or bool(tokens)
        if tokens and window.language != self._history_language:
            self._history, self._history_language = self._prompt, window.language
        for own in tokens:
            self._history = (self._history + as_earlier_text(own, self._vocabulary))[-request.most_earlier :]
        if self._script:
            self._script.follow(self._vocabulary.spoken(token for own in tokens for token in own))

    def _passage(self, number: int, passage: Samples) -> Iterator[Search | Window]:
        request, spectrogram = self._request, Spectrogram(passage, self._request.audio)
        # transformers also goes through the silence that a short recording is padded with.
        frames = (
            spectrogram.frames if request.exact and not request.listening.batched else max(1, passage.samples // HOP)
        )
        frame, language = self._place[1] if number == self._place[0] else 0, None

        def window(hearing: Hearing, done: int) -> Window:
            over, attempt = done >= frames and number + 1 == len(self._passages), hearing.attempt
            spoken, duration = language or self._language, self.recording.seconds
            return Window(
                segments=tuple(hearing.segments),
                language=spoken.code if spoken else None,
                language_probability=spoken.probability if spoken else None,
                passage=number,
                next_frame=done,
                reached=duration if over else min(hearing.seconds(hearing.sounded() // 2, ending=True), duration),
                duration=duration,
                lost=self.recording.lost,
                trusted=attempt is None or attempt.trusted,
                lossy=request.settings.acceptance.lossy,
                trace=tuple(attempt.trace if attempt else ()),
            )

        while frame < frames:
            if (hearing := Hearing(request, spectrogram, frame)).audible:
                language = yield from self._language_of(hearing, language)
                yield from hearing.transcribe(self._prompt_for(hearing, language, number, frame), language.code)
                for start, part in hearing.doubtful() if self._follows else ():
                    if differs(found := (yield from part.languages()), language):
                        if start > frame:
                            hearing.stop_at(start)
                            yield window(hearing, start)
                        hearing, frame, language = part, start, likeliest(found)
                        yield from part.transcribe(self._prompt_for(part, language, number, frame), language.code)
                        part.done = part.sounded()
                        break
            frame += hearing.done
            yield window(hearing, frame)

    def _language_of(self, hearing: Hearing, before: Language | None) -> Generator[Search, None, Language]:
        """`before` is that of the passage's latest window. Passages reach this in order, even side by side."""
        if self._language and not self._follows:
            return self._language
        found = yield from hearing.languages()
        if (known := before or self._language) is None:
            known = likeliest(found)
        elif self._follows and hearing.tells_language():
            known = following(found, known)
        if before is None or not self._request.listening.batched:
            self._language = known
        return known

    def _prompt_for(self, hearing: Hearing, language: Language, number: int, frame: int) -> Prompt:
        request, vocabulary, listening = self._request, self._vocabulary, self._request.listening
        # Text in another language would draw the model into translating.
        goes_on = listening.condition_on_prev_tokens and self._trusted and language.code == self._history_language
        earlier = self._history if goes_on else self._prompt
        earlier = request.hotwords + earlier[max(0, len(request.hotwords + earlier) - request.most_earlier) :]
        tokens = (vocabulary.previous, *earlier) if earlier else ()
        tokens += vocabulary.opening(language.code, request.whisper_task, listening.timestamps)
        first = (number, frame) == (0, 0) if listening.batched else not self._heard
        forced = (vocabulary.times.first,) * listening.timestamps + self._forced if self._forced and first else ()
        timed = listening.timestamps and not listening.vad_filter
        guide = self._script.ahead(hearing.seconds(0) if timed else None) if self._script else ()
        return Prompt(tokens, forced, guide, self.index)
