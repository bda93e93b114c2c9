"""A listener that keeps each window's row, for checking or learning from all that the model wrote."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from seqdraft.errors import InputError
from seqdraft.runtime.row import Row
from seqdraft.speech.listener import Listener, Work
from seqdraft.speech.options import FOR_EACH, Transcribing
from seqdraft.speech.searches import WindowSearch
from seqdraft.speech.transcript import Window
from seqdraft.speech.transcription import events


class Heard(NamedTuple):
    rows: list[Row]  # their outputs have the prompt, and whatever followed a window's last segment
    windows: list[Window]


class _Witness(Listener):
    def __init__(self, plan: Transcribing, sound: Any, index: int, first_only: bool) -> None:
        super().__init__(plan, sound, index, {name: plan.options.get(name) for name in FOR_EACH})
        self.heard, self._first_only = Heard([], []), first_only

    def run(self, numbers: Iterable[int]) -> Work:
        with closing(super().run(numbers)) as work:
            for item in work:
                yield item
                if isinstance(item, WindowSearch):
                    self.heard.rows.append(item.row)
                elif isinstance(item, Window):
                    self.heard.windows.append(item)
                    if self._first_only:
                        return


def witness(plan: Transcribing, sounds: Sequence[Any], *, first_only: bool = False) -> list[Heard]:
    """Transcribe with one beam, or only each recording's first window. A row holds on to its window's features."""
    witnesses = [_Witness(plan, sound, index, first_only) for index, sound in enumerate(sounds)]
    with closing(events(plan, witnesses)) as news:
        for _, event in news:
            if isinstance(event, InputError):
                raise event
    return [each.heard for each in witnesses]
