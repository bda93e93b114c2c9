"""What the experiments share: their arguments, stages that are done once, `seqdraft bench`, and Markdown tables."""

import argparse
import io
import json
import logging
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import seqdraft
from seqdraft.bundle.cache import digest
from seqdraft.bundle.staging import staged_file, staged_folder
from seqdraft.lines import read_lines

log = logging.getLogger("seqdraft.experiments")

Report = dict[str, Any]  # the JSON of `seqdraft bench`, or one system's part of it
SPEED = ("ms", "Tokens per step", "Times greedy", "Times CTranslate2", "Same as greedy")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def parser(description: str | None) -> argparse.ArgumentParser:
    found = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    found.add_argument("data", type=Path, help="the folder that holds the data")
    found.add_argument("work", type=Path, help="a folder for models and results")
    found.add_argument("--threads", type=positive, default=2)
    return found


def run(main: Callable[[], None]) -> None:
    """Send progress to standard error, and end with one message where the user can put things right."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # the tables have Greek letters, which some locales lack
        sys.stdout.reconfigure(encoding="utf-8")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("seqdraft").setLevel(logging.INFO)
    try:
        main()
    except (seqdraft.SeqdraftError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run the same command to resume.")


def aligned(*paths: Path) -> list[tuple[str, ...]]:
    """Files that match line for line -> a tuple for each line, without those whose first text is blank"""
    columns = ["\n".join(line.text.strip() for line in read_lines(path)).rstrip().split("\n") for path in paths]
    for path, column in zip(paths, columns, strict=True):
        if not any(column):
            raise seqdraft.SeqdraftError(f"{path} has no text. Give one item a line.")
        if len(column) != len(columns[0]):
            raise seqdraft.SeqdraftError(f"{path} must have as many lines as {paths[0]}: {len(columns[0]):,}.")
    return [row for row in zip(*columns, strict=True) if row[0]]


def stage_path(work: Path, name: str, settings: object) -> Path:
    """The name holds a digest of `settings` (plain values), so a result made with other settings is never found."""
    stem, dot, suffix = name.partition(".")
    work.mkdir(parents=True, exist_ok=True)
    return work / f"{stem}-{digest(settings)}{dot}{suffix}"


def stage(work: Path, name: str, settings: object, make: Callable[[Path], object], *, folder: bool = False) -> Path:
    """The file or folder that `make` writes at the path it is given, unless an earlier run has left it."""
    path = stage_path(work, name, settings)
    log.info("%s %s", "Reusing" if path.exists() else "Making", path)
    if not path.exists():
        with (staged_folder if folder else staged_file)(path) as partial:
            make(partial)
    return path


def text_file(work: Path, name: str, lines: Sequence[str]) -> Path:
    """Named by its contents, so that its path can stand for them in another stage's settings."""
    return stage(work, name, lines, lambda path: path.write_text("".join(f"{line}\n" for line in lines), "utf-8"))


def table(heading: Sequence[str], rows: Iterable[Sequence[object]], labels: int = 1) -> None:
    """Print Markdown. The first `labels` columns hold words, and the others figures."""
    print(f"| {' | '.join(heading)} |\n|{'---|' * labels}{'--:|' * (len(heading) - labels)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)


def variant(**options: object) -> str:
    """Options of `generate`, as `--variant` takes them. Those that are None are left out."""
    return ",".join(f"{name.replace('_', '-')}={value}" for name, value in options.items() if value is not None)


def bench(work: Path, name: str, model: str | Path, sources: Sequence[str], **flags: object) -> Report:
    """`seqdraft bench` on the CPU, greedy in fp32 at batch 1. A list repeats its flag. -> its JSON"""
    usual = {"device": "cpu", "precision": "fp32", "num_beams": 1}
    flags = {"input": text_file(work, f"{name}-input.txt", sources), **usual, **flags}
    arguments = [str(model)]
    for flag, given in flags.items():
        arguments += [
            f"--{flag.replace('_', '-')}={value}" for value in (given if isinstance(given, list) else [given])
        ]

    def measure(output: Path) -> None:
        command = [sys.executable, "-m", "seqdraft", "bench", *arguments, f"--json={output}"]
        if subprocess.run(command, stdout=sys.stderr, check=False).returncode:
            raise seqdraft.SeqdraftError(f"seqdraft bench failed on {name}, for the reason above.")
        for system in json.loads(output.read_bytes())["systems"]:
            if system["error"]:
                raise seqdraft.SeqdraftError(f"{system['name']} did not run. {system['error']}")

    # A timing is of one version of the code and one bundle, whose JSON files hold its drafters' checksums.
    files = [*sorted(Path(seqdraft.__file__).parent.rglob("*.py")), *sorted(Path(model).rglob("*.json"))]
    contents = digest(*(file.read_bytes() for file in files))
    report: Report = json.loads(stage(work, f"{name}-bench.json", [arguments, contents], measure).read_bytes())
    return report


def caption(report: Report) -> str:
    machine = report["machine"]
    return f"{report['inputs']} inputs, {report['precision']}, batch 1, {machine['hardware']}"


def speed_cells(report: Report, system: Report) -> list[str]:
    """The columns of `SPEED`."""
    ratios = (system[name] for name in ("tokens_per_step", "speed_over_greedy", "speed_over_ctranslate2"))
    milliseconds = 1000 * system["seconds"] / report["inputs"] / report["repeats"]
    same = f"{round(system['identical_to_greedy'] * report['inputs'])}/{report['inputs']}"
    return [f"{milliseconds:,.0f}", *("" if ratio is None else f"{ratio:.2f}" for ratio in ratios), same]
