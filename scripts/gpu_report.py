"""On a machine with an NVIDIA GPU: export, build, verify and benchmark every engine, and write a report.

    python scripts/gpu_report.py sentences.txt --prefix "translate English to German: "

A step that fails is recorded and the rest still run. The exit status is 1 if any failed.
"""

import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.metadata import distributions
from pathlib import Path
from typing import Annotated

import typer

TESTS = Path(__file__).resolve().parent.parent / "tests" / "engines"
PACKAGES = ("seqdraft", "onnxruntime", "tensorrt", "polygraphy", "cuda-", "nvidia-", "torch", "transformers")


def steps(
    model: str, inputs: list[str], devices: list[str], precisions: list[str], batches: list[int], work: Path, out: Path
) -> Iterator[tuple[str, list[str]]]:
    """Each step's title and its arguments to `seqdraft`."""
    for precision in precisions:
        bundle = str(work / precision)
        yield f"export {precision}", ["export", model, "-o", bundle, "--precision", precision]
        for device in devices:
            kind, _, index = device.partition(":")
            if kind == "tensorrt":
                yield f"build {precision}", ["build", bundle, "--gpu", index or "0"]
            common = [bundle, "--device", device, *inputs]
            yield f"verify {precision} on {device}", ["verify", *common]
            for batch in batches:
                figures = out / f"{precision}-{kind}{index}-batch{batch}.json"
                timing = ["--batch-size", str(batch), "--peers", "none", "--json", str(figures)]
                yield f"bench {precision} on {device}, batch {batch}", ["bench", *common, *timing]


def main(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="One source a line.")],
    model: str = "google-t5/t5-small",
    prefix: str = "",
    limit: int = 100,
    devices: str = "cuda,tensorrt",
    precisions: str = "fp32,fp16,bf16",
    batches: str = "1,32",
    tests: Annotated[bool, typer.Option(help="Also run pytest -m gpu.")] = True,
    output: Annotated[Path, typer.Option(help="A folder for report.md and each benchmark's JSON.")] = Path(
        "gpu-report"
    ),
) -> None:
    (output := output.resolve()).mkdir(parents=True, exist_ok=True)
    installed = sorted(f"{package.name} {package.version}" for package in distributions())
    machine = [f"{platform.platform()}, Python {platform.python_version()}"]
    machine += [package for package in installed if package.replace("_", "-").startswith(PACKAGES)]
    inputs = ["-i", str(file), "--prefix", prefix, "--limit", str(limit), "--max-new-tokens", "128"]
    sizes = [int(size) for size in batches.split(",")]
    rows, sections, failed = [], [], False
    with tempfile.TemporaryDirectory() as work:
        commands = [("GPU", ["nvidia-smi"])] if shutil.which("nvidia-smi") else []
        if tests:
            commands.append(("pytest -m gpu", [sys.executable, "-m", "pytest", "-q", "-m", "gpu", str(TESTS)]))
        for title, arguments in steps(
            model, inputs, devices.split(","), precisions.split(","), sizes, Path(work), output
        ):
            commands.append((title, [sys.executable, "-m", "seqdraft", *arguments]))
        for title, command in commands:
            print(title, end=": ", flush=True)
            done = subprocess.run(
                command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
            )
            ran = "pytest" not in command or " passed" in done.stdout  # pytest succeeds when it skips everything
            verdict = "passed" if done.returncode == 0 and ran else "FAILED"
            print(verdict, flush=True)
            failed |= verdict != "passed"
            rows.append(f"| {title} | {verdict} |")
            sections += [f"## {title}", f"```\n$ {shlex.join(command)}\n{done.stdout.rstrip()}\n```"]
            # Written after every step, so that an interrupted run still leaves a report.
            table = "\n".join(["| Step | Result |", "|---|---|", *rows])
            parts = [f"# GPU report: {model}", "\n".join(f"- {line}" for line in machine), table, *sections]
            (output / "report.md").write_text("\n\n".join(parts) + "\n", "utf-8")
    print(f"Wrote {output / 'report.md'}")
    raise typer.Exit(int(failed))


if __name__ == "__main__":
    typer.run(main)
