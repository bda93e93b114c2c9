"""Whisper's special tokens, whose ids differ between checkpoints, and the prompts that are made of them."""

import difflib
from collections.abc import Iterable

from seqdraft.bundle.manifest import Manifest
from seqdraft.errors import Option, OptionError
from seqdraft.runtime.request.options import as_tuple
from seqdraft.runtime.request.tokenizer import Text
from seqdraft.runtime.search.rules import Ids
from seqdraft.runtime.search.timestamps import Timestamps

TICK = 0.02  # seconds from one time token to the next, and from one of the encoder's positions to the next
TASKS = ("transcribe", "translate")


class Vocabulary:
    def __init__(self, manifest: Manifest, text: Text) -> None:
        self._text, settings = text, manifest.generation
        self.start: int = settings["decoder_start_token_id"]
        self.previous: int = settings["prev_sot_token_id"]
        self.no_timestamps: int = settings["no_timestamps_token_id"]
        self.no_speech = self.no_timestamps - 1
        end = settings["eos_token_id"]
        self.end = min(as_tuple(end if isinstance(end, int) else tuple(end)))
        self.times = Timestamps(self.end, self.no_timestamps + 1, settings.get("max_initial_timestamp_index"))
        self._tasks: dict[str, int] = settings.get("task_to_id", {})
        self._names = manifest.text.languages  # codes, and then names
        self.codes = {token: name for name, token in reversed(self._names.items())}  # empty if it has only English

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
        """As the model would write it, after a space. Anything that spells a special token is left out."""
        return self.spoken(self._text.encode(f" {text.strip()}", 1 << 30, target=True)[0]) if text.strip() else ()

    def spoken(self, tokens: Iterable[int]) -> Ids:
        return tuple([token for token in tokens if token < self.end])

    def decode(self, tokens: Iterable[int]) -> str:
        return self._text.decode(self.spoken(tokens))
