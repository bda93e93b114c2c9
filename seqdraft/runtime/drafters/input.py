"""Input-guided Aggressive Decoding: draft the output by copying the source from a cursor."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from seqdraft.runtime.drafters.base import Draft
from seqdraft.runtime.row import Row
from seqdraft.runtime.rules import Ids, shared_length

LONGEST_MATCH = 8
FAR = 1.75  # tokens of match that the greatest distance from the anchor cancels
CONVINCING = 0.3  # the merit at which a match moves the anchor
# The chance that the next token is right, by how many have just matched. The planner corrects these.
CONFIDENCE = (0.2, 0.5, 0.7, 0.8, 0.85, 0.93, 0.93, 0.93, 0.96)
AT_START = 0.9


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
        drafts = []
        for row in rows:
            if self not in row.state:
                row.state[self] = Alignment(row.guide, self._starts_word)
            cursor = row.state[self].follow(row.output)
            tokens = row.guide[cursor.next : cursor.next + block_size]
            confidence = CONFIDENCE[cursor.matched :] + CONFIDENCE[-1:] * len(tokens)
            if len(row.output) <= len(row.rules.prefix) + (0 in row.rules.forced) and cursor.matched == len(row.output):
                confidence = (AT_START, *CONFIDENCE[-2:-1] * 3, *CONFIDENCE[-1:] * len(tokens))
            drafts.append(Draft(tokens, confidence[: len(tokens)]))
        return drafts
