"""A benchmark's figures as a picture: latency against throughput, or for one setup each row's speed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from seqdraft.errors import OptionError
from seqdraft.evaluation.figures import Figures
from seqdraft.evaluation.report import Report
from seqdraft.evaluation.table import hardware, title
from seqdraft.extras import require

FORMATS = ("png", "svg", "pdf")
MARKERS = "osD^v"  # one for each round of the ten colours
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
    figure = Figure(dpi=150, layout="constrained")
    (_curves if systems[0].setup else _bars)(figure, systems, report)
    missing = "".join(f"; {system.name} did not run" for system in report.systems if system.error is not None)
    heading = f"{title(report)}\n{'; '.join(hardware(report))}{missing}"
    figure.suptitle(heading, fontsize=10, parse_math=False, wrap=True)
    figure.savefig(path, format=kind)


def _curves(figure: Any, systems: Sequence[Figures], report: Report) -> None:
    """A line for each system, through its batch sizes or its numbers of clients."""
    from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

    lines: dict[str, list[Figures]] = {}
    for system in systems:
        words = [system.device] * (len(report.devices) > 1) + [system.label[-30:]]
        words += [f"(batch {system.batch_size})"] * bool(system.clients and "batch" in system.setup)
        lines.setdefault(" ".join(words), []).append(system)
    figure.set_size_inches(10, max(5.5, 1 + 0.22 * len(lines)))
    axes = figure.subplots()
    for index, (name, points) in enumerate(lines.items()):
        places = [(point.requests_per_second, point.p99) for point in points]
        style = MARKERS[index // 10 % len(MARKERS)] + ("--" if points[0].peer else "-")
        (line,) = axes.plot(*zip(*places, strict=True), style, label=name.replace("$", r"\$"))
        for point, place in zip(points, places, strict=True):
            count = point.clients or point.batch_size
            axes.annotate(count, place, (4, 4), textcoords="offset points", fontsize=8, color=line.get_color())
    if report.max_latency_ms:
        axes.axhline(report.max_latency_ms, color="black", linestyle=":", label="the limit")
    counted = "clients" if systems[0].clients else "batch sizes"
    axes.set(yscale="log", xlabel=f"Inputs a second (further right is better). Numbers are {counted}.")
    axes.set(ylabel="Milliseconds at p99 (lower is better)", xlim=(0, 1.05 * axes.get_xlim()[1]))
    axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 3, 5, 7)), major_formatter=FormatStrFormatter("%g"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1), fontsize=9)


def _bars(figure: Any, systems: Sequence[Figures], report: Report) -> None:
    places, colours = range(len(systems)), [COLOURS[_kind(system)] for system in systems]
    figure.set_size_inches(10, 1.7 + 0.42 * len(systems))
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
    latency.set_xlabel(f"Milliseconds for {'an input' if report.batch_size == 1 else 'a batch'}: ● p50  ◆ p90  | p99")

    for axes in (speed, latency):
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(axis="y", length=0)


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
    return f"{system.speed_over_greedy:.2f}×  {system.tokens_per_second or 0:,.0f} tokens/s"
