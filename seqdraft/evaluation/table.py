"""A benchmark's figures as plain text, 80 columns wide."""

import math
import shlex
import textwrap
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from seqdraft.evaluation.report import Figures, Report

WIDTH = 80
PARTS = ("encode", "draft", "verify", "host")

Column = tuple[str, str, Callable[[Figures], str]]  # two lines of heading, and a cell


def render(report: Report) -> str:
    systems = [system for system in report.systems if system.error is None]
    versions = ", ".join(f"{name}\N{NO-BREAK SPACE}{number}" for name, number in report.versions.items())
    head = [title(report), f"{report.machine['device']}: {report.machine['hardware']}", versions]
    notes = list(report.notes)
    if report.batch_size > 1:
        notes.append(f"A call has all {report.inputs} inputs, so a latency is the time for them all.")
    if any(system.beams > 1 for system in systems):
        notes.append("The peers used the same beam, and beam rows count as same against ours without drafts.")
    if any(system.lossy for system in systems):
        notes.append("Lossy rows used relaxed acceptance: their output need not be the model's own.")
    if report.scored_against == "greedy":
        notes.append("Scores are against our greedy output: they show how far a row departs from it, not its quality.")
    if report.fp32_quality:
        scores = ", ".join(f"{name} {score:.1f}" for name, score in report.fp32_quality.items())
        notes.append(f"Decoding in fp32 scores {scores}.")
    for system in report.systems:
        if system.options:
            given = (f"{name.replace('_', '-')}={value}" for name, value in system.options.items())
            notes.append(f"{system.name}: {', '.join(given)}")
        notes += [f"{system.name} did not run. {system.error}"] * (system.error is not None)
        notes += [f"{system.name}: {note}" for note in system.notes]
    blocks = [_wrap(head), _table(systems, _speed(systems)), _table(systems, _detail(systems))]
    blocks += [_wrap(_legend(systems)), _wrap(notes), *_choices(report, systems)]
    return "\n\n".join(block for block in blocks if block)


def title(report: Report) -> str:
    repeats = f", {report.repeats} repeats" if report.repeats > 1 else ""
    inputs = f"{report.inputs} input{'s' * (report.inputs > 1)}"
    return f"{report.model}, {report.precision}, {inputs}, batch size {report.batch_size}{repeats}"


def _legend(systems: Sequence[Figures]) -> list[str]:
    def has(figure: str) -> bool:
        return any(getattr(system, figure) is not None for system in systems)

    peer = "faster-whisper" if has("decode_seconds") else "CTranslate2"
    better = (
        "word errors in 100, after normalising"
        if "WER" in (systems[0].quality or ())
        else "scores out of 100; higher is nearer the standard"
    )
    meanings = {
        "p50, p90, p99: the time within which that percentage of calls end.": True,
        "tokens/s: output tokens a second. tokens/step: those for each call to the model; drafts raise it.": True,
        f"times greedy: speed over that of the row {systems[0].name}, which does not draft.": True,
        f"times CT2: speed over {peer}'s at the same precision.": has("speed_over_ctranslate2"),
        "same: outputs equal to ours without drafts, at the row's own precision.": True,
        "peak MB: the most memory that its process held, without a GPU's.": True,
        "encode, draft, verify, host: shares of the time. Host is all outside the models.": True,
        "unchanged: outputs that only repeat their source, which flatter the input drafter.": has("unchanged"),
        "decode: seconds without reading audio or encoding, and the speed of that alone over CT2's. "
        "Projecting the encoder's output is encoding for us, and decoding for faster-whisper.": has("decode_seconds"),
        "same as fp32: outputs equal to the full-precision model's.": has("identical_to_fp32"),
        f"{', '.join(systems[0].quality or ())}: {better}.": has("quality"),
    }
    return [meaning for meaning, shown in meanings.items() if shown]


def _choices(report: Report, systems: Sequence[Figures]) -> Iterator[str]:
    if report.choices and report.choices[0].goal != "keeps_fp32":
        advice = f"Add it, as in --precision fp32,{report.precision}, to find the fastest choice that keeps its output."
        yield _wrap([f"fp32 was not timed. {advice}"])
    for choice in report.choices:
        system = next(system for system in systems if system.name == choice.name)
        goal = "Fastest that keeps fp32's output" if choice.goal == "keeps_fp32" else "Fastest overall"
        share = system.identical_to_fp32
        if share is None and system.precision == "fp32":
            share = _same(system)
        agreement = "It was not compared with fp32."
        if share is not None:
            agreement = f"{round(share * report.inputs)} of {report.inputs} outputs ({_share(share)}) equal fp32's."
        summary = f"{goal}: {system.name}, {system.speed_over_greedy:.2f} times {systems[0].name}. {agreement}"
        rivals = [other for other in systems if other.library != "seqdraft" and choice.goal == "fastest"]
        faster = [other.name for other in rivals if (other.seconds or 0) < (system.seconds or 0)]
        summary += f" Faster still here: {', '.join(faster)}." * bool(faster)
        yield f"{_wrap([summary])}\n{_command(choice.command)}"


def _command(words: Sequence[str]) -> str:
    """As a shell reads it, with each flag beside its value."""
    pieces: list[str] = []
    for before, word in pairwise(["", *map(shlex.quote, words)]):
        pieces.append(f"{pieces.pop()} {word}" if before.startswith("--") and not word.startswith("--") else word)
    lines = [" "]
    for piece in pieces:
        if len(lines[-1]) + len(piece) + len(" ") + len(" \\") > WIDTH:
            lines.append("   ")
        lines[-1] += f" {piece}"
    return " \\\n".join(lines)


def _same(system: Figures) -> float | None:
    return system.identical_to_greedy if system.beams == 1 else system.identical_to_beam


def _speed(systems: Sequence[Figures]) -> list[Column]:
    unit, scale = ("s", 1e-3) if any((s.latency_ms or {})["p99"] >= 1e4 for s in systems) else ("ms", 1)

    def latency(rank: str) -> Column:
        return rank, unit, lambda s: _number((s.latency_ms or {})[rank] * scale)

    return [
        *map(latency, ("p50", "p90", "p99")),
        ("tokens", "/s", lambda s: _number(s.tokens_per_second)),
        ("tokens", "/step", lambda s: _fixed(s.tokens_per_step, 2)),
        ("times", "greedy", lambda s: _fixed(s.speed_over_greedy, 2)),
        ("times", "CT2", lambda s: _fixed(s.speed_over_ctranslate2, 2)),
        ("same", "", lambda s: _share(_same(s))),
        ("peak", "MB", lambda s: _fixed((s.peak_memory_bytes or 0) / 1e6, 0)),
    ]


def _detail(systems: Sequence[Figures]) -> list[Column]:
    def part(name: str) -> Column:
        return (
            name,
            "",
            lambda s: f"{s.time_split_seconds[name] / s.seconds:.0%}" if s.time_split_seconds and s.seconds else "-",
        )

    def score(name: str) -> Column:
        top, _, bottom = name.partition("-")
        return top, bottom, lambda s: _fixed((s.quality or {})[name], 1)

    return [
        *map(part, PARTS),
        ("decode", "s", lambda s: _fixed(s.decode_seconds, 2)),
        ("times", "CT2", lambda s: _fixed(s.decode_speed_over_ctranslate2, 2)),
        ("un-", "changed", lambda s: _share(s.unchanged)),
        ("same as", "fp32", lambda s: _share(s.identical_to_fp32)),
        *map(score, systems[0].quality or ()),
    ]


def _table(systems: Sequence[Figures], columns: Sequence[Column]) -> str:
    cells = [[top, bottom, *map(cell, systems)] for top, bottom, cell in columns]
    cells = [column for column in cells if set(column[2:]) != {"-"}]
    names = ["", "", *(system.name for system in systems)]
    widths, longest = [max(map(len, column)) for column in cells], max(map(len, names))
    gap = 2 if min(longest, 20) + sum(widths) + 2 * len(widths) <= WIDTH else 1
    room = min(longest, WIDTH - sum(widths) - gap * len(widths))
    lines = []
    for index, name in enumerate(names):
        name = name if len(name) <= room else "..." + name[3 - room :]  # a path's end says the most
        figures = "".join(column[index].rjust(width + gap) for column, width in zip(cells, widths, strict=True))
        lines.append((name.ljust(room) + figures).rstrip())
    return "\n".join(lines)


def _wrap(paragraphs: Sequence[str]) -> str:
    lines = (textwrap.fill(text, WIDTH, subsequent_indent="  ", break_on_hyphens=False) for text in paragraphs)
    return "\n".join(lines).replace("\N{NO-BREAK SPACE}", " ")


def _fixed(value: float | None, places: int) -> str:
    return "-" if value is None else f"{value:.{places}f}"


def _number(value: float | None) -> str:
    return _fixed(value, 1 if value and value < 100 else 0)


def _share(value: float | None) -> str:
    """Rounded down, so that 100% means every one."""
    return "-" if value is None else f"{math.floor(100 * value + 1e-9)}%"
