"""A listener that keeps each window's row, for checking or learning from all that the model wrote."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from seqdraft.errors import InputError
from seqdraft.runtime.row import Row
from seqdraft.speech.listener import Listener, Steps
from seqdraft.speech.options import FOR_EACH
from seqdraft.speech.request import SpeechRequest
from seqdraft.speech.searches import WindowSearch
from seqdraft.speech.transcript import Window
from seqdraft.speech.transcription import events


class Heard(NamedTuple):
    rows: list[Row]  # their outputs have the prompt, and whatever followed a window's last segment
    windows: list[Window]


class _RowKeeper(Listener):
    def __init__(self, request: SpeechRequest, sound: Any, index: int, first_only: bool) -> None:
        super().__init__(request, sound, index, {name: request.options.get(name) for name in FOR_EACH})
        self.heard, self._first_only = Heard([], []), first_only

    def run(self, numbers: Iterable[int]) -> Steps:
        with closing(super().run(numbers)) as work:
            for item in work:
                yield item
                if isinstance(item, WindowSearch):
                    self.heard.rows.append(item.row)
                elif isinstance(item, Window):
                    self.heard.windows.append(item)
                    if self._first_only:
                        return


def decoded_rows(request: SpeechRequest, sounds: Sequence[Any], *, first_only: bool = False) -> list[Heard]:
    """Transcribe with one beam, or only each recording's first window. A row holds on to its window's features."""
    keepers = [_RowKeeper(request, sound, index, first_only) for index, sound in enumerate(sounds)]
    with closing(events(request, keepers)) as news:
        for _, event in news:
            if isinstance(event, InputError):
                raise event
    return [each.heard for each in keepers]
