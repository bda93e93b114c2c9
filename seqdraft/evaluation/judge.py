"""What `verify` asks of a task, and the differences that it can find."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from seqdraft.evaluation.workload import Workload
from seqdraft.generator import Generator, session_of
from seqdraft.runtime.ids import Ids

# Logits this close may change places with the order of a sum. int8 sums are exact, so it has no ties.
TIE = {"fp32": 1e-3, "fp16": 0.1, "bf16": 0.5, "int8": -math.inf}
FAR = 5.0  # a lower precision does not explain a token that fp32 finds e^5 = 150 times less likely than its best


class BeamGap(NamedTuple):
    """How an output lost transformers' beam search, in log-probabilities.

    A close call at any level changes the rivals at every later one.
    """

    behind: float  # how far the output, or its start, fell short of going on or of winning
    closest: float  # the least gap until then between a candidate that was kept and one that was not


@dataclass(frozen=True)
class Difference:
    """Where one output departs from the expected one: at its first fault, or else at its first difference."""

    kind: Literal["tie", "rounding", "fault"]
    before: Ids  # the output up to here
    found: int | None  # None where the output has ended
    expected: int | None
    margin: float | None = None  # between the top two logits, after the logits processors
    behind: float | None = None  # between the two tokens' logits
    window: int | None = None  # of speech, from 0
    times: tuple[tuple, tuple] | None = None  # a segment's start and end, found and expected, if the tokens agree
    beam_gap: BeamGap | None = None  # with beams


@dataclass(frozen=True)
class Mismatch:
    """The bundle's tokenizer and the checkpoint's disagree, which is always a fault."""

    index: int
    what: Literal["source ids", "output text"]
    found: Any
    expected: Any


class Judge(ABC):
    """Runs a task's inputs, and tells a numerical tie from a fault. Building one checks the inputs."""

    def __init__(self, workload: Workload, generator: Generator) -> None:
        self.workload, self._generator, self._text = workload, generator, session_of(generator).text
        self.settings = workload.settings(self._text)
        self.beam_counts = [self.settings.beams.num_beams]  # the searches that are checked
        self.sources: list[Any] = []  # for the range check, with the outputs that they should give
        self.expected: list[list[int]] = []

    @abstractmethod
    def checked(self, options: dict[str, Any]) -> dict[str, Any]:
        """A run's options as they will be used, or an error that says why they cannot be."""

    @abstractmethod
    def prepare(self, oracle: Any, plain: Mapping[str, Any], advance: Callable[[], None]) -> list[Mismatch]:
        """Find the expected outputs. `plain` are the options of the first run, which has no drafts."""

    @abstractmethod
    def run(self, options: Mapping[str, Any]) -> list[Any]:
        """Each input's result, with `token_ids` and `steps`."""

    @abstractmethod
    def against_oracle(self, index: int, result: Any, *, beams: bool) -> Difference | None: ...

    @abstractmethod
    def against_greedy(self, index: int, result: Any, greedy: Any) -> Difference | None: ...


def first_difference(output: Sequence[int], other: Sequence[int]) -> tuple[int, int | None, int | None]:
    """-> its place, and each one's token there, or None where one has ended"""
    pairs = enumerate(zip([*output, None], [*other, None], strict=False))
    return next((place, *pair) for place, pair in pairs if pair[0] != pair[1])
