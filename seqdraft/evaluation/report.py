"""From a benchmark's raw turns to its figures. docs/measuring.md defines each field."""

import os
import platform
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np
import psutil

from seqdraft.engines.ort.cpu import processor_name
from seqdraft.evaluation.bench import Bench, Entry
from seqdraft.evaluation.choice import Choice
from seqdraft.evaluation.quality import QualityJudge
from seqdraft.evaluation.systems import SystemOutput
from seqdraft.evaluation.workload import VARIABLE
from seqdraft.runtime.request.tokenizer import Text

LIBRARIES = ("seqdraft", "onnxruntime", "onnxruntime-gpu", "tensorrt", "tensorrt-rtx")
PEER_LIBRARIES = {
    "ctranslate2": ("ctranslate2",),
    "transformers": ("transformers", "torch"),
    "faster-whisper": ("faster-whisper", "ctranslate2"),
}
TUNING = ("OMP_", "GOMP_", "KMP_", "MKL_", "CT2_")  # environment variables that change a library's speed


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

    name: str
    library: str
    drafter: str | None
    precision: str
    beams: int
    lossy: bool
    options: dict[str, Any]
    error: str | None
    notes: list[str]
    seconds: float | None = None
    latency_ms: dict[str, float] | None = None
    tokens: int | None = None
    tokens_per_second: float | None = None
    tokens_per_step: float | None = None
    speed_over_greedy: float | None = None
    speed_over_ctranslate2: float | None = None
    time_split_seconds: dict[str, float] | None = None
    decode_seconds: float | None = None
    decode_speed_over_ctranslate2: float | None = None
    peak_memory_bytes: int | None = None
    identical_to_greedy: float | None = None
    identical_to_beam: float | None = None
    identical_to_fp32: float | None = None
    unchanged: float | None = None
    quality: dict[str, float] | None = None
    call_seconds: list[float] = field(default_factory=list)
    outputs: list[Item] = field(default_factory=list)


@dataclass(kw_only=True)
class Report:
    format_version: int = 1
    model: str
    precision: str
    inputs: int
    repeats: int
    batch_size: int
    options: dict[str, Any]
    machine: dict[str, Any]
    versions: dict[str, str]
    scored_against: str | None
    fp32_quality: dict[str, float] | None
    notes: list[str]
    systems: list[Figures]
    choices: list[Choice] = field(default_factory=list)


def summarise(
    bench: Bench,
    scorer: QualityJudge | None = None,
    fp32: Sequence[SystemOutput] | None = None,
    notes: Sequence[str] = (),
) -> Report:
    """`fp32` is the full-precision output, where only lower precisions were timed."""
    workload = bench.workload
    text, count = Text(workload.bundle), len(workload.texts)
    # A tokenizer normalises what it reads, so an exact copy need not have the source's very characters.
    speech = workload.bundle.manifest.architecture.audio is not None
    copies = [
        None if speech else text.decode(text.encode(item, bench.limit, target=True)[0]).split()
        for item in workload.texts
    ]
    greedy = bench.entries[0]
    plain = [output.text for output in greedy.outputs[:count]]
    # Of each library's rows at one precision and beam, the first is the one that does not draft.
    first = {(entry.library, entry.precision, entry.beams): entry for entry in reversed(bench.entries) if entry.turns}
    several = len(bench.workloads) > 1
    systems = [_own_figures(entry, several) for entry in bench.entries]
    for entry, figures in zip(bench.entries, systems, strict=True):
        if entry.error is not None:
            continue
        outputs = entry.outputs[:count]
        figures.speed_over_greedy = _seconds(greedy) / _seconds(entry)
        precision = entry.precision if entry.precision in bench.workloads else greedy.precision
        if rival := first.get(("faster-whisper" if speech else "ctranslate2", precision, entry.beams)):
            figures.speed_over_ctranslate2 = _seconds(rival) / _seconds(entry)
            if figures.decode_seconds:
                figures.decode_speed_over_ctranslate2 = _spent(rival, "decode") / figures.decode_seconds
        figures.identical_to_greedy = _identical(entry, first["seqdraft", precision, 1].outputs[:count])
        if entry.beams > 1:
            figures.identical_to_beam = _identical(entry, first["seqdraft", precision, entry.beams].outputs[:count])
        if several and (full := first.get(("seqdraft", "fp32", entry.beams))):
            figures.identical_to_fp32 = _identical(entry, full.outputs[:count])
        elif fp32 and entry.beams == bench.beams:
            figures.identical_to_fp32 = _identical(entry, fp32)
        for output, copy in zip(outputs, copies, strict=True):
            figures.outputs.append(Item(output.text, len(output.token_ids), output.steps, output.text.split() == copy))
        figures.unchanged = None if speech else sum(item.unchanged for item in figures.outputs) / count
        figures.quality = scorer([output.text for output in outputs], plain) if scorer else None
    return Report(
        model=workload.bundle.manifest.origin.model,
        precision=",".join(bench.workloads),
        inputs=count,
        repeats=len(greedy.outputs) // count,
        batch_size=workload.options["batch_size"],
        options={**workload.options, "max_new_tokens": bench.limit},
        machine=_machine(bench),
        versions=_versions(bench.entries),
        scored_against=("references" if scorer.references else "greedy") if scorer else None,
        fp32_quality=scorer([output.text for output in fp32], plain) if scorer and fp32 else None,
        notes=list(notes),
        systems=systems,
    )


def _own_figures(entry: Entry, several: bool) -> Figures:
    """`several` says that the run has more than one precision."""
    labels = ("name", "library", "drafter", "precision", "beams", "lossy", "error")
    options = {name: entry.options[name] for name in VARIABLE if entry.options.get(name) is not None}
    figures = Figures(**{label: getattr(entry, label) for label in labels}, options=options, notes=list(entry.notes))
    figures.name = f"{entry.precision} {entry.name}" if several else entry.name
    if entry.error is not None:
        return figures
    figures.call_seconds = [turn.seconds for turn in entry.turns]
    figures.seconds = seconds = _seconds(entry)
    figures.latency_ms = {f"p{rank}": 1000 * float(np.percentile(figures.call_seconds, rank)) for rank in (50, 90, 99)}
    figures.tokens = tokens = sum(len(output.token_ids) for output in entry.outputs)
    figures.tokens_per_second = tokens / seconds
    figures.peak_memory_bytes = max(turn.peak_bytes for turn in entry.turns)
    if "decode" in entry.turns[0].timings:
        figures.decode_seconds = _spent(entry, "decode")
    if steps := sum(output.steps or 0 for output in entry.outputs):
        figures.tokens_per_step = tokens / steps
        split = {part: _spent(entry, part) for part in ("encode", "draft", "verify")}
        figures.time_split_seconds = split | {"host": seconds - sum(split.values())}  # tokenising included
    if not all(turn.settled for turn in entry.turns):
        figures.notes.append("Its threads kept spinning between turns, which slows the others. Unset OMP_WAIT_POLICY.")
    return figures


def _seconds(entry: Entry) -> float:
    return sum(turn.seconds for turn in entry.turns)


def _spent(entry: Entry, part: str) -> float:
    return sum(turn.timings[part] for turn in entry.turns)


def _identical(entry: Entry, expected: Sequence[SystemOutput]) -> float:
    """The share of inputs whose token ids were the expected ones in every repeat."""
    outputs, count = entry.outputs, len(expected)
    same = [all(out.token_ids == want.token_ids for out in outputs[i::count]) for i, want in enumerate(expected)]
    return sum(same) / count


def _machine(bench: Bench) -> dict[str, Any]:
    return {
        "device": bench.machine.device,
        "hardware": bench.hardware,
        "processor": processor_name(),
        "threads": bench.machine.threads,
        "memory_bytes": psutil.virtual_memory().total,
        "system": f"{platform.system()} {platform.machine()}",
        "environment": {name: value for name, value in sorted(os.environ.items()) if name.startswith(TUNING)},
    }


def _versions(entries: Sequence[Entry]) -> dict[str, str]:
    versions = {"python": platform.python_version()}
    peers = [name for entry in entries if entry.error is None for name in PEER_LIBRARIES.get(entry.library, ())]
    for name in (*LIBRARIES, *peers):
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions
