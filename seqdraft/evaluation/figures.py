"""One row's own figures, from its turns. docs/measuring.md defines each field."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np

from seqdraft.evaluation.bench import Entry
from seqdraft.evaluation.systems import Timing
from seqdraft.evaluation.workload import VARIABLE


@dataclass
class Item:
    """What a system wrote for one input."""

    text: str
    tokens: int
    steps: int | None
    unchanged: bool


@dataclass(kw_only=True)
class Figures:
    """One system's. Those that do not apply to it are None, and all are if it has an `error`."""

    name: str  # unique in its report: the label, and then the setup
    label: str
    setup: str  # whichever of the device, batch size and clients differ among the report's rows
    library: str
    drafter: str | None
    device: str
    kernels: str | None
    precision: str
    batch_size: int | None
    clients: int | None
    beams: int
    lossy: bool
    options: dict[str, Any]
    error: str | None
    notes: list[str]
    requests: int | None = None
    seconds: float | None = None
    requests_per_second: float | None = None
    latency_ms: dict[str, float] | None = None
    first_token_ms: dict[str, float] | None = None
    between_tokens_ms: dict[str, float] | None = None
    tokens: int | None = None
    tokens_per_second: float | None = None
    tokens_per_step: float | None = None
    speed_over_greedy: float | None = None
    speed_over_ctranslate2: float | None = None
    time_split_seconds: dict[str, float] | None = None
    decode_seconds: float | None = None
    decode_speed_over_ctranslate2: float | None = None
    peak_memory_bytes: int | None = None
    peak_gpu_memory_bytes: int | None = None
    identical_to_greedy: float | None = None
    identical_to_beam: float | None = None
    identical_to_fp32: float | None = None
    unchanged: float | None = None
    quality: dict[str, float] | None = None
    call_seconds: list[float] = field(default_factory=list)
    outputs: list[Item] = field(default_factory=list)

    @property
    def peer(self) -> bool:
        return self.library not in ("seqdraft", "server")

    @property
    def p99(self) -> float:
        return (self.latency_ms or {})["p99"]


def own_figures(entry: Entry, label: str, setup: str) -> Figures:
    """Those that need no other row."""
    copied = ("library", "drafter", "kernels", "precision", "batch_size", "clients", "beams", "lossy", "error")
    figures = Figures(
        name=f"{label} ({setup})" if setup else label,
        label=label,
        setup=setup,
        device=entry.machine.device,
        options={name: entry.options[name] for name in VARIABLE if entry.options.get(name) is not None},
        notes=list(entry.notes),
        **{name: getattr(entry, name) for name in copied},
    )
    if entry.error is not None:
        return figures
    outputs, every = entry.outputs, (*entry.turns, *entry.batches)
    figures.call_seconds = [turn.seconds for turn in entry.turns]
    figures.requests, figures.seconds = len(outputs), (seconds := sum(figures.call_seconds))
    figures.requests_per_second = len(outputs) / seconds
    timings = _timings(entry)
    figures.latency_ms = _percentiles([each.seconds for each in timings])
    figures.first_token_ms = _percentiles([first for _, first, _ in timings if first is not None])
    gaps = [max(0, whole - first) / (count - 1) for whole, first, count in timings if first and count and count > 1]
    figures.between_tokens_ms = _percentiles(gaps)
    if tokens := sum((out.timing.tokens or 0) if out.timing else len(out.token_ids) for out in outputs):
        figures.tokens, figures.tokens_per_second = tokens, tokens / seconds
    figures.peak_memory_bytes = _most([turn.peak_bytes for turn in every])
    figures.peak_gpu_memory_bytes = _most([turn.gpu_bytes for turn in every])
    if "decode" in entry.turns[0].timings:
        figures.decode_seconds = _spent(entry, "decode")
    if steps := sum(output.steps or 0 for output in outputs):
        figures.tokens_per_step = tokens / steps
        split = {part: _spent(entry, part) for part in ("encode", "draft", "verify")}
        figures.time_split_seconds = split | {"host": seconds - sum(split.values())}  # tokenising included
    if not all(turn.settled for turn in entry.turns):
        figures.notes.append("Its threads kept spinning between turns, which slows the others. Unset OMP_WAIT_POLICY.")
    return figures


def _timings(entry: Entry) -> list[Timing]:
    """Of each client's request, or else of each batch. Only the first pass has times for its first tokens."""
    if entry.clients:
        return [output.timing for output in entry.outputs if output.timing]
    return [
        Timing(turn.seconds, first and first.seconds, max(len(output.token_ids) for output in turn.outputs))
        for turn, first in zip_longest(entry.batches or entry.turns, entry.first_tokens)
    ]


def _percentiles(seconds: Sequence[float]) -> dict[str, float] | None:
    return {f"p{rank}": 1000 * float(np.percentile(seconds, rank)) for rank in (50, 90, 99)} if seconds else None


def _most(values: Sequence[int | None]) -> int | None:
    return max((value for value in values if value is not None), default=None)


def _spent(entry: Entry, part: str) -> float:
    return sum(turn.timings[part] for turn in entry.turns)
