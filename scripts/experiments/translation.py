"""Translation: train each kind of drafter, and trade quality for speed with block sizes and relaxed acceptance.

python scripts/experiments/translation.py DATA WORK [--train-only] [--bundle BUNDLE] [--plot translation.png]

DATA holds translate/captions-train.en.txt and translate/captions-dev.{en,de}.txt.
Run it again to resume. It needs the `bench` extra.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import common
import numpy as np
from sacrebleu import BLEU

from seqdraft import Generator, export_bundle, train_drafter
from seqdraft.bundle.staging import staged_file
from seqdraft.export.readers.lora import open_checkpoint

PREFIX = "translate English to German: "
STEPS = {"ar": 1200, "nar": 400, "blockwise": 540}
# Block size, beta and tau. A beta of 1 is exact, and no tau is no limit.
GRID = [(2, 1, None), (4, 1, None), (8, 1, None), (4, 3, 1), (8, 3, 1), (4, 5, 3), (8, 5, 3), (4, 10, 5)]
BEAMS = 5
RESAMPLES = 1000


def train(arguments: argparse.Namespace, steps: dict[str, int]) -> Path:
    """-> a bundle with every kind. `train_drafter` resumes by itself, and adds a drafter only when it is whole."""
    sources = [source for (source,) in common.aligned(arguments.data / "translate/captions-train.en.txt")]
    options = {"prefix": PREFIX, "max_new_tokens": arguments.max_new_tokens, "seed": arguments.seed}
    settings = [open_checkpoint(arguments.model, None, latest=False).identity(), sources, options, steps]
    bundle: Path = arguments.bundle or common.stage(
        arguments.work,
        "translation-bundle",
        settings,
        lambda output: export_bundle(arguments.model, output),
        folder=True,
    )
    with Generator(bundle, "cpu", threads=arguments.threads) as generator:
        missing = [kind for kind in steps if kind not in generator.drafters]
    for kind in missing:
        train_drafter(bundle, kind, sources, steps=steps[kind], device="cpu", threads=arguments.threads, **options)
    return bundle


def resampled_bleu(outputs: Sequence[str], references: Sequence[str]) -> np.ndarray:
    """-> [resamples] corpus BLEU. Every call draws the same lines, so two systems' scores can be subtracted."""
    metric = BLEU(effective_order=True)
    scores = (metric.sentence_score(output, [wanted]) for output, wanted in zip(outputs, references, strict=True))
    counts = np.array([[*score.counts, *score.totals, score.sys_len, score.ref_len] for score in scores])
    totals = counts[np.random.default_rng(0).integers(len(counts), size=(RESAMPLES, len(counts)))].sum(1).tolist()
    return np.array([BLEU.compute_bleu(row[:4], row[4:8], row[8], row[9], "exp").score for row in totals])


def rule(system: common.Report) -> str:
    options = system["options"]
    return f"β = {options['accept_top']}, τ = {options['accept_tolerance']:g}" if system["lossy"] else "exact"


def print_table(report: common.Report, references: Sequence[str]) -> None:
    samples = [resampled_bleu([out["text"] for out in system["outputs"]], references) for system in report["systems"]]
    greedy, rows = report["systems"][0]["quality"], []
    for system, sample in zip(report["systems"], samples, strict=True):
        options, quality, (low, high) = system["options"], system["quality"], interval(sample - samples[0])
        labels = [system["drafter"], options["block_size"], rule(system)] if options else [system["name"], "", ""]
        change = f"{quality['BLEU'] - greedy['BLEU']:+.1f} ({low:+.1f} to {high:+.1f})"
        scores = [f"{quality['BLEU']:.1f}", change if system["identical_to_greedy"] < 1 else ""]
        milliseconds, steps, speed, _, same = common.speed_cells(report, system)
        rows.append([*labels, milliseconds, steps, speed, same, *scores, f"{quality['chrF']:.1f}"])
    print(f"## Translation\n\n{common.caption(report)}\n")
    figures = [*common.SPEED[:3], common.SPEED[4], "BLEU", "Change (95% interval)", "chrF"]
    common.table(["System", "Block", "Acceptance", *figures], rows, labels=3)
    low, high = interval(samples[0])
    print(f"Greedy's own BLEU has a 95% interval of {low:.1f} to {high:.1f}. The changes' intervals are paired.")


def interval(sample: np.ndarray) -> list[float]:
    return list(np.percentile(sample, [2.5, 97.5]))


def draw(report: common.Report, path: Path) -> None:
    """A colour for each drafter, a shape for each rule, and the block size beside each point."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.4), layout="constrained")
    axes = figure.subplots()
    colours = dict(zip(STEPS, ("#1f5fa8", "#e08a2e", "#3a9a5c"), strict=True))
    rules = dict.fromkeys(rule(system) for system in report["systems"] if system["options"])
    shapes = dict(zip(rules, "osDpXh", strict=False))
    axes.axhline(report["systems"][0]["quality"]["BLEU"], color="#bbbbbb", linewidth=0.8, linestyle="--")
    for system in report["systems"]:
        point, block = (system["speed_over_greedy"], system["quality"]["BLEU"]), system["options"].get("block_size")
        colour = colours.get(system["drafter"], "black")
        if block:
            axes.plot(*point, shapes[rule(system)], color=colour, markersize=11, alpha=0.85, markeredgecolor="white")
            axes.annotate(str(block), point, ha="center", va="center", color="white", fontsize=6, weight="bold")
        else:
            axes.plot(*point, "*", color=colour, markersize=10)
            axes.annotate(system["name"], point, (0, 8), textcoords="offset points", ha="center", fontsize=9)
    for kind, colour in colours.items():
        axes.plot([], [], color=colour, linewidth=6, label=kind)
    for name, shape in shapes.items():
        axes.plot([], [], shape, color="#777777", label=name)
    figure.legend(loc="outside right center", frameon=False, title="Numbers are\nblock sizes")
    axes.set(xlabel="Speed, as a multiple of greedy", ylabel=f"BLEU on {report['inputs']} captions")
    axes.margins(0.08)
    axes.spines[["top", "right"]].set_visible(False)
    with staged_file(path) as partial:
        figure.savefig(partial, format=path.suffix[1:] or None, dpi=130)


def main(argv: Sequence[str] | None = None, steps: dict[str, int] = STEPS, grid: Sequence[tuple] = GRID) -> None:
    parser = common.parser(__doc__)
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--model", default="google-t5/t5-small")
    model.add_argument("--bundle", type=Path, help="use this bundle's drafters, and add those that it lacks")
    parser.add_argument("--lines", type=common.positive, default=150, help="captions to measure on")
    parser.add_argument("--max-new-tokens", type=common.positive, default=128)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--train-only", action="store_true", help="leave the measuring for a later run")
    parser.add_argument("--plot", type=Path, help="by default translation.png in WORK")
    arguments = parser.parse_args(argv)

    rows = common.aligned(*(arguments.data / f"translate/captions-dev.{side}.txt" for side in ("en", "de")))
    sources, references = zip(*rows[: arguments.lines], strict=True)
    if arguments.plot and (arguments.plot.suffix not in (".png", ".svg", ".pdf") or not arguments.plot.parent.is_dir()):
        parser.error("--plot takes a .png, .svg or .pdf file in a folder that exists")
    bundle = train(arguments, steps)
    if arguments.train_only:
        return
    variants = [
        common.variant(drafter=kind, block_size=block, accept_top=beta, accept_tolerance=tau)
        for kind in steps
        for block, beta, tau in grid
    ]
    report = common.bench(
        arguments.work,
        "translation",
        bundle,
        sources,
        references=common.text_file(arguments.work, "translation-references.txt", references),
        prefix=PREFIX,
        max_new_tokens=arguments.max_new_tokens,
        drafter="auto",
        variant=variants,
        num_beams=BEAMS,
        peers="none",
        threads=arguments.threads,
    )
    print_table(report, references)
    draw(report, arguments.plot or arguments.work / "translation.png")


if __name__ == "__main__":
    common.run(main)
