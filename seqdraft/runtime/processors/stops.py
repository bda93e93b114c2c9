"""Ending an output before its end token: at a stop string, or when time is up."""

import math
import time
from collections.abc import Callable, Sequence

from seqdraft.runtime.ids import Ids


class StopStrings:
    """transformers' stopping criterion: a stop string ends within the newest token, with special tokens spelt out."""

    def __init__(self, strings: Sequence[str], spell: Callable[[Ids], str]) -> None:
        self._strings, self._spell = strings, spell
        # The number of recent tokens to decode. A token has at least one byte, and a few extra tokens are needed
        # because decoding drops the leading space of the window's first token.
        self.window = max(len(string.encode()) for string in strings) + 4

    def reached(self, window: Ids) -> bool:
        text = self._spell(window)
        if not any(string in text for string in self._strings):
            return False
        before = self._spell(window[:-1])
        while not text.startswith(before):  # the newest token completed a character
            before = before[:-1]
        old = len(before)
        return any(string in text[max(0, old + 1 - len(string)) :] for string in self._strings)


class Deadline:
    """Turns `max_time` into a length limit, so that `reached` always gives the same answer for the same length."""

    def __init__(self, when: float, start: int) -> None:
        self._when, self._longest = when, start
        self._limit = math.inf

    def reached(self, length: int) -> bool:
        if self._longest < length < self._limit:
            if time.monotonic() >= self._when:
                self._limit = self._longest + 1
            else:
                self._longest = length
        return length >= self._limit
