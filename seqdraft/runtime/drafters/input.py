"""Input-guided Aggressive Decoding: like prompt lookup, but with a cursor in the source that survives edits.

Drafts are copied from the row's guide, which is the source in the output's vocabulary, or else the caller's `guess`.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from operator import eq

from seqdraft.runtime.draft import Draft, joined
from seqdraft.runtime.drafters.base import BaseDrafter
from seqdraft.runtime.ids import Ids, shared_length
from seqdraft.runtime.row import RowState
from seqdraft.runtime.search.base import Search

LONGEST_MATCH = 8
DISTANCE_PENALTY = 1.75  # a match scores its length, less up to this much for its distance from the anchor
ANCHOR_SCORE = 0.3  # a match that scores more than this moves the anchor
# The chance that the next token is right, by how many tokens have just matched. The speculator calibrates these.
CONFIDENCE = (0.2, 0.5, 0.7, 0.8, 0.85, 0.93, 0.93, 0.93, 0.96)
AT_START = 0.9  # the chance that the first drafted token of an output is right
# The chance that the next token is right where the verifier has already scored this part of the guide, and either kept
# the token (`CONFIRMED`) or chose another (`AMENDED`).
CONFIRMED = 0.98
AMENDED = 0.6
CONTEXT = 2  # a position in the guide is recognised again by this many tokens before it
# Other matches become side branches where verifying a node costs at most this share of a plain step.
CHEAP_NODES = 0.03
# The number of side branches, their length, and the chance of each branch's first token.
BRANCHES, BRANCH_LENGTH, BRANCH_CHANCE = 2, 4, 0.1


# A cursor has the position in the guide to draft from, the anchor where the output last agreed with the guide, and the
# length of the current match. It is a plain tuple, since one is made for every token of every row.
Cursor = tuple[int, int, int]


class Alignment:
    """The cursor in the guide after each token of the output."""

    def __init__(self, guide: Ids, starts_word: Callable[[int], bool]) -> None:
        self._guide, self._starts_word = guide, starts_word
        self._places: dict[int, list[int]] = {}
        for place, token in enumerate(guide):
            self._places.setdefault(token, []).append(place)
        self._output: Ids = ()
        self._cursors: list[Cursor] = [(0, 0, 0)]
        # A rejected trigram -> the token that the verifier chose for its last position.
        self.known_choices: dict[Ids, int] = {}

    def record_choices(self, rejected: Ids, choices: Sequence[int]) -> None:
        """Record the verifier's choice at each position of a rejected draft. These choices predict later edits."""
        contexts = zip(rejected, rejected[1:], rejected[2:], strict=False)
        self.known_choices.update(zip(contexts, choices[CONTEXT:], strict=False))

    def follow(self, output: Ids) -> Cursor:
        """The cursor after `output`, which may differ from the last output anywhere if a draft model ran ahead."""
        cursors, end = self._cursors, len(self._output)
        if output[:end] != self._output:
            del cursors[(end := shared_length(output, self._output)) + 1 :]
        self._output, cursor = output, cursors[-1]
        while end < len(output):
            end += 1
            cursors.append(cursor := self._advance(cursor, output, end))
        return cursor

    def other_places(self, output: Ids) -> list[int]:
        """Other places to draft from: further matches of the newest token, and past an insertion or a deletion."""
        following, anchor, _ = self.follow(output)
        matches = [self._match(place, anchor, output, len(output)) for place in self._places.get(output[-1], ())]
        return [*(place + 1 for _, _, place in sorted(matches, reverse=True)[:BRANCHES]), anchor, following + 1]

    def _advance(self, cursor: Cursor, output: Ids, end: int) -> Cursor:
        place, anchor, matched = cursor
        guide, token = self._guide, output[end - 1]
        if matched >= 2 and place < len(guide) and guide[place] == token:
            return place + 1, place + 1, matched + 1
        if places := self._places.get(token):
            score, length, place = max([self._match(place, anchor, output, end) for place in places])
            # One common token far away is weak evidence, so draft from there but keep the anchor.
            return place + 1, place + 1 if score > ANCHOR_SCORE else anchor, length
        # Nothing matches: take the token for a substitution, and resume at the next word.
        if not matched and end > 1:  # the previous token led to the same place from the same anchor
            return cursor
        place = anchor + 1
        while place < len(guide) and not self._starts_word(guide[place]):
            place += 1
        return place, anchor, 0

    def _match(self, place: int, anchor: int, output: Ids, end: int) -> tuple[float, int, int]:
        """-> the score and length of the match between `output[:end]` and the guide up to `place`, and `place`"""
        length, most = 1, min(LONGEST_MATCH, place + 1, end)
        while length < most and self._guide[place - length] == output[end - 1 - length]:
            length += 1
        # Text is skipped more often than repeated, so a match behind the anchor counts as further off.
        distance = place - anchor if place >= anchor else 3 * (anchor - place)
        return length - DISTANCE_PENALTY * distance / (distance + 8), length, place


class InputDrafter(BaseDrafter):
    predicts_matches = True

    def expects_a_match(self, searches: Sequence[Search]) -> bool:
        """True if at least half of the outputs end with a trigram from their guides."""
        matches = 0
        for search in searches:
            row = search.row
            if (trigrams := row.state.get("trigrams")) is None:
                trigrams = row.state["trigrams"] = set(zip(row.guide, row.guide[1:], row.guide[2:], strict=False))
            matches += search.leading()[-3:] in trigrams
        return 2 * matches >= len(searches)

    def draft(self, rows: Sequence[RowState], block_size: int) -> list[Draft]:
        drafts = [self._copy(row, block_size) for row in rows]
        if rows[0].fixed_block or self.verifier.latency.slope(self.batch.size) > CHEAP_NODES:
            return drafts
        return [self._with_branches(row, draft, block_size) for row, draft in zip(rows, drafts, strict=True)]

    def _copy(self, row: RowState, block_size: int) -> Draft:
        if (alignment := row.state.get(self)) is None:
            alignment = row.state[self] = Alignment(row.guide, self.text.starts_word)
        if row.rejected:
            rejected, choices = row.rejected
            # If the verifier agreed with no token of the rejected draft, the output is not an edit of the guide here.
            if row.lossy or True in map(eq, rejected, choices):
                alignment.record_choices(rejected, choices)
        draft = _copied(row, alignment, row.output, block_size)
        if not alignment.known_choices:
            return draft
        tokens: Ids = ()
        confidence: tuple[float, ...] = ()
        while True:
            copied, certainty, amended = _amended(alignment.known_choices, row.output + tokens, draft)
            tokens, confidence = tokens + copied, confidence + certainty
            if not amended:
                return Draft(tokens, confidence)
            draft = _copied(row, alignment, row.output + tokens, block_size - len(tokens))

    def _with_branches(self, row: RowState, draft: Draft, block_size: int) -> Draft:
        if not row.output or not self.branches(row):
            return draft
        alignment: Alignment = row.state[self]
        firsts, branches = set(draft.tokens[:1]), []
        for place in alignment.other_places(row.output):
            if (copied := row.guide[place : place + BRANCH_LENGTH]) and copied[0] not in firsts:
                firsts.add(copied[0])
                branches.append(Draft(copied, (BRANCH_CHANCE, *CONFIDENCE[1 : len(copied)])))
        room = max(block_size // 2, block_size - sum(len(branch.tokens) for branch in branches))
        return reduce(joined, branches, Draft(draft.tokens[:room], draft.confidence[:room]))


def _copied(row: RowState, alignment: Alignment, output: Ids, count: int) -> Draft:
    place, _, matched = alignment.follow(output)
    copied = row.guide[place : place + count]
    starting = matched == len(output) <= len(row.processors.prefix) + (0 in row.processors.forced)
    return Draft(copied, _confidence(matched, starting, len(copied)))


@lru_cache(maxsize=4096)
def _confidence(matched: int, starting: bool, count: int) -> tuple[float, ...]:
    first = (AT_START, *CONFIDENCE[-2:-1] * 3) if starting else CONFIDENCE[matched:]
    return (first + CONFIDENCE[-1:] * count)[:count]


def _amended(known_choices: dict[Ids, int], output: Ids, draft: Draft) -> tuple[Ids, tuple[float, ...], bool]:
    """Cut a draft at the first token that the verifier is known to replace, and put the replacement there.

    -> the tokens, their confidence, and whether a token was replaced
    """
    copied, certainty = tuple(draft.tokens), list(draft.confidence)
    text = (-1, -1, *output[-CONTEXT:])[-CONTEXT:] + copied
    for place, choice in enumerate(map(known_choices.get, zip(text, text[1:], copied, strict=False))):
        if choice == copied[place]:
            certainty[place] = CONFIRMED
        elif choice is not None:
            return (*copied[:place], choice), (*certainty[:place], AMENDED), True
    return copied, tuple(certainty), False
