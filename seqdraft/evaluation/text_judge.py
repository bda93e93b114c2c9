"""Judging a text's tokens by transformers' scores."""

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from seqdraft.evaluation.beam_trail import BeamTrail
from seqdraft.evaluation.judge import FAR, TIE, Difference, Judge, Mismatch, first_difference
from seqdraft.evaluation.oracle import Oracle
from seqdraft.evaluation.workload import Workload
from seqdraft.generator import Generator
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.result import Result
from seqdraft.runtime.settings.options import as_tuple

CLOSE_CALL = 1e-4  # between two other beams. Narrower than a tie, since a long search has many chances of one


class TextJudge(Judge):
    sources: list[list[int]]

    def __init__(self, workload: Workload, generator: Generator) -> None:
        super().__init__(workload, generator)
        self.sources = workload.sources(self._text)
        self._by_scores, self._by_beams = cache(self._against_scores), cache(self._against_beams)  # runs err together

    def checked(self, options: dict[str, Any]) -> dict[str, Any]:
        self._generator.generate([], **options)
        return options

    def prepare(self, oracle: Oracle | None, plain: Mapping[str, Any], advance: Callable[[], None]) -> list[Mismatch]:
        """The oracle reads our source ids, so a tokenizer's fault shows only once."""
        self._oracle, self._plain, mismatches = oracle, plain, []
        if oracle is None:
            self.expected = [result.token_ids for result in self.run(plain)]
            return []
        for index, (text, source) in enumerate(zip(self.workload.texts, self.sources, strict=True)):
            self.expected.append(output := oracle.generate(source))
            if source != (ids := oracle.encode(text)):
                mismatches.append(Mismatch(index, "source ids", source, ids))
            if (ours := self._text.decode(output)) != (theirs := oracle.decode(output)):
                mismatches.append(Mismatch(index, "output text", ours, theirs))
            advance()
        return mismatches

    def run(self, options: Mapping[str, Any]) -> list[Result]:
        return self._generator.generate(self.workload.texts, **options)

    def against_oracle(self, index: int, result: Result, *, beams: bool) -> Difference | None:
        if result.token_ids == self.expected[index]:
            return None
        return (self._by_beams if beams else self._by_scores)(index, tuple(result.token_ids))

    def _against_scores(self, index: int, output: Ids) -> Difference:
        """Every token is judged given the output's own earlier ones, so that a tie cannot hide a later fault."""
        assert self._oracle is not None
        scores, exact = self._oracle.scores(self.sources[index], output), self._generator.precision == "fp32"
        harmless = []
        for place, (row, token) in enumerate(zip(scores, output, strict=False)):
            if (best := int(row.argmax())) != token:
                behind = float(row[best] - row[token])
                if not behind <= (TIE["fp32"] if exact else FAR):
                    return Difference("fault", output[:place], token, best, _margin(row), behind)
                harmless.append(
                    Difference("tie" if exact else "rounding", output[:place], token, best, _margin(row), behind)
                )
        if len(scores) > len(output):
            return Difference("fault", output, None, int(scores[len(output)].argmax()))
        if len(scores) < len(output):
            return Difference("fault", output[: len(scores)], output[len(scores)], None)
        return harmless[0]

    def _against_beams(self, index: int, output: Ids) -> Difference:
        """The output must keep the rules, and have lost transformers' search only narrowly or after a close call."""
        assert self._oracle is not None
        source, winner = self.sources[index], tuple(self.expected[index])
        scores = self._oracle.scores(source, output)
        for place, (row, token) in enumerate(zip(scores, output, strict=False)):
            if row[token] == -math.inf:
                return Difference("fault", output[:place], token, int(row.argmax()), behind=math.inf)
        place, found, expected = first_difference(output, winner)
        if len(scores) != len(output):
            return Difference("fault", output[:place], found, expected)
        trail = BeamTrail(output, self.settings.beams, as_tuple(self.settings.constraints.eos_token_id))
        self._oracle.watch_beams(source, trail.observe)
        parting = trail.parting(winner)
        if self._generator.precision == "fp32":
            kind: Any = "tie" if parting.behind <= TIE["fp32"] or parting.closest <= CLOSE_CALL else "fault"
        else:
            kind = "rounding" if parting.behind <= FAR else "fault"
        return Difference(kind, output[:place], found, expected, parting=parting)

    def against_greedy(self, index: int, result: Result, greedy: Result) -> Difference | None:
        if (output := result.token_ids) == greedy.token_ids:
            return None
        place, found, expected = first_difference(output, greedy.token_ids)
        before, margin = tuple(output[:place]), None
        if found is None or expected is None:
            return Difference("fault", before, found, expected)
        if self._oracle is not None and len(scores := self._oracle.scores(self.sources[index], before)) > place:
            margin, behind = _margin(scores[place]), abs(float(scores[place, expected] - scores[place, found]))
        else:
            behind = abs(self._logprob(index, (*before, expected)) - self._logprob(index, (*before, found)))
        kind: Any = "tie" if behind <= TIE[self._generator.precision] else "fault"
        return Difference(kind, before, found, expected, margin, behind)

    def _logprob(self, index: int, output: Ids) -> float:
        """The bundle's own, of the last token."""
        options = {**self._plain, "target_prefix": output, "logprobs": True, "max_new_tokens": 1}
        result = self._generator.generate(self.workload.texts[index], **options)
        return (result.logprobs or [])[len(output) - 1]


def _margin(scores: np.ndarray) -> float:
    """Between the top two of [vocabulary]. Infinite where a token is forced."""
    second, first = np.partition(scores, -2)[-2:]
    return float(first - second)
