"""A user's own drafter: what it sees, and the checks on its answers."""

import operator
from collections.abc import Sequence
from itertools import islice
from typing import Any, Protocol

from seqdraft.errors import SeqdraftError
from seqdraft.runtime.draft import Draft
from seqdraft.runtime.drafters.base import BaseDrafter
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.model.runner import ModelRunner
from seqdraft.runtime.row import RowState, Source
from seqdraft.runtime.text.tokenizer import Text

# The confidence for a plain list of ids. First tokens and later ones differ, so that they are calibrated apart.
FIRST, LATER = 0.85, 0.96


class Row:
    """What a drafter sees of one input."""

    __slots__ = ("_row", "state")

    def __init__(self, row: RowState) -> None:
        self._row = row
        self.state: dict[Any, Any] = {}  # the drafter's own notes on this row

    @property
    def source(self) -> Source:
        """As the encoder read it, task prefix and special tokens included."""
        return self._row.source

    @property
    def guide(self) -> Ids:
        """What the output may resemble, in the output's vocabulary: the source text, or a guess."""
        return self._row.guide

    @property
    def output(self) -> Ids:
        """The tokens so far, without the start token."""
        return self._row.output

    @property
    def fixed_block(self) -> bool:
        """The caller set `block_size`, so a drafter should not stop early."""
        return self._row.fixed_block


class Drafter(Protocol):
    def draft(self, rows: Sequence[Row], block_size: int) -> Sequence[Sequence[int] | Draft]:
        """For each row, guess the tokens that follow `row.output`: a list of ids, or a `Draft`.

        Any number will do; those past `block_size` are dropped. A wrong guess costs only time.
        """
        ...


class UserDrafter(BaseDrafter):
    def __init__(self, verifier: ModelRunner, text: Text, drafter: Drafter) -> None:
        super().__init__(verifier, text)
        self._drafter, self._vocabulary = drafter, self.batch.bundle.manifest.architecture.decoder.vocab_size

    def draft(self, rows: Sequence[RowState], block_size: int) -> list[Draft]:
        views = [row.state.get(self) or row.state.setdefault(self, Row(row)) for row in rows]
        answer = self._drafter.draft(views, block_size)
        try:
            drafts = [_as_draft(entry, block_size, self.batch.max_block) for entry in answer]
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


def _as_draft(entry: Any, depth: int, most_nodes: int) -> Draft:
    """Read only the usable part of an answer: `depth` tokens of a chain, or the first `most_nodes` of a tree."""
    if not isinstance(entry, Draft):
        entry = Draft(tokens := list(islice(entry, depth)), ([FIRST] + [LATER] * len(tokens))[: len(tokens)])
    if len(entry.tokens) != len(entry.confidence):
        raise ValueError("a Draft needs one confidence for each token")
    count = depth if entry.parents is None else most_nodes
    parents = None if entry.parents is None else tuple(map(operator.index, islice(entry.parents, count)))
    if entry.parents is not None and (
        len(entry.parents) != len(entry.tokens) or not all(-1 <= parent < at for at, parent in enumerate(parents or ()))
    ):
        raise ValueError("a Draft needs one parent for each token, which is -1 or the index of an earlier token")
    confidence = [float(value) for value in islice(entry.confidence, count)]
    return Draft(tuple(map(operator.index, islice(entry.tokens, count))), confidence, parents)
