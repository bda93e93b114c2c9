"""From a benchmark's rows to its report, which compares them and says what to deploy.

docs/measuring.md defines each field.
"""

import os
import platform
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Literal

import psutil

from seqdraft.engines.host import processor_name
from seqdraft.evaluation.bench import Bench, Entry
from seqdraft.evaluation.figures import Figures, Item, own_figures
from seqdraft.evaluation.quality import Scorer
from seqdraft.evaluation.systems import Machine, SystemOutput

LIBRARIES = ("seqdraft", "onnxruntime", "onnxruntime-gpu", "tensorrt", "tensorrt-rtx")
PEER_LIBRARIES = {
    "ctranslate2": ("ctranslate2",),
    "transformers": ("transformers", "torch"),
    "faster-whisper": ("faster-whisper", "ctranslate2"),
}
CTRANSLATE2 = ("ctranslate2", "faster-whisper")
TUNING = ("OMP_", "GOMP_", "KMP_", "MKL_", "CT2_")  # environment variables that change a library's speed
MIN_AGREEMENT = 0.9  # of the outputs. An fp32 row that agrees with the first on fewer has more than numerical ties


@dataclass
class Recommendation:
    goal: Literal["keeps_fp32", "fastest", "lowest_latency"]  # the last only where no row is within the limit
    name: str  # of its row
    command: list[str]  # the words of a command line that runs it; none for a server that is already running


def choose(
    systems: Sequence[Figures],
    beams: int,
    command: Callable[[Figures], list[str]],
    max_latency_ms: float | None = None,
) -> list[Recommendation]:
    """The most throughput among our own rows that search as the user asked, and whose p99 is within the limit.

    Only an exact fp32 row keeps fp32's output. A lower precision that agrees on these inputs may not on the next.
    """
    ours = [system for system in systems if not system.peer and system.error is None and system.beams == beams]
    within = [system for system in ours if max_latency_ms is None or system.p99 <= max_latency_ms]
    if not within:
        nearest = min(ours, key=lambda system: system.p99)
        return [Recommendation("lowest_latency", nearest.name, command(nearest))]
    within.sort(key=lambda system: -(system.requests_per_second or 0))
    exact = [each for each in within if each.library == "seqdraft" and each.precision == "fp32" and not each.lossy]
    exact = [each for each in exact if each.identical_to_fp32 is None or each.identical_to_fp32 >= MIN_AGREEMENT]
    return [
        *(Recommendation("keeps_fp32", system.name, command(system)) for system in exact[:1]),
        Recommendation("fastest", within[0].name, command(within[0])),
    ]


@dataclass(kw_only=True)
class Report:
    """`repeats`, `batch_size` and `machine` are the first row's."""

    format_version: int = 1
    model: str
    precision: str
    inputs: int
    repeats: int
    batch_size: int | None
    options: dict[str, Any]
    machine: dict[str, Any]
    devices: list[dict[str, Any]]
    versions: dict[str, str]
    scored_against: str | None = None
    fp32_quality: dict[str, float] | None = None
    notes: list[str] = field(default_factory=list)
    systems: list[Figures]
    max_latency_ms: float | None = None
    choices: list[Recommendation] = field(default_factory=list)


def report_of(entries: Sequence[Entry], model: str, inputs: int, options: Mapping[str, Any]) -> Report:
    """With each row's own figures, and no comparisons between them."""
    machines = dict.fromkeys(entry.machine for entry in entries)
    precisions = dict.fromkeys(entry.precision for entry in entries if entry.library in ("seqdraft", "server"))
    sizes = {entry.batch_size for entry in entries}
    systems = []
    for entry in entries:
        setup = [entry.machine.device] * (len(machines) > 1) + [f"batch {entry.batch_size}"] * (len(sizes) > 1)
        setup += [f"{entry.clients} client{'s' * (entry.clients > 1)}"] if entry.clients else []
        label = f"{entry.precision} {entry.name}" if len(precisions) > 1 else entry.name
        systems.append(own_figures(entry, label, ", ".join(setup)))
    return Report(
        model=model,
        precision=",".join(precisions),
        inputs=inputs,
        repeats=len(entries[0].outputs) // inputs,
        batch_size=entries[0].batch_size,
        options=dict(options),
        machine=_machine(entries[0].machine),
        devices=[{name: getattr(each, name) for name in ("device", "hardware", "driver")} for each in machines],
        versions=_versions(entries),
        systems=systems,
    )


def summarise(
    benches: Sequence[Bench],
    scorer: Scorer | None = None,
    fp32: Sequence[SystemOutput] | None = None,
    notes: Sequence[str] = (),
) -> Report:
    """`benches` have the same inputs. `fp32` is the full-precision output, where only lower precisions were timed."""
    workload, limit, beams = benches[0].workload, benches[0].limit, benches[0].beams
    copies, count, manifest = workload.copies(limit), len(workload.texts), workload.bundle.manifest
    entries = [entry for bench in benches for entry in bench.entries]
    report = report_of(entries, manifest.origin.model, count, {**workload.options, "max_new_tokens": limit})
    plain = [output.text for output in entries[0].outputs[:count]]
    ran = [(entry, figures) for entry, figures in zip(entries, report.systems, strict=True) if entry.error is None]
    # Of each library's rows that are otherwise alike, the first is the one that does not draft.
    undrafted = {_kind(entry, entry.machine): entry for entry, _ in reversed(ran) if entry.library == "seqdraft"}
    rivals = {_kind(entry, entry.machine.gpu): figures for entry, figures in ran if entry.library in CTRANSLATE2}
    full = {entry.beams: entry.outputs[:count] for entry in undrafted.values() if entry.precision == "fp32"}
    several = "," in report.precision or len(report.devices) > 1
    standards: Mapping[int, Sequence[SystemOutput]] = {beams: fp32} if fp32 else full if several else {}
    for entry, figures in ran:
        figures.speed_over_greedy = _speed(figures) / _speed(report.systems[0])
        own = entry  # transformers has no int8, and is then held to the rows beside which it ran
        if _kind(own, entry.machine) not in undrafted:
            own = replace(entry, precision=next(e.precision for e in entries if e.machine == entry.machine))
        if rival := rivals.get(_kind(own, entry.machine.gpu)):
            figures.speed_over_ctranslate2 = _speed(figures) / _speed(rival)
            if figures.decode_seconds and rival.decode_seconds:
                figures.decode_speed_over_ctranslate2 = rival.decode_seconds / figures.decode_seconds
        figures.identical_to_greedy = _identical(
            entry, undrafted[_kind(replace(own, beams=1), own.machine)].outputs[:count]
        )
        if entry.beams > 1:
            figures.identical_to_beam = _identical(entry, undrafted[_kind(own, own.machine)].outputs[:count])
        if standard := standards.get(entry.beams):
            figures.identical_to_fp32 = _identical(entry, standard)
        outputs = entry.outputs[:count]
        for index, output in enumerate(outputs):
            unchanged = copies is not None and output.text.split() == copies[index].split()
            figures.outputs.append(Item(output.text, len(output.token_ids), output.steps, unchanged))
        figures.unchanged = sum(item.unchanged for item in figures.outputs) / count if copies else None
        figures.quality = scorer([output.text for output in outputs], plain) if scorer else None
    report.scored_against = ("references" if scorer.references else "greedy") if scorer else None
    report.fp32_quality = scorer([output.text for output in fp32], plain) if scorer and fp32 else None
    report.notes = list(notes)
    return report


def _kind(entry: Entry, place: object) -> tuple[object, ...]:
    """What two rows must share to be compared. `place` is a machine, or for a peer only its GPU."""
    return place, entry.batch_size, entry.clients, entry.precision, entry.beams


def _speed(figures: Figures) -> float:
    return figures.requests_per_second or 0


def _identical(entry: Entry, expected: Sequence[SystemOutput]) -> float:
    """The share of inputs whose token ids were the expected ones in every repeat."""
    outputs, count = entry.outputs, len(expected)
    same = [all(out.token_ids == want.token_ids for out in outputs[i::count]) for i, want in enumerate(expected)]
    return sum(same) / count


def _machine(machine: Machine) -> dict[str, Any]:
    return {
        "device": machine.device,
        "hardware": machine.hardware,
        "processor": processor_name(),
        "threads": machine.threads,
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
