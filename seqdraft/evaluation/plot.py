"""A benchmark's figures as a picture: speed, and the spread of latency."""

from pathlib import Path
from typing import Any

from seqdraft.errors import OptionError
from seqdraft.evaluation.report import Figures, Report
from seqdraft.evaluation.table import title
from seqdraft.extras import require

FORMATS = ("png", "svg", "pdf")
COLOURS = {"drafted": "#2a78b5", "lossy": "#e08a2e", "plain": "#9cc3e0", "peer": "#999999"}


def plot_format(path: Path) -> str:
    """Checked before the benchmark, so that no run is wasted."""
    require("bench", "--plot", "matplotlib")
    if (kind := path.suffix.lower().lstrip(".")) not in FORMATS:
        raise OptionError(f"--plot cannot write {path.name}. End the name with .png, .svg or .pdf.")
    return kind


def draw(report: Report, path: Path, kind: str) -> None:
    from matplotlib.figure import Figure  # not pyplot, which looks for a display

    systems = [system for system in report.systems if system.error is None]
    places, colours = range(len(systems)), [COLOURS[_kind(system)] for system in systems]
    figure = Figure(figsize=(10, 1.7 + 0.42 * len(systems)), dpi=150, layout="constrained")
    speed, latency = figure.subplots(1, 2, sharey=True)

    bars = speed.barh(places, [system.speed_over_greedy for system in systems], 0.65, color=colours)
    speed.bar_label(bars, [_label(system) for system in systems], padding=4, fontsize=9)
    speed.set_yticks(places, [_name(system, report) for system in systems], parse_math=False)
    speed.invert_yaxis()
    speed.margins(x=0.45)
    speed.set_xlabel("Speed, as a multiple of greedy (higher is better)")

    for place, colour, system in zip(places, colours, systems, strict=True):
        ranks: Any = system.latency_ms
        latency.plot([ranks["p50"], ranks["p99"]], [place, place], color=colour, linewidth=1.5)
        for rank, marker in {"p50": "o", "p90": "D", "p99": "|"}.items():
            latency.plot(ranks[rank], place, marker, color=colour, markersize=4 if rank == "p90" else 8)
    latency.set_xlim(left=0)
    latency.set_xlabel(f"Milliseconds for {'all inputs' if report.batch_size > 1 else 'an input'}: ● p50  ◆ p90  | p99")

    for axes in (speed, latency):
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(axis="y", length=0)
    missing = "".join(f"; {system.name} did not run" for system in report.systems if system.error is not None)
    figure.suptitle(f"{title(report)}\n{report.machine['hardware']}{missing}", fontsize=10, parse_math=False)
    figure.savefig(path, format=kind)


def _kind(system: Figures) -> str:
    if system.library != "seqdraft":
        return "peer"
    return "lossy" if system.lossy else "plain" if system.drafter == "none" else "drafted"


def _name(system: Figures, report: Report) -> str:
    if system.library == "seqdraft":
        return f"seqdraft {system.name[-30:]}"
    beams = f" beam {system.beams}" * (system.beams > 1)
    return system.name + beams + f" {system.precision}" * (system.precision not in report.precision + system.name)


def _label(system: Figures) -> str:
    return f"{system.speed_over_greedy:.2f}×  {system.tokens_per_second:,.0f} tokens/s"
