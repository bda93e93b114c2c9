"""Warnings that name the lines, cues or rows where text was lost or may have suffered."""

import logging
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from seqdraft.errors import Option
from seqdraft.runtime.request.notices import NAMED, named_places
from seqdraft.runtime.result import Result

log = logging.getLogger("seqdraft")


class Note(NamedTuple):
    message: str  # with {} for the places, and %s for each option
    options: tuple[Option, ...] = ()
    loss: str = ""  # for the summary, where the output is not all that the model would say of the whole source


TRUNCATED = Note("Source cut by %s on {}.", (Option("truncate"),), "sources cut")
CUT_OFF = Note(
    "Output cut off at the length limit on {}. Raise %s, or the bundle's --max-output.",
    (Option("max_new_tokens"),),
    "outputs cut off",
)
UNKNOWN_SOURCE = Note(
    "The model could not read part of the source on {}: its vocabulary lacks those characters.", loss="characters lost"
)
UNKNOWN_OUTPUT = Note(
    "Characters are missing from the output on {}: the model wrote its unknown token.", loss="characters lost"
)
BETWEEN_WORDS = Note("A sentence too long for one chunk was cut between words on {}.")
IN_PIECES = Note("A sentence was decoded in pieces to keep its markup on {}. Check the wording there.")
UNANSWERED = Note(
    "The model wrote nothing for a sentence on {}, so that was left as it is.", loss="sentences left as they were"
)
LOOPED = Note("The model repeated itself in a sentence on {}, so that was left as it is.", loss=UNANSWERED.loss)
BAD_MESSAGE = Note(
    "An ICU message is malformed on {}, so that was left as it is. Check its braces.", loss=UNANSWERED.loss
)
LOOP_KEPT = Note("The model repeated itself in a sentence on {}. Check the output there.")


class Notes:
    def __init__(self, unit: str = "line") -> None:
        self._unit = unit
        self._places: dict[Note, tuple[int, list[int]]] = {}  # how many, and the first few
        self.losses: set[str] = set()

    def add(self, number: int, result: Result, others: Iterable[Note] = ()) -> None:
        applies = {
            TRUNCATED: result.truncated,
            CUT_OFF: result.finish_reason == "length",
            UNKNOWN_SOURCE: result.lost_source > 0,
            UNKNOWN_OUTPUT: result.lost_output > 0,
        }
        for note in (*filter(applies.get, applies), *sorted(others)):
            count, numbers = self._places.get(note, (0, []))
            self._places[note] = count + 1, [*numbers, number][:NAMED]
            self.losses |= {note.loss} - {""}

    def messages(self) -> list[str]:
        return [message % options for message, options in self._worded()]

    def warn(self, *left_out: Note) -> None:
        self._places = {note: places for note, places in self._places.items() if note not in left_out}
        for message, options in self._worded():
            log.warning(message, *options)
        self._places = {}

    def _worded(self) -> Iterator[tuple[str, tuple[Option, ...]]]:
        for note, (count, numbers) in self._places.items():
            yield note.message.format(named_places(self._unit, map(str, numbers), count)), note.options
