"""What to deploy, going by a benchmark's figures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from seqdraft.evaluation.report import Figures


@dataclass
class Choice:
    goal: Literal["keeps_fp32", "fastest"]
    name: str  # of its row
    command: list[str]  # the words of a command line that runs it


def choose(systems: Sequence["Figures"], beams: int, command: Callable[["Figures"], list[str]]) -> list[Choice]:
    """Among our own rows that search as the user asked.

    Only an exact fp32 row keeps fp32's output. A lower precision that agrees on these inputs may not on the next.
    """
    ours = [system for system in systems if system.library == "seqdraft" and system.beams == beams]
    ours.sort(key=lambda system: system.seconds or 0)
    exact = [system for system in ours if system.precision == "fp32" and not system.lossy]
    return [
        *(Choice("keeps_fp32", system.name, command(system)) for system in exact[:1]),
        Choice("fastest", ours[0].name, command(ours[0])),
    ]
