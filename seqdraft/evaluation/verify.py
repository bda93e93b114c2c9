"""Comparing each drafter's output with what it should be, and telling a numerical tie from a fault."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np

from seqdraft.errors import Option, OptionError
from seqdraft.evaluation.beam_trail import BeamTrail, Parting
from seqdraft.evaluation.oracle import Oracle
from seqdraft.evaluation.workload import BEAMS, Workload
from seqdraft.generator import Generator
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.result import Result
from seqdraft.runtime.settings.options import as_tuple
from seqdraft.runtime.text.tokenizer import Text

# Logits this close may change places with the order of a sum. int8 sums are exact, so it has no ties.
TIE = {"fp32": 1e-3, "fp16": 0.1, "bf16": 0.5, "int8": -math.inf}
FAR = 5.0  # a lower precision does not explain a token that fp32 finds e^5 = 150 times less likely than its best
CLOSE_CALL = 1e-4  # between two other beams. Narrower than a tie, since a long search has many chances of one
FIXED_BLOCK = 8  # left to itself, a drafter that does not pay is never asked, and so would not be checked


@dataclass(frozen=True)
class Difference:
    """Where one output departs from the expected one: at its first fault, or else at its first difference."""

    kind: Literal["tie", "rounding", "fault"]
    before: Ids  # the output up to here
    found: int | None  # None where the output has ended
    expected: int | None
    margin: float | None = None  # between the top two logits, after the settings' rules
    behind: float | None = None  # between the two tokens' logits
    window: int | None = None  # of speech, from 0
    times: tuple[tuple, tuple] | None = None  # a segment's start and end, found and expected, if the tokens agree
    parting: Parting | None = None  # with beams


@dataclass(frozen=True)
class Check:
    name: str
    against: Literal["transformers", "greedy"]
    tokens_per_step: float
    differences: dict[int, Difference]  # by the input's index


@dataclass(frozen=True)
class Mismatch:
    """The bundle's tokenizer and the checkpoint's disagree, which is always a fault."""

    index: int
    what: Literal["source ids", "output text"]
    found: Any
    expected: Any


class Verification:
    """Building one checks the options and the inputs. Without an oracle, greedy is the only standard."""

    def __init__(self, workload: Workload, generator: Generator, drafters: Sequence[str] = ()) -> None:
        workload.allow("verify", BEAMS)
        self.workload, self._generator, self._text = workload, generator, Text(workload.bundle)
        self.sources = workload.sources(self._text)
        self._settings = workload.settings(self._text)
        self.beams = self._settings.beams.num_beams
        self.runs = dict(runs_of(workload, drafters or (*generator.drafters, "auto"), self.beams))
        self._plain = next(iter(self.runs))  # the run without drafts
        for options in self.runs.values():
            generator.generate([], **options)
        self._oracle: Oracle | None = None
        self.expected: list[list[int]] = []
        self._judge = cache(self._against_beams if self.beams > 1 else self._against_oracle)  # drafters err together

    def prepare(self, oracle: Oracle | None, advance: Callable[[], None] = lambda: None) -> list[Mismatch]:
        """Find the expected outputs. The oracle reads our source ids, so a tokenizer's fault shows only once."""
        self._oracle, mismatches = oracle, []
        if oracle is None:
            if self.beams > 1:
                raise OptionError("Beams can be checked only against transformers. Pass ", Option("num_beams", 1), ".")
            self.expected = [result.token_ids for result in self._generate(self._plain)]
            return []
        for index, (text, source) in enumerate(zip(self.workload.texts, self.sources, strict=True)):
            self.expected.append(output := oracle.generate(source))
            if source != (ids := oracle.encode(text)):
                mismatches.append(Mismatch(index, "source ids", source, ids))
            if (ours := self._text.decode(output)) != (theirs := oracle.decode(output)):
                mismatches.append(Mismatch(index, "output text", ours, theirs))
            advance()
        return mismatches

    def checks(self) -> Iterator[Check]:
        """One for each run. Below fp32, drafters are held to the bundle's greedy output, unless there are beams."""
        greedy = self.expected
        for name in self.runs:
            if name == self._plain and self._oracle is None:
                continue
            results = self._generate(name)
            outputs = [result.token_ids for result in results]
            rate = sum(map(len, outputs)) / sum(result.steps for result in results)
            if name == self._plain:
                greedy = outputs
            if self._oracle is not None and (
                name == self._plain or self._generator.precision == "fp32" or self.beams > 1
            ):
                found = {i: self._judge(i, tuple(ids)) for i, ids in enumerate(outputs) if ids != self.expected[i]}
                yield Check(name, "transformers", rate, found)
            else:
                found = {
                    i: self._against_greedy(i, ids, greedy[i]) for i, ids in enumerate(outputs) if ids != greedy[i]
                }
                yield Check(name, "greedy", rate, found)

    def _generate(self, name: str) -> list[Result]:
        return self._generator.generate(self.workload.texts, **self.runs[name])

    def _against_oracle(self, index: int, output: Ids) -> Difference:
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
        place, found, expected = _first_difference(output, winner)
        if len(scores) != len(output):
            return Difference("fault", output[:place], found, expected)
        trail = BeamTrail(output, self._settings.beams, as_tuple(self._settings.constraints.eos_token_id))
        self._oracle.watch_beams(source, trail.observe)
        parting = trail.parting(winner)
        if self._generator.precision == "fp32":
            kind: Any = "tie" if parting.behind <= TIE["fp32"] or parting.closest <= CLOSE_CALL else "fault"
        else:
            kind = "rounding" if parting.behind <= FAR else "fault"
        return Difference(kind, output[:place], found, expected, parting=parting)

    def _against_greedy(self, index: int, output: Sequence[int], greedy: Sequence[int]) -> Difference:
        place, found, expected = _first_difference(output, greedy)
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
        options = self.runs[self._plain] | {"target_prefix": output, "logprobs": True, "max_new_tokens": 1}
        result = self._generator.generate(self.workload.texts[index], **options)
        return (result.logprobs or [])[len(output) - 1]


def runs_of(workload: Workload, drafters: Sequence[str], beams: int = 1) -> Iterator[tuple[str, dict[str, Any]]]:
    options = workload.search_options(beams)
    yield f"beam {beams}" if beams > 1 else "greedy", options | {"drafter": "none", "block_size": None}
    block = min(FIXED_BLOCK, workload.bundle.manifest.capacity.block)
    for drafter in (drafter for drafter in drafters if drafter != "none"):
        yield drafter, options | {"drafter": drafter}
        if options.get("block_size") is None and drafter != "auto":
            yield f"{drafter}, block {block}", options | {"drafter": drafter, "block_size": block}


def _first_difference(output: Sequence[int], other: Sequence[int]) -> tuple[int, int | None, int | None]:
    """-> its place, and each one's token there, or None where one has ended"""
    pairs = enumerate(zip([*output, None], [*other, None], strict=False))
    return next((place, *pair) for place, pair in pairs if pair[0] != pair[1])


def _margin(scores: np.ndarray) -> float:
    """Between the top two of [vocabulary]. Infinite where a token is forced."""
    second, first = np.partition(scores, -2)[-2:]
    return float(first - second)
