"""What to deploy, going by a benchmark's figures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from seqdraft.evaluation.figures import Figures

TIES_ASIDE = 0.9  # of the outputs. An fp32 row that agrees with the first on fewer has more than numerical ties


@dataclass
class Choice:
    goal: Literal["keeps_fp32", "fastest", "lowest_latency"]  # the last only where no row is within the limit
    name: str  # of its row
    command: list[str]  # the words of a command line that runs it; none for a server that is already running


def choose(
    systems: Sequence["Figures"],
    beams: int,
    command: Callable[["Figures"], list[str]],
    max_latency_ms: float | None = None,
) -> list[Choice]:
    """The most throughput among our own rows that search as the user asked, and whose p99 is within the limit.

    Only an exact fp32 row keeps fp32's output. A lower precision that agrees on these inputs may not on the next.
    """
    ours = [system for system in systems if not system.peer and system.error is None and system.beams == beams]
    within = [system for system in ours if max_latency_ms is None or _p99(system) <= max_latency_ms]
    if not within:
        nearest = min(ours, key=_p99)
        return [Choice("lowest_latency", nearest.name, command(nearest))]
    within.sort(key=lambda system: -(system.requests_per_second or 0))
    exact = [each for each in within if each.library == "seqdraft" and each.precision == "fp32" and not each.lossy]
    exact = [each for each in exact if each.identical_to_fp32 is None or each.identical_to_fp32 >= TIES_ASIDE]
    return [
        *(Choice("keeps_fp32", system.name, command(system)) for system in exact[:1]),
        Choice("fastest", within[0].name, command(within[0])),
    ]


def _p99(system: "Figures") -> float:
    return (system.latency_ms or {})["p99"]
