"""A user's own drafter, whose answers are checked."""

import operator
from collections.abc import Sequence
from typing import Any

from seqdraft.errors import SeqdraftError
from seqdraft.runtime.drafters.base import BaseDrafter, Drafter
from seqdraft.runtime.drafters.draft import Draft
from seqdraft.runtime.model.decoder import Decoder
from seqdraft.runtime.request.tokenizer import Text
from seqdraft.runtime.row import Row

# For a plain list. Two values, so that first tokens and later ones are calibrated apart.
FIRST, LATER = 0.85, 0.96


class UserDrafter(BaseDrafter):
    def __init__(self, verifier: Decoder, text: Text, drafter: Drafter) -> None:
        super().__init__(verifier, text)
        self._drafter, self._vocabulary = drafter, self.batch.bundle.manifest.architecture.decoder.vocab_size

    def draft(self, rows: Sequence[Row], block_size: int) -> list[Draft]:
        answer = self._drafter.draft(rows, block_size)
        try:
            drafts = [_as_draft(entry) for entry in answer]
        except (TypeError, ValueError) as error:
            raise SeqdraftError(f"A drafter must return one list of token ids for each row: {error}.") from error
        if len(drafts) != len(rows):
            raise SeqdraftError(f"The drafter returned {len(drafts)} drafts for {len(rows)} rows. Return one for each.")
        for token in (token for draft in drafts for token in draft.tokens):
            if not 0 <= token < self._vocabulary:
                raise SeqdraftError(
                    f"The drafter returned the token {token}. Use ids from 0 to {self._vocabulary - 1}."
                )
        return drafts


def _as_draft(entry: Any) -> Draft:
    if not isinstance(entry, Draft):
        entry = Draft(tokens := list(entry), ([FIRST] + [LATER] * len(tokens))[: len(tokens)])
    if len(entry.tokens) != len(entry.confidence):
        raise ValueError("a Draft needs one confidence for each token")
    parents = None if entry.parents is None else tuple(map(operator.index, entry.parents))
    if parents is not None and (
        len(parents) != len(entry.tokens) or not all(-1 <= parent < node for node, parent in enumerate(parents))
    ):
        raise ValueError("a Draft needs one parent for each token, which is -1 or the index of an earlier token")
    return Draft(tuple(map(operator.index, entry.tokens)), [float(value) for value in entry.confidence], parents)
