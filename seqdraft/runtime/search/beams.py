"""Beam search, with the results of transformers. Each beam is a row in the ordinary loop, without a draft."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from seqdraft.runtime.model.decoder import Verdict
from seqdraft.runtime.request.options import Beams
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.base import Hypothesis, Moves, Search, token_logprobs
from seqdraft.runtime.search.rules import Ids


class Beam(NamedTuple):
    total: float  # the sum of its tokens' scores
    output: Ids
    logprobs: tuple[float, ...]
    row: Row  # whose cache holds all of it but the newest token


class BeamSearch(Search):
    def __init__(self, row: Row, options: Beams) -> None:
        super().__init__([row, *(replace(row) for _ in range(options.num_beams - 1))])
        self._options, self._rules = options, row.rules
        self._beams = [Beam(0.0, row.output, (), row)]
        self._finished: list[Hypothesis] = []

    def advance(self, drafts: Sequence[Ids], verdicts: Sequence[Verdict]) -> Moves:
        first = self._beams[0]
        if not (verdict := verdicts[first.row.slot]).ids:  # a forced prefix is longer than a block
            self._beams = [first._replace(logprobs=(*first.logprobs, *token_logprobs(first.row, verdict, ())))]
            first.row.cached += verdict.read
            return []
        width, rules = self._options.num_beams, self._rules
        # Enough that `width` of them go on even if every beam offers every end token.
        count = width * max(2, 1 + len(rules.ends))
        candidates = [new for beam in self._beams for new in self._extend(beam, verdicts[beam.row.slot], count)]
        candidates = sorted(candidates, key=lambda beam: -beam.total)[:count]
        # With few tokens allowed there are fewer beams. A banned token is taken only if there is no other way on.
        allowed = [beam for beam in candidates if beam.total > -math.inf]
        candidates = allowed if allowed or self._finished else candidates[:1]
        for beam in candidates[:width]:
            if rules.finished(beam.output):
                self._finished.append(Hypothesis(beam.output, beam.logprobs, self._score(beam, len(beam.output))))
        self._finished = sorted(self._finished, key=lambda hypothesis: -(hypothesis.score or 0))[:width]
        running = [beam for beam in candidates if not rules.finished(beam.output)][:width]
        if not running or self._settled(running[0]):
            self.hypotheses = self._finished
            return []
        return self._assign_rows(running)

    def _extend(self, beam: Beam, verdict: Verdict, count: int) -> list[Beam]:
        arrays, place = verdict.arrays, verdict.read
        if (forced := self._rules.forced.get(len(beam.output))) is not None:
            logprobs = (*beam.logprobs, *token_logprobs(beam.row, verdict, (forced,)))
            return [Beam(beam.total, (*beam.output, forced), logprobs, beam.row)]
        known = (*beam.logprobs, *token_logprobs(beam.row, verdict, ()))
        scores = arrays["top_scores"][place, :count]
        if self._options.renormalize_logits and arrays["mass"][place] > 0:
            scores = scores - np.log(arrays["mass"][place])
        totals = (scores + np.float32(beam.total)).tolist()  # in float32, as transformers adds them
        options = zip(totals, arrays["top_ids"][place].tolist(), arrays["top_logprobs"][place].tolist(), strict=False)
        return [Beam(total, (*beam.output, token), (*known, logprob), beam.row) for total, token, logprob in options]

    def _score(self, beam: Beam, length: int) -> float:
        new = max(1, length - len(self._rules.prefix))  # a forced prefix can be the whole output
        return float(beam.total / new**self._options.length_penalty)

    def _settled(self, best: Beam) -> bool:
        """Whether the best unfinished beam is judged unable to displace a finished one."""
        options = self._options
        if len(self._finished) < options.num_beams:
            return False
        hopeful = options.early_stopping == "never" and options.length_penalty > 0
        possible = self._score(best, self._rules.limit if hopeful else len(best.output))
        return options.early_stopping is True or possible <= (self._finished[-1].score or 0)

    def _assign_rows(self, running: list[Beam]) -> Moves:
        """A beam's first child stays in its row. The others get a copy, in a row that has no child."""
        parents = {beam.row for beam in running}
        spare = [row for row in self.rows if row not in parents]
        moves: Moves = []
        self._beams = []
        for beam in running:
            row = beam.row
            if row in parents:
                parents.remove(row)
            else:
                row = spare.pop()
                moves.append((beam.row.slot, row.slot))
            row.output, row.cached = beam.output, len(beam.output)
            self._beams.append(beam._replace(row=row))
        return moves
