"""Whisper's special tokens, whose ids differ between checkpoints, and the prompts that are made of them."""

import difflib
import re
from collections.abc import Iterable

from seqdraft.bundle.manifest import Manifest
from seqdraft.errors import Option, OptionError
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.processors.timestamps import Timestamps
from seqdraft.runtime.settings.options import as_tuple
from seqdraft.runtime.text.tokenizer import Text

TICK = 0.02  # seconds from one time token to the next, and from one of the encoder's positions to the next
TASKS = ("transcribe", "translate")
TIME = re.compile(r"<\|\d+\.\d+\|>")


class Vocabulary:
    def __init__(self, manifest: Manifest, text: Text, like_transformers: bool = False) -> None:
        """Tokens that fine-tuning added come after the timestamps.

        With `like_transformers`, the timestamp rules treat added tokens as timestamps, as transformers does. They are
        still part of the text.
        """
        self._exact = like_transformers
        self._text, settings = text, manifest.generation
        self.start: int = settings["decoder_start_token_id"]
        self.previous: int = settings["prev_sot_token_id"]
        self.no_timestamps: int = settings["no_timestamps_token_id"]
        self.no_speech = self.no_timestamps - 1
        end = settings["eos_token_id"]
        self.end = min(as_tuple(end if isinstance(end, int) else tuple(end)))
        self.times = Timestamps(self.end, self.no_timestamps + 1, settings.get("max_initial_timestamp_index"))
        assert manifest.architecture.audio is not None
        added = self.times.first + manifest.architecture.audio.positions + 1
        if not like_transformers and any(map(self.is_text, range(added, manifest.architecture.decoder.vocab_size))):
            self.times = self.times._replace(end=added)
        self._forced: list[int] = settings.get("forced_prompt", [])
        self._tasks: dict[str, int] = settings.get("task_to_id", {})
        self._names = manifest.text.languages  # codes, and then names
        self.codes = {token: name for name, token in reversed(self._names.items())}  # empty for an English-only model

    def language(self, name: object) -> str | None:
        """The code for a code or an English name. None means that it is to be detected."""
        plain = name.strip().lower().removeprefix("<|").removesuffix("|>") if isinstance(name, str) else name
        if not self.codes:
            if plain not in (None, "auto", "en", "english"):
                raise OptionError(Option("language", name), " needs a multilingual model. This one has only English.")
            return "en"
        if plain in (None, "auto"):
            return None
        if not isinstance(plain, str) or plain not in self._names:
            close = difflib.get_close_matches(str(plain), self._names, 1, 0.7) or [str(plain)[:2]]
            hint = f"Did you mean {close[0]}?" if close[0] in self._names else "Give a code or a name, as de or German."
            raise OptionError(Option("language", name), f" is not a language of this model. {hint}")
        return self.codes[self._names[plain]]

    def forced(self) -> tuple[str | None, str | None]:
        """The language and the task in the checkpoint's `forced_decoder_ids`."""
        tasks = {token: name for name, token in self._tasks.items()}
        for token in set(self._forced) - {*self.codes, *tasks, self.no_timestamps}:
            problem = f"The checkpoint's forced_decoder_ids has the token {token}, which is no language or task. Pass "
            raise OptionError(problem, Option("language"), " or ", Option("task"), " to set those ids aside.")
        language, task = (next(filter(None, map(names.get, self._forced)), None) for names in (self.codes, tasks))
        return language, task

    def check_task(self, task: object) -> None:
        if task not in TASKS:
            raise OptionError(Option("task"), f" must be transcribe or translate, not {task!r}.")
        if task == "translate" and not self.codes:
            raise OptionError(Option("task", task), " needs a multilingual model. This one has only English.")

    def opening(self, language: str, task: str, timestamps: bool) -> Ids:
        """The part of a prompt that follows any earlier text."""
        told = (self._names[language], self._tasks[task]) if self.codes else ()
        return (self.start, *told, *[self.no_timestamps] * (not timestamps))

    def encode(self, text: str) -> Ids:
        """A text's tokens as the model would write them, after a space.

        Text that spells a special token is left out.
        """
        return self.spoken(self._text.encode(f" {text.strip()}", 1 << 30, target=True)[0]) if text.strip() else ()

    def is_text(self, token: int) -> bool:
        if token < self.times.first:
            return token < self.end
        return bool(text := self._text.decode([token])) and not TIME.fullmatch(text.strip())

    def tick(self, token: int) -> int:
        """A timestamp token's ticks into its window. The result is negative for any other token."""
        return token - self.times.first if self._exact or not self.is_text(token) else -1

    def spoken(self, tokens: Iterable[int]) -> Ids:
        return tuple(filter(self.is_text, tokens))

    def decode(self, tokens: Iterable[int]) -> str:
        return self._text.decode(self.spoken(tokens))
