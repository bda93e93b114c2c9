"""Judging a text's tokens by transformers' scores."""

import math
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any

import numpy as np

from seqdraft.evaluation.judge import FAR, TIE, BeamGap, Difference, Judge, Mismatch, first_difference
from seqdraft.evaluation.oracle import Oracle
from seqdraft.evaluation.workload import Workload
from seqdraft.generator import Generator
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.processors.logarithms import log_softmax
from seqdraft.runtime.result import Result
from seqdraft.runtime.settings.groups import Beams
from seqdraft.runtime.settings.options import as_tuple

BEAM_TIE = 1e-4  # between two other beams. Narrower than a tie, since a long search has many chances of one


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
        """The output must be allowed, and have lost transformers' search only narrowly or after a close call."""
        assert self._oracle is not None
        source, winner = self.sources[index], tuple(self.expected[index])
        scores = self._oracle.scores(source, output)
        for place, (row, token) in enumerate(zip(scores, output, strict=False)):
            if row[token] == -math.inf:
                return Difference("fault", output[:place], token, int(row.argmax()), behind=math.inf)
        place, found, expected = first_difference(output, winner)
        if len(scores) != len(output):
            return Difference("fault", output[:place], found, expected)
        tracker = BeamTracker(output, self.settings.beams, as_tuple(self.settings.constraints.eos_token_id))
        self._oracle.watch_beams(source, tracker.observe)
        beam_gap = tracker.beam_gap(winner)
        if self._generator.precision == "fp32":
            kind: Any = "tie" if beam_gap.behind <= TIE["fp32"] or beam_gap.closest <= BEAM_TIE else "fault"
        else:
            kind = "rounding" if beam_gap.behind <= FAR else "fault"
        return Difference(kind, output[:place], found, expected, beam_gap=beam_gap)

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


class BeamTracker:
    """Follows one output through transformers' beam search, to learn where it was dropped and how narrowly.

    Give `observe` each level's beams and their scores, and then ask for the `beam_gap`.
    """

    def __init__(self, output: Ids, options: Beams, ends: Collection[int]) -> None:
        self._output, self._options, self._ends = output, options, ends
        self._totals: dict[Ids, float] = {(): 0.0}  # of the best candidates at every level
        self._dropped: float | None = None  # how far behind the output's start was when it left the beams
        self._closest = math.inf

    def observe(self, beams: list[Ids], scores: np.ndarray) -> None:
        """`scores` [beams, vocabulary] are log-probabilities after the logits processors."""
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

    def beam_gap(self, winner: Ids) -> BeamGap:
        if self._dropped is not None:
            return BeamGap(self._dropped, self._closest)
        # If the search stopped before the output ended, the output's start is all that has a score.
        reached = next(ids for end in range(len(self._output), -1, -1) if (ids := self._output[:end]) in self._totals)
        ours, theirs = (
            self._totals.get(ids, -math.inf) / max(1, len(ids)) ** self._options.length_penalty
            for ids in (reached, winner)
        )
        return BeamGap(abs(theirs - ours) * len(winner) ** self._options.length_penalty, self._closest)


def _margin(scores: np.ndarray) -> float:
    """Between the top two of [vocabulary]. Infinite where a token is forced."""
    second, first = np.partition(scores, -2)[-2:]
    return float(first - second)
