"""A guess at what a recording says, as a script or as old subtitles, and how far through it the model has got."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

from seqdraft.cues import read_cues
from seqdraft.errors import Option, OptionError
from seqdraft.lines import read_lines
from seqdraft.runtime.ids import Ids
from seqdraft.speech.request import SpeechRequest
from seqdraft.speech.vocabulary import TICK

RUN = 3  # a position in the script is recognised by this many tokens


class Script:
    def __init__(self, guess: Any, request: SpeechRequest) -> None:
        if isinstance(guess, str) and re.fullmatch(r"\S+\.(srt|vtt|txt)", guess, re.IGNORECASE):
            raise OptionError(Option("guess", guess), " would be taken for the words spoken. For a file, give a Path.")
        if isinstance(guess, os.PathLike):
            guess = "\n".join(line.text for line in read_lines(Path(guess).expanduser()))
        self._request, self._place = request, 0
        self._tokens: list[int] = []
        self._times: dict[int, list[float]] = {}  # the subtitles' times that come before the token at each position
        for start, end, text in read_cues(guess) if isinstance(guess, str) else ():
            self._times.setdefault(len(self._tokens), []).append(start)
            self._tokens += request.tokens("guess", " ".join(text.split()))
            self._times[len(self._tokens)] = [end]
        if not self._times:
            text = " ".join(guess.removeprefix("\ufeff").split()) if isinstance(guess, str) else guess
            self._tokens += request.vocabulary.spoken(request.tokens("guess", text))

    def ahead(self, offset: float | None) -> Ids:
        """The guide for a window. Given the window's `offset` in seconds, it has the subtitles' times as tokens too."""
        guide, first, ticks = [], self._request.vocabulary.times.first, self._request.audio.positions
        for place in range(self._place, min(self._place + 2 * self._request.capacity, len(self._tokens) + 1)):
            times = [round((time - offset) / TICK) for time in self._times.get(place, ())] if offset is not None else []
            guide += [first + tick for tick in times if 0 <= tick <= ticks] + self._tokens[place : place + 1]
        return tuple(guide)

    def follow(self, said: Ids) -> None:
        """Move past a window's text, wherever in the script it was."""
        runs = {said[end - RUN : end]: end for end in range(RUN, len(said) + 1)}
        tokens = self._tokens
        found = [
            (place, runs[run])
            for place, run in enumerate(zip(*(tokens[at:] for at in range(RUN)), strict=False), RUN)
            if run in runs
        ]
        if not found:
            return
        # Matches in the right passage agree roughly on where the window starts. The nearest such passage wins.
        votes = Counter(near for place, end in found for near in range((place - end) // 8 - 1, (place - end) // 8 + 2))
        best = max(votes, key=lambda near: votes[near] * (2 + 32 / (32 + abs(8 * near - self._place))))
        agreeing = [(end, place) for place, end in found if abs((place - end) // 8 - best) <= 2]
        end, place = max(agreeing)
        self._place = min(place + len(said) - end, len(tokens))
