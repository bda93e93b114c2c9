"""The search for one input's output: what is done with the verifier's verdicts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from seqdraft.runtime.model.decoder import Verdict
from seqdraft.runtime.request.options import Report
from seqdraft.runtime.row import Row
from seqdraft.runtime.search import Step
from seqdraft.runtime.search.rules import Ids

Accept = Callable[[Row, Ids, Verdict], Ids]
Moves = list[tuple[int, int]]


class Hypothesis(NamedTuple):
    output: Ids
    logprobs: tuple[float, ...]
    score: float | None = None


class Search(ABC):
    """One input on its way through the loop. It is finished once it has `hypotheses`, best first."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        self.steps = 0
        self.trace: list[Step] = []
        self.hypotheses: list[Hypothesis] = []

    @abstractmethod
    def advance(self, drafts: Sequence[Ids], verdicts: Sequence[Verdict]) -> Moves:
        """Take in a call's results, listed by slot. Return the slots whose caches must be copied."""


class SingleSearch(Search):
    """Greedy decoding, sampling and relaxed acceptance: one row, and a rule for how much of a draft to keep."""

    def __init__(self, row: Row, accept: Accept, report: Report) -> None:
        super().__init__([row])
        self._accept, self._report = accept, report
        self._logprobs: list[float] = []

    def advance(self, drafts: Sequence[Ids], verdicts: Sequence[Verdict]) -> Moves:
        (row,) = self.rows
        draft, verdict = drafts[row.slot], verdicts[row.slot]
        tokens = row.rules.until_stop(row.output, self._accept(row, draft, verdict)) if verdict.ids else ()
        if self._report.logprobs:
            self._logprobs += token_logprobs(row, verdict, tokens)
        if not tokens:  # a forced prefix is longer than a block
            row.cached += verdict.read
            return []
        if self._report.trace:
            forced = () if self.trace else row.output
            self.trace.append(Step(forced + tokens[:-1], draft[len(tokens) - 1 :], tokens[-1]))
        verdict.extend(row, draft, tokens)
        if row.rules.finished(row.output):
            self.hypotheses = [Hypothesis(row.output, tuple(self._logprobs))]
        return []


def token_logprobs(row: Row, verdict: Verdict, tokens: Ids) -> list[float]:
    """The model's own log-probabilities of the forced tokens that a call read, and then of `tokens`."""
    every = row.output[row.cached : row.cached + verdict.read] + tokens
    if row.needs == "logits":
        logits = verdict.arrays["logits"][: len(every)].astype(np.float64)
        logits -= logits.max(axis=1, keepdims=True)
        return list((logits[range(len(every)), every] - np.log(np.exp(logits).sum(axis=1))).tolist())
    values: list[float] = verdict.arrays["target_logprobs"][: len(every)].tolist()
    if tokens and row.cached + len(every) - 1 not in row.rules.forced:  # the one token that was not known
        place = np.argmax(verdict.arrays["top_ids"][len(every) - 1] == tokens[-1])
        values[-1] = float(verdict.arrays["top_logprobs"][len(every) - 1, place])
    return values
