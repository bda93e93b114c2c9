"""Grammar correction and simplification: fine-tune a model, export it, and draft its output from its input.

python scripts/experiments/editing.py DATA WORK [--train-only]

DATA holds edit/jfleg-dev.{src,ref0,ref1,ref2,ref3}.txt and simplify/asset-valid.{src,ref0,ref1,ref2,ref3}.txt.
Run it again to resume. It needs the `bench` extra.
"""

import argparse
import json
import random
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import common
from edit_scores import edited_share, gleu, sari

from seqdraft import Generator, SeqdraftError, export_bundle
from seqdraft.export.readers.lora import open_checkpoint

Rows = list[tuple[str, ...]]  # each a source and its references


class EditingTask(NamedTuple):
    files: str
    prefix: str
    epochs: int
    score: Callable[[Rows, list[str]], float]
    learning_rate: float = 3e-4


TASKS = {
    "correction": EditingTask("edit/jfleg-dev", "Fix grammar: ", 2, gleu),
    "simplification": EditingTask("simplify/asset-valid", "Simplify: ", 1, sari),
}
PARTS = ("src", "ref0", "ref1", "ref2", "ref3")
BANDS = {"Unchanged": 0, "Up to 10%": 0.1, "10% to 25%": 0.25, "25% to 50%": 0.5, "Over 50%": 1}


def split(rows: Rows, held_out: int, seed: int) -> tuple[Rows, Rows]:
    """-> rows to train on and rows to measure on, with no source in both"""
    rows = list({row[0]: row for row in rows}.values())
    if held_out >= len(rows):
        raise SeqdraftError(f"The data has {len(rows)} sentences, so none is left to train on. Lower --held-out.")
    random.Random(seed).shuffle(rows)
    return rows[held_out:], rows[:held_out]


def train(name: str, task: EditingTask, rows: Rows, arguments: argparse.Namespace) -> Path:
    """-> the fine-tuned checkpoint's folder"""
    # A reference that only repeats its source would teach the model to leave sentences alone.
    texts = [[task.prefix + source, *(text for text in wanted if text not in ("", source))] for source, *wanted in rows]
    texts = [row for row in texts if len(row) > 1]
    if not texts:
        raise SeqdraftError(f"No reference in {task.files} differs from its source, so there is nothing to learn.")
    budget = {"epochs": task.epochs, "seed": arguments.seed}
    settings = [open_checkpoint(arguments.model, None, latest=False).identity(), texts, budget]
    state = common.stage_path(arguments.work, f"{name}-training.pt", settings)

    def make(output: Path) -> None:
        from finetune import fine_tune  # torch is slow to import, and measuring does without it

        fine_tune(
            arguments.model, texts, output, state, threads=arguments.threads, learning_rate=task.learning_rate, **budget
        )

    checkpoint = common.stage(arguments.work, name, settings, make, folder=True)
    state.unlink(missing_ok=True)
    return checkpoint


def measure(name: str, task: EditingTask, checkpoint: Path, rows: Rows, arguments: argparse.Namespace) -> None:
    sources, work = [row[0] for row in rows], arguments.work
    options = {"prefix": task.prefix, "max_new_tokens": arguments.max_new_tokens}

    def generate_stock(output: Path) -> None:
        with Generator(arguments.model, "cpu", threads=arguments.threads) as generator:
            results = generator.generate(sources, drafter="none", num_beams=1, **options)
        output.write_text(json.dumps([result.text for result in results]))

    settings = [open_checkpoint(arguments.model, None, latest=False).identity(), sources, options]
    stock = common.stage(work, f"{name}-stock.json", settings, generate_stock)
    bundle = export_bundle(checkpoint.resolve(), work / f"{name}-bundle")
    flags = {"drafter": ["input", "auto"], "peers": "ctranslate2", "threads": arguments.threads}
    report = common.bench(work, name, bundle, sources, **flags, **options)

    print(f"## {name.capitalize()}\n\n{common.caption(report)}\n")
    speeds = ([system["name"], *common.speed_cells(report, system)] for system in report["systems"])
    common.table(["System", *common.SPEED], speeds)
    outputs = report["systems"][0]["outputs"]
    writers = {"The source, unedited": sources, "Stock model": json.loads(stock.read_bytes())}
    print_quality(task, rows, writers | {"Fine-tuned": [output["text"] for output in outputs]})
    print_bands(report, [edited_share(source, out["text"]) for source, out in zip(sources, outputs, strict=True)])


def print_quality(task: EditingTask, rows: Rows, writers: dict[str, list[str]]) -> None:
    lines = []
    for writer, texts in writers.items():
        shares = [edited_share(row[0], text) for row, text in zip(rows, texts, strict=True)]
        changed, edited = sum(share > 0 for share in shares) / len(rows), sum(shares) / len(rows)
        lines.append([writer, f"{changed:.0%}", f"{edited:.0%}", f"{task.score(rows, texts):.1f}"])
    common.table(["Text", "Sentences changed", "Words edited", task.score.__name__.upper()], lines)


def print_bands(report: common.Report, shares: Sequence[float]) -> None:
    """The `input` drafter, by the share of a sentence's words that the model edited."""
    greedy, drafted, _, peer = report["systems"]
    bands = [next(band for band, most in BANDS.items() if share <= most) for share in shares]
    groups = {band: [index for index, found in enumerate(bands) if found == band] for band in BANDS}
    groups["Any change"] = [index for index, share in enumerate(shares) if share]
    lines = []
    for band, members in groups.items():
        if members:
            tokens, steps = (sum(drafted["outputs"][i][count] for i in members) for count in ("tokens", "steps"))
            ours, *others = (sum(system["call_seconds"][i] for i in members) for system in (drafted, greedy, peer))
            ratios = [tokens / steps, *(seconds / ours for seconds in others)]
            lines.append([band, len(members), *(f"{ratio:.2f}" for ratio in ratios)])
    common.table(["Words edited", "Sentences", *common.SPEED[1:4]], lines)


def main(argv: Sequence[str] | None = None, tasks: Mapping[str, EditingTask] = TASKS) -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--model", default="google/flan-t5-small", help="the checkpoint to fine-tune")
    parser.add_argument("--only", action="append", choices=tasks)
    parser.add_argument("--held-out", type=common.positive, default=150, help="sentences of each task to measure on")
    parser.add_argument("--max-new-tokens", type=common.positive, default=128)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--train-only", action="store_true", help="leave the measuring for a later run")
    arguments = parser.parse_args(argv)

    splits = {}
    for name in arguments.only or tasks:
        rows = common.aligned(*(arguments.data / f"{tasks[name].files}.{part}.txt" for part in PARTS))
        splits[name] = split(rows, arguments.held_out, arguments.seed)
    for name, (training, held_out) in splits.items():
        checkpoint = train(name, tasks[name], training, arguments)
        if not arguments.train_only:
            measure(name, tasks[name], checkpoint, held_out, arguments)


if __name__ == "__main__":
    common.run(main)
