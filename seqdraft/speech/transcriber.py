"""One recording's way through the model, a window at a time."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from typing import Any

from seqdraft.errors import InputError, Option, OptionError
from seqdraft.runtime.search.base import Search
from seqdraft.speech.audio import open_recording
from seqdraft.speech.fallback import Prompt
from seqdraft.speech.languages import Language, differs, following, likeliest
from seqdraft.speech.passages import passages
from seqdraft.speech.recording import Recording, Samples
from seqdraft.speech.request import SpeechRequest
from seqdraft.speech.script import Script
from seqdraft.speech.segments import as_earlier_text
from seqdraft.speech.spectrogram import HOP, Spectrogram
from seqdraft.speech.transcript import Window
from seqdraft.speech.window import WindowDecoder

# Yields each window, and before a window the searches that it needs. Each search must finish before the generator is
# resumed.
Steps = Generator[Search | Window, None, None]


class Transcriber:
    def __init__(self, request: SpeechRequest, sound: Any, index: int, own: dict[str, Any]) -> None:
        """`own` has this recording's value for each of FOR_EACH."""
        self._request, self._sound, self.index, self._vocabulary = request, sound, index, request.vocabulary
        stated = request.language(own["language"])
        self._language = Language(stated) if stated else None  # the language of the latest window
        self._follows = not stated and not request.like_transformers  # the language may change
        self._prompt, self._forced = (
            request.prompt(own["prompt"]),
            request.tokens("target_prefix", own["target_prefix"]),
        )
        if len(self._forced) > (most := request.capacity - len(request.hotwords + self._prompt) - 8):
            problem = f" has {len(self._forced)} tokens, and a window has room for {most}. Shorten it, or use "
            raise OptionError(Option("target_prefix"), problem, Option("guess"), ".", limit=most)
        self._script = None if own["guess"] is None else Script(own["guess"], request)
        self._history, self._trusted, self._has_text = self._prompt, True, False
        self._history_language: str | None = None
        self._place = 0, 0  # the passage and its frame where work starts
        self._opened: Recording | InputError | None = None

    @property
    def recording(self) -> Recording:
        """The recording, which is read on first use."""
        if self._opened is None:
            try:
                self._opened = open_recording(self._sound, self.index, self._request.speech.sampling_rate)
            except InputError as error:
                self._opened = error
        if isinstance(self._opened, InputError):
            raise self._opened
        return self._opened

    def coroutines(self) -> list[Steps]:
        """The work on the recording, in order. The coroutines may run side by side."""
        self._passages = passages(self._request, self.recording)
        numbers = range(self._place[0], len(self._passages))
        return [self.run([number]) for number in numbers] if self._request.speech.batched else [self.run(numbers)]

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

    def resume_after(self, window: Window) -> None:
        """Start after a window from an earlier run."""
        self._place = window.passage, window.next_frame
        self._language = Language(window.language, window.language_probability or 0) if window.language else None
        self._remember(window)

    def _remember(self, window: Window) -> None:
        request, tokens = self._request, [tuple(segment.token_ids) for segment in window.segments]
        self._trusted, self._has_text = window.trusted, self._has_text or bool(tokens)
        if tokens and window.language != self._history_language:
            self._history, self._history_language = self._prompt, window.language
        for own in tokens:
            self._history = (self._history + as_earlier_text(own, self._vocabulary))[-request.max_prompt_tokens :]
        if self._script:
            self._script.follow(self._vocabulary.spoken(token for own in tokens for token in own))

    def _passage(self, number: int, passage: Samples) -> Iterator[Search | Window]:
        request, spectrogram = self._request, Spectrogram(passage, self._request.audio)
        frames = spectrogram.frames if request.pads else max(1, passage.samples // HOP)
        frame, language = self._place[1] if number == self._place[0] else 0, None

        def window(decoder: WindowDecoder, done: int) -> Window:
            over, attempt = done >= frames and number + 1 == len(self._passages), decoder.attempt
            spoken, duration = language or self._language, self.recording.seconds
            end = duration if over else decoder.seconds(decoder.frames_of_sound() // 2)
            return Window(
                segments=tuple(decoder.segments),
                language=spoken.code if spoken else None,
                language_probability=spoken.probability if spoken else None,
                passage=number,
                next_frame=done,
                reached=min(end, duration),
                duration=duration,
                lost=self.recording.lost,
                trusted=attempt is None or attempt.trusted,
                lossy=request.settings.acceptance.lossy,
                trace=tuple(attempt.trace if attempt else ()),
            )

        while frame < frames:
            if (decoder := WindowDecoder(request, spectrogram, frame)).audible:
                language = yield from self._language_of(decoder, language)
                yield from decoder.transcribe(self._prompt_for(decoder, language, number, frame), language.code)
                for start, part in decoder.other_language_parts() if self._follows else ():
                    if differs(found := (yield from part.languages()), language):
                        if start > frame:
                            decoder.stop_at(start)
                            yield window(decoder, start)
                        decoder, frame, language = part, start, likeliest(found)
                        yield from part.transcribe(self._prompt_for(part, language, number, frame), language.code)
                        part.done = part.frames_of_sound()
                        break
            frame += decoder.done
            yield window(decoder, frame)

    def _language_of(self, decoder: WindowDecoder, before: Language | None) -> Generator[Search, None, Language]:
        """`before` is the language of the passage's latest window. Passages get here in order, even when concurrent."""
        if self._language and not self._follows:
            return self._language
        found = yield from decoder.languages()
        if (known := before or self._language) is None:
            known = likeliest(found)
        elif self._follows and decoder.tells_language():
            known = following(found, known)
        if before is None or not self._request.speech.batched:
            self._language = known
        return known

    def _prompt_for(self, decoder: WindowDecoder, language: Language, number: int, frame: int) -> Prompt:
        request, vocabulary, speech = self._request, self._vocabulary, self._request.speech
        # Text in another language would draw the model into translating.
        goes_on = speech.condition_on_prev_tokens and self._trusted and language.code == self._history_language
        earlier = self._history if goes_on else self._prompt
        earlier = request.hotwords + earlier[max(0, len(request.hotwords + earlier) - request.max_prompt_tokens) :]
        tokens = (vocabulary.previous, *earlier) if earlier else ()
        tokens += vocabulary.opening(language.code, request.whisper_task, speech.timestamps)
        first = (number, frame) == (0, 0) if speech.batched else not self._has_text
        forced = (vocabulary.times.first,) * speech.timestamps + self._forced if self._forced and first else ()
        guide = self._script.ahead(decoder.seconds(0) if speech.timestamps else None) if self._script else ()
        return Prompt(tokens, forced, guide, self.index)
