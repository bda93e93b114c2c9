"""Input-guided Aggressive Decoding: draft the output by copying the source from a cursor."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from seqdraft.runtime.drafters.base import Draft
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.rules import Ids, shared_length

LONGEST_MATCH = 8
FAR = 1.75  # tokens of match that the greatest distance from the anchor cancels
CONVINCING = 0.3  # the merit at which a match moves the anchor
# The chance that the next token is right, by how many have just matched. The planner corrects these.
CONFIDENCE = (0.2, 0.5, 0.7, 0.8, 0.85, 0.93, 0.93, 0.93, 0.96)
AT_START = 0.9
# The same where the model has already been shown this part of the guide, and kept the token or chose another.
CONFIRMED = 0.98
AMENDED = 0.6
CONTEXT = 2  # tokens before a place by which it is known again


class Cursor(NamedTuple):
    next: int  # the place in the guide to draft from
    anchor: int  # where the output last agreed with the guide
    matched: int  # tokens in agreement just before `next`


class Alignment:
    """Where in the guide the output has got to, after each of its tokens."""

    def __init__(self, guide: Ids, starts_word: Callable[[int], bool]) -> None:
        self._guide, self._starts_word = guide, starts_word
        self._places: dict[int, list[int]] = {}
        for place, token in enumerate(guide):
            self._places.setdefault(token, []).append(place)
        self._output: Ids = ()
        self._cursors = [Cursor(0, 0, 0)]
        self.foreseen: dict[Ids, int] = {}  # a few rejected tokens -> what the model chose in place of the last

    def note(self, rejected: Ids, choices: Ids) -> None:
        """A block is scored past its first wrong token, and so shows most of the edits still to come."""
        for place in range(CONTEXT, min(len(rejected), len(choices))):
            self.foreseen[rejected[place - CONTEXT : place + 1]] = choices[place]

    def follow(self, output: Ids) -> Cursor:
        """`output` may have gone back on tokens seen before, when a second drafter runs ahead."""
        same = shared_length(output, self._output)
        del self._cursors[same + 1 :]
        for end in range(same + 1, len(output) + 1):
            self._cursors.append(self._advance(self._cursors[-1], output, end))
        self._output = output
        return self._cursors[-1]

    def _advance(self, cursor: Cursor, output: Ids, end: int) -> Cursor:
        guide, token = self._guide, output[end - 1]
        if cursor.matched >= 2 and guide[cursor.next : cursor.next + 1] == (token,):
            return Cursor(cursor.next + 1, cursor.next + 1, cursor.matched + 1)
        if places := self._places.get(token):
            merit, length, place = max(self._match(place, cursor.anchor, output, end) for place in places)
            # One common token far away is weak evidence: draft from there, but remember where we were.
            return Cursor(place + 1, place + 1 if merit > CONVINCING else cursor.anchor, length)
        # Nothing matches: take the token for a substitution, and resume at the next word.
        place = cursor.anchor + 1
        while place < len(guide) and not self._starts_word(guide[place]):
            place += 1
        return Cursor(place, cursor.anchor, 0)

    def _match(self, place: int, anchor: int, output: Ids, end: int) -> tuple[float, int, int]:
        """The merit and length of the match between `output[:end]` and the guide up to `place`."""
        length, most = 1, min(LONGEST_MATCH, place + 1, end)
        while length < most and self._guide[place - length] == output[end - 1 - length]:
            length += 1
        # Text is skipped more often than repeated, so a match behind the anchor counts as further off.
        distance = place - anchor if place >= anchor else 3 * (anchor - place)
        return length - FAR * distance / (distance + 8), length, place


class InputDrafter:
    def __init__(self, starts_word: Callable[[int], bool]) -> None:
        self._starts_word = starts_word

    def draft(self, rows: Sequence[Row], block_size: int) -> list[Draft]:
        return [self._draft(row, block_size) for row in rows]

    def _draft(self, row: Row, block_size: int) -> Draft:
        if self not in row.state:
            row.state[self] = Alignment(row.guide, self._starts_word)
        alignment: Alignment = row.state[self]
        alignment.note(*row.overruled)
        tokens: Ids = ()
        confidence: list[float] = []
        while len(tokens) < block_size:
            output = row.output + tokens
            cursor = alignment.follow(output)
            copied = row.guide[cursor.next : cursor.next + block_size - len(tokens)]
            sure = list(_confidence(row, output, cursor, len(copied)))
            amended = _amend(alignment.foreseen, output, copied, sure)
            tokens += copied if amended is None else amended
            confidence += sure[: len(tokens) - len(confidence)]
            if amended is None:
                break
        return Draft(tokens, confidence)


def _confidence(row: Row, output: Ids, cursor: Cursor, count: int) -> tuple[float, ...]:
    starting = len(output) <= len(row.rules.prefix) + (0 in row.rules.forced) and cursor.matched == len(output)
    first = (AT_START, *CONFIDENCE[-2:-1] * 3) if starting else CONFIDENCE[cursor.matched :]
    return (first + CONFIDENCE[-1:] * count)[:count]


def _amend(foreseen: dict[Ids, int], output: Ids, copied: Ids, confidence: list[float]) -> Ids | None:
    """`copied` as far as the first token that the model is known to change, with that change. Updates `confidence`."""
    text = output[-CONTEXT:] + copied
    before = len(text) - len(copied)
    for place in range(max(0, CONTEXT - before), len(copied)) if foreseen else ():
        end = before + place + 1
        if (choice := foreseen.get(text[end - CONTEXT - 1 : end])) == copied[place]:
            confidence[place] = CONFIRMED
        elif choice is not None:
            confidence[place] = AMENDED
            return (*copied[:place], choice)
    return None
