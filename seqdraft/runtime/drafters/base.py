"""The protocol that every drafter follows, a user's and ours alike."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from seqdraft.errors import SeqdraftError
from seqdraft.runtime.row import Row


@dataclass(frozen=True, slots=True)
class Draft:
    """Guessed tokens, each with the chance, from 0 to 1, that it is right if all before it are."""

    tokens: Sequence[int]
    confidence: Sequence[float]


class Drafter(Protocol):
    def draft(self, rows: Sequence[Row], block_size: int) -> Sequence[Sequence[int] | Draft]:
        """For each row, guess the tokens that follow `row.output`: a list of ids, or a `Draft`.

        Any number will do; those past `block_size` are dropped. A wrong guess costs only time.
        """
        ...


def checked_drafts(answer: Any, count: int, vocabulary: int, foreign: bool) -> Sequence[Draft]:
    """A drafter's answer as `Draft`s. Ours give those already; a user's is checked on the way."""
    if not foreign:
        return answer
    try:
        drafts = [_as_draft(entry) for entry in answer]
    except (TypeError, ValueError) as error:
        raise SeqdraftError(f"A drafter must return one list of token ids for each row: {error}.") from error
    if len(drafts) != count:
        raise SeqdraftError(f"The drafter returned {len(drafts)} drafts for {count} rows. Return one for each.")
    for token in (token for draft in drafts for token in draft.tokens):
        if not 0 <= token < vocabulary:
            raise SeqdraftError(f"The drafter returned the token {token}. Use ids from 0 to {vocabulary - 1}.")
    return drafts


def _as_draft(entry: Any) -> Draft:
    if not isinstance(entry, Draft):
        # Two values, so that first tokens and later ones are calibrated apart.
        entry = Draft(tokens := list(entry), ([0.85] + [0.96] * len(tokens))[: len(tokens)])
    if len(entry.tokens) != len(entry.confidence):
        raise ValueError("a Draft needs one confidence for each token")
    return Draft([operator.index(token) for token in entry.tokens], [float(value) for value in entry.confidence])
