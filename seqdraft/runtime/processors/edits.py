"""Bans, biases and penalties at one position, and applying them on the host."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np


class LogitEdits(NamedTuple):
    """The logit edits at one position.

    A changed logit is `logit + bias`, which is then multiplied by the penalty if negative, and otherwise divided by it.
    """

    banned: Collection[int]
    changed: Mapping[int, tuple[float, float]]  # id -> its bias and its penalty. No id is also in `banned`.

    def may_raise(self) -> bool:
        """Whether any score may rise."""
        return bool(self.changed) and any(bias > 0 or penalty < 1 for bias, penalty in self.changed.values())

    def touches(self, token: int) -> bool:
        return token in self.banned or token in self.changed

    def apply(self, scores: np.ndarray) -> None:
        """Apply the edits in place to `scores` [vocabulary]."""
        if self.changed:
            biases, penalties = np.array(list(self.changed.values()), scores.dtype).T
            shifted = scores[ids := list(self.changed)] + biases
            scores[ids] = np.where(shifted < 0, shifted * penalties, shifted / penalties)
        scores[list(self.banned)] = -np.inf

    def rerank(self, ids: Sequence[int], scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Apply the edits to the `scores` of a few `ids`. -> the ids' new order, and the new scores in that order"""
        banned = [place for place, token in enumerate(ids) if token in self.banned]
        changed = {}
        if self.changed:  # the usual edits are only n-gram bans
            changed = {place: self.changed[token] for place, token in enumerate(ids) if token in self.changed}
        LogitEdits(banned, changed).apply(scores := scores.copy())
        return (order := np.argsort(-scores, kind="stable")), scores[order]
