"""A transcriber that keeps each window's row, for checking or learning from all that the model wrote."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from seqdraft.errors import InputError
from seqdraft.runtime.row import RowState
from seqdraft.speech.options import FOR_EACH
from seqdraft.speech.request import SpeechRequest
from seqdraft.speech.searches import WindowSearch
from seqdraft.speech.transcriber import Steps, Transcriber
from seqdraft.speech.transcript import Window
from seqdraft.speech.transcription import events


class DecodedRows(NamedTuple):
    rows: list[RowState]  # their outputs have the prompt, and whatever followed a window's last segment
    windows: list[Window]


class _RowRecorder(Transcriber):
    def __init__(self, request: SpeechRequest, sound: Any, index: int, first_only: bool) -> None:
        super().__init__(request, sound, index, {name: request.options.get(name) for name in FOR_EACH})
        self.decoded, self._first_only = DecodedRows([], []), first_only

    def run(self, numbers: Iterable[int]) -> Steps:
        with closing(super().run(numbers)) as work:
            for item in work:
                yield item
                if isinstance(item, WindowSearch):
                    self.decoded.rows.append(item.row)
                elif isinstance(item, Window):
                    self.decoded.windows.append(item)
                    if self._first_only:
                        return


def decoded_rows(request: SpeechRequest, sounds: Sequence[Any], *, first_only: bool = False) -> list[DecodedRows]:
    """Transcribe with one beam, or only each recording's first window. A row holds on to its window's features."""
    recorders = [_RowRecorder(request, sound, index, first_only) for index, sound in enumerate(sounds)]
    with closing(events(request, recorders)) as stream:
        for _, event in stream:
            if isinstance(event, InputError):
                raise event
    return [each.decoded for each in recorders]
