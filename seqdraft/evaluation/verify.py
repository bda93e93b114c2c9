"""Comparing each drafter's output with what it should be."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from seqdraft.errors import Option, OptionError
from seqdraft.evaluation.judge import Difference, Mismatch
from seqdraft.evaluation.tasks import task_of
from seqdraft.evaluation.workload import BEAMS, Workload
from seqdraft.generator import Generator

FIXED_BLOCK = 8  # left to itself, a drafter that does not pay is never asked, and so would not be checked


@dataclass(frozen=True)
class Check:
    name: str
    against: Literal["transformers", "greedy"]
    tokens_per_step: float
    differences: dict[int, Difference]  # by the input's index


class Verification:
    """Building one checks the options and the inputs. Without an oracle, greedy is the only standard."""

    def __init__(self, workload: Workload, generator: Generator, drafters: Sequence[str] = ()) -> None:
        workload.allow("verify", BEAMS)
        self.workload, self._exact = workload, generator.precision == "fp32"
        self.judge = judge = task_of(workload.bundle).judge(workload, generator)
        self.runs: dict[str, dict[str, Any]] = {}
        for beams in judge.beam_counts:
            for name, options in _runs(workload, drafters or (*generator.drafters, "auto"), beams):
                self.runs[f"{name}, beam {beams}" if name in self.runs else name] = judge.checked(options)

    def prepare(self, oracle: Any, advance: Callable[[], None] = lambda: None) -> list[Mismatch]:
        """`oracle` is the task's, or None."""
        self._has_oracle = oracle is not None
        if oracle is None and max(self.judge.beam_counts) > 1:
            raise OptionError("Beams can be checked only against transformers. Pass ", Option("num_beams", 1), ".")
        return self.judge.prepare(oracle, next(iter(self.runs.values())), advance)

    def checks(self) -> Iterator[Check]:
        """One for each run. Below fp32, drafters are held to the bundle's greedy output, unless there are beams."""
        greedy: list[Any] = []
        for name, options in self.runs.items():
            results, beams = self.judge.run(options), options["num_beams"] > 1
            rate = sum(len(result.token_ids) for result in results) / sum(result.steps for result in results)
            if name == "greedy":
                greedy = results
            if self._has_oracle and (name == "greedy" or self._exact or beams):
                found = (self.judge.against_oracle(*each, beams=beams) for each in enumerate(results))
                yield Check(name, "transformers", rate, _by_index(found))
            elif name != "greedy":
                found = (self.judge.against_greedy(*each, greedy[each[0]]) for each in enumerate(results))
                yield Check(name, "greedy", rate, _by_index(found))


def _by_index(found: Iterator[Difference | None]) -> dict[int, Difference]:
    return {index: difference for index, difference in enumerate(found) if difference}


def _runs(workload: Workload, drafters: Sequence[str], beams: int) -> Iterator[tuple[str, dict[str, Any]]]:
    options = workload.search_options(beams)
    yield f"beam {beams}" if beams > 1 else "greedy", options | {"drafter": "none", "block_size": None}
    block = min(FIXED_BLOCK, workload.bundle.manifest.capacity.block)
    for drafter in (drafter for drafter in drafters if drafter != "none"):
        yield drafter, options | {"drafter": drafter}
        if options.get("block_size") is None and drafter != "auto":
            yield f"{drafter}, block {block}", options | {"drafter": drafter, "block_size": block}
