"""A benchmark's figures as plain text, 80 columns wide."""

import math
import shlex
import textwrap
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from seqdraft.evaluation.figures import Figures
from seqdraft.evaluation.report import Report

WIDTH = 80
PARTS = ("encode", "draft", "verify", "host")

Column = tuple[str, str, Callable[[Figures], str]]  # two lines of heading, and a cell


def render(report: Report) -> str:
    systems = [system for system in report.systems if system.error is None]
    versions = ", ".join(f"{name}\N{NO-BREAK SPACE}{number}" for name, number in report.versions.items())
    head, notes = [title(report), *hardware(report), *_kernels(systems), versions], list(report.notes)
    if any((system.batch_size or 1) > 1 and not system.clients for system in systems):
        notes.append("In batches, a latency is one batch's. Throughput is from calls that have all the inputs.")
    if (largest := max(0 if system.clients else system.batch_size or 0 for system in systems)) > report.inputs > 1:
        notes.append(f"{report.inputs} inputs cannot fill a batch of {largest}. Give more.")
    if any(system.beams > 1 and system.peer for system in systems):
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
    blocks = [_wrap(head), *(_table(systems, columns(systems)) for columns in (_speed, _agreement, _shares))]
    blocks += [_wrap(_legend(systems)), _wrap(notes), *_choices(report, systems)]
    return "\n\n".join(block for block in blocks if block)


def title(report: Report) -> str:
    sizes = ", ".join(map(str, dict.fromkeys(system.batch_size for system in report.systems if system.batch_size)))
    repeats = {(system.requests or 0) // report.inputs for system in report.systems if system.error is None}
    parts = [report.model, report.precision, f"{report.inputs} input{'s' * (report.inputs > 1)}"]
    parts += [sizes and f"batch size {sizes}", f"{report.repeats} repeats" * (repeats == {report.repeats} != {1})]
    return ", ".join(filter(None, parts))


def hardware(report: Report) -> list[str]:
    return [
        f"{each['device']}: {each['hardware'] or 'not known'}" + f", driver {each['driver']}" * bool(each["driver"])
        for each in report.devices
    ]


def _kernels(systems: Sequence[Figures]) -> list[str]:
    ran = dict.fromkeys((system.device, system.precision, system.kernels) for system in systems if system.kernels)
    return [f"{precision} on {device} used {kernels}" for device, precision, kernels in ran]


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
        "p50, p90, p99: the time within which that percentage of answers came.": True,
        "first token, next token: the median wait for an output's first token, and then for each further one.": has(
            "first_token_ms"
        ),
        "inputs/s, tokens/s: requests answered, and output tokens, a second.": True,
        "GPU MB: the most of the card's memory that it held.": has("peak_gpu_memory_bytes"),
        f"times greedy: speed over that of the row {systems[0].name}, which does not draft.": has("speed_over_greedy"),
        "tokens/step: output tokens for each call to the model; drafts raise it.": has("tokens_per_step"),
        f"times CT2: speed over {peer}'s at the same precision.": has("speed_over_ctranslate2"),
        "same: outputs equal to ours without drafts, at the row's own precision.": has("identical_to_greedy"),
        "peak MB: the most memory that its process held, without a GPU's.": has("peak_memory_bytes"),
        "encode, draft, verify, host: shares of the time. Host is all outside the models.": has("time_split_seconds"),
        "unchanged: outputs that only repeat their source, which flatter the input drafter.": has("unchanged"),
        "decode: seconds without reading audio or encoding, and the speed of that alone over CT2's. "
        "Projecting the encoder's output is encoding for us, and decoding for faster-whisper.": has("decode_seconds"),
        "same as fp32: outputs equal to the full-precision model's.": has("identical_to_fp32"),
        f"{', '.join(systems[0].quality or ())}: {better}.": has("quality"),
    }
    return [meaning for meaning, shown in meanings.items() if shown]


def _choices(report: Report, systems: Sequence[Figures]) -> Iterator[str]:
    if report.choices and systems[0].library == "seqdraft" and "fp32" not in report.precision:
        advice = f"Add it, as in --precision fp32,{report.precision}, to find the fastest choice that keeps its output."
        yield _wrap([f"fp32 was not timed. {advice}"])
    limit = report.max_latency_ms
    within = "" if limit is None else f" within {limit:g} ms at p99"
    goals = {
        "keeps_fp32": f"Fastest{within} that keeps fp32's output",
        "fastest": f"Fastest{within or ' overall'}",
        "lowest_latency": f"Nothing was{within}. The nearest",
    }
    for choice in report.choices:
        system = next(system for system in systems if system.name == choice.name)
        summary = f"{goals[choice.goal]}: {system.name}"
        if system.speed_over_greedy:
            summary += f", {system.speed_over_greedy:.2f} times {systems[0].name}. {_equal_to_fp32(system, report)}"
        summary = f"{summary.removesuffix('.')}. It answers {_number(system.requests_per_second)} inputs a second, "
        summary += f"with a p99 of {_number(system.p99)} ms."
        rivals = [other for other in systems if other.peer and choice.goal == "fastest"]
        rivals = [other for other in rivals if limit is None or other.p99 <= limit]
        faster = [each.name for each in rivals if (each.requests_per_second or 0) > (system.requests_per_second or 0)]
        summary += f" Faster still here: {', '.join(faster)}." * bool(faster)
        yield f"{_wrap([summary])}\n{_command(choice.command)}".rstrip()


def _equal_to_fp32(system: Figures, report: Report) -> str:
    share = system.identical_to_fp32
    if share is None and system.precision == "fp32":
        share = _same(system)
    if share is None:
        return "It was not compared with fp32."
    return f"{round(share * report.inputs)} of {report.inputs} outputs ({_share(share)}) equal fp32's."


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
    unit, scale = ("s", 1e-3) if max(system.p99 for system in systems) >= 1e4 else ("ms", 1)

    def latency(rank: str) -> Column:
        return rank, unit, lambda s: _number((s.latency_ms or {})[rank] * scale)

    return [
        *map(latency, ("p50", "p90", "p99")),
        ("first", "token ms", lambda s: _number((s.first_token_ms or {}).get("p50"))),
        ("next", "token ms", lambda s: _number((s.between_tokens_ms or {}).get("p50"))),
        ("inputs", "/s", lambda s: _number(s.requests_per_second)),
        ("tokens", "/s", lambda s: _number(s.tokens_per_second)),
        ("GPU", "MB", lambda s: _megabytes(s.peak_gpu_memory_bytes)),
        ("times", "greedy", lambda s: _fixed(s.speed_over_greedy, 2)),
    ]


def _agreement(systems: Sequence[Figures]) -> list[Column]:
    def score(name: str) -> Column:
        top, _, bottom = name.partition("-")
        return top, bottom, lambda s: _fixed((s.quality or {})[name], 1)

    return [
        ("tokens", "/step", lambda s: _fixed(s.tokens_per_step, 2)),
        ("times", "CT2", lambda s: _fixed(s.speed_over_ctranslate2, 2)),
        ("peak", "MB", lambda s: _megabytes(s.peak_memory_bytes)),
        ("same", "", lambda s: _share(_same(s))),
        ("same as", "fp32", lambda s: _share(s.identical_to_fp32)),
        ("un-", "changed", lambda s: _share(s.unchanged)),
        *map(score, systems[0].quality or ()),
    ]


def _shares(systems: Sequence[Figures]) -> list[Column]:
    def part(name: str) -> Column:
        return (
            name,
            "",
            lambda s: f"{s.time_split_seconds[name] / s.seconds:.0%}" if s.time_split_seconds and s.seconds else "-",
        )

    return [
        *map(part, PARTS),
        ("decode", "s", lambda s: _fixed(s.decode_seconds, 2)),
        ("times", "CT2", lambda s: _fixed(s.decode_speed_over_ctranslate2, 2)),
    ]


def _table(systems: Sequence[Figures], columns: Sequence[Column]) -> str:
    """Rows go under the name of their setup. A row or a column without a figure is left out."""
    systems = [system for system in systems if any(cell(system) != "-" for *_, cell in columns)]
    if not systems:
        return ""
    cells = [[top, bottom, *map(cell, systems)] for top, bottom, cell in columns]
    cells = [column for column in cells if set(column[2:]) != {"-"}]
    setups = ["", "", *(system.setup for system in systems)]
    names = ["", "", *(" " * bool(system.setup) + system.label for system in systems)]
    widths, longest = [max(map(len, column)) for column in cells], max(map(len, names))
    gap = 2 if min(longest, 20) + sum(widths) + 2 * len(widths) <= WIDTH else 1
    room = min(longest, WIDTH - sum(widths) - gap * len(widths))
    lines = []
    for index, name in enumerate(names):
        if setups[index] not in ("", setups[index - 1]):
            lines.append(setups[index])
        figures = "".join(column[index].rjust(width + gap) for column, width in zip(cells, widths, strict=True))
        if len(name) > room:  # it gets a line of its own, and a path's end says the most
            lines.append(name if len(name) <= WIDTH else "..." + name[3 - WIDTH :])
        lines.append(((name if len(name) <= room else "").ljust(room) + figures).rstrip())
    return "\n".join(filter(None, lines))


def _megabytes(count: int | None) -> str:
    return _fixed(None if count is None else count / 1e6, 0)


def _wrap(paragraphs: Sequence[str]) -> str:
    lines = (textwrap.fill(text, WIDTH, subsequent_indent="  ", break_on_hyphens=False) for text in paragraphs)
    return "\n".join(lines).replace("\N{NO-BREAK SPACE}", " ")


def _fixed(value: float | None, places: int) -> str:
    return "-" if value is None else f"{value:.{places}f}"


def _number(value: float | None) -> str:
    return _fixed(value, 0 if not value or value >= 100 else 1 if value >= 1 else 2)


def _share(value: float | None) -> str:
    """Rounded down, so that 100% means every one."""
    return "-" if value is None else f"{math.floor(100 * value + 1e-9)}%"
