"""Following one output through transformers' beam search, to learn where it was dropped and how narrowly."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from seqdraft.runtime.ids import Ids
from seqdraft.runtime.rules.logarithms import log_softmax
from seqdraft.runtime.settings.groups import Beams


class Parting(NamedTuple):
    """Both are in log-probabilities. A close call at any level changes the rivals at every later one."""

    behind: float  # how far the output, or its start, fell short of going on or of winning
    closest: float  # the least gap until then between a candidate that was kept and one that was not


class BeamTrail:
    """Give `observe` each level's beams and their scores, and then ask for the `parting`."""

    def __init__(self, output: Ids, options: Beams, ends: Collection[int]) -> None:
        self._output, self._options, self._ends = output, options, ends
        self._totals: dict[Ids, float] = {(): 0.0}  # of the best candidates at every level
        self._dropped: float | None = None  # how far behind the output's start was when it left the beams
        self._closest = math.inf

    def observe(self, beams: list[Ids], scores: np.ndarray) -> None:
        """`scores` [beams, vocabulary] are log-probabilities after the rules."""
        width, level = self._options.num_beams, len(beams[0])
        # Where few tokens are allowed, transformers fills its spare places with repeats and dead beams.
        rows = {beam: row for beam, row in zip(beams, scores, strict=True) if beam in self._totals}
        candidates: dict[Ids, float] = {}
        for beam, row in rows.items():
            rows[beam] = row = log_softmax(row) if self._options.renormalize_logits else row
            best = np.argsort(-row)[: width + len(self._ends) + 1].tolist()
            candidates |= {(*beam, token): self._totals[beam] + float(row[token]) for token in best}
        candidates = {ids: total for ids, total in candidates.items() if total > -math.inf}
        self._totals |= candidates
        start = self._output[: level + 1]
        if self._dropped is not None or len(start) <= level or start[:-1] not in rows:
            return
        total = self._totals[start[:-1]] + float(rows[start[:-1]][start[-1]])
        ranked = sorted(candidates, key=candidates.__getitem__, reverse=True)
        going = [ids for ids in ranked if ids[-1] not in self._ends]
        # An end token counts only among the best few of all, and any other token only among those that go on.
        ending = any(ids[-1] in self._ends for ids in ranked[width - 1 : width + 1])
        for order in [going, *[ranked] * ending]:
            if len(order) > width:
                self._closest = min(self._closest, candidates[order[width - 1]] - candidates[order[width]])
        kept = (ranked if start[-1] in self._ends else going)[:width]
        if start not in kept:
            self._dropped = candidates[kept[-1]] - total if kept else math.inf

    def parting(self, winner: Ids) -> Parting:
        if self._dropped is not None:
            return Parting(self._dropped, self._closest)
        # If the search stopped before the output ended, the output's start is all that has a score.
        reached = next(ids for end in range(len(self._output), -1, -1) if (ids := self._output[:end]) in self._totals)
        ours, theirs = (
            self._totals.get(ids, -math.inf) / max(1, len(ids)) ** self._options.length_penalty
            for ids in (reached, winner)
        )
        return Parting(abs(theirs - ours) * len(winner) ** self._options.length_penalty, self._closest)
