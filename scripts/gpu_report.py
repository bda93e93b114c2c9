"""On a machine with an NVIDIA GPU: check every engine's tokens against transformers, time them, and write a report.

    python scripts/gpu_report.py

It needs no network: its models have real sizes and random weights. Each part runs in a process of its own, so
one that fails, crashes or hangs is recorded and the rest still run. The exit status is 1 if any did not pass.
"""

import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.metadata import distributions
from os import killpg
from pathlib import Path
from typing import Annotated

import typer

PART = [sys.executable, "-u", str(Path(__file__).with_name("gpu_measures.py"))]
PACKAGES = ("seqdraft", "onnxruntime", "tensorrt", "cuda-", "nvidia-cublas", "nvidia-cuda-r", "torch", "transformers")
NOTICE = (
    "The models have the real sizes and **random weights**. Times hold for those sizes, at the acceptance rates "
    "that are set here. They say nothing of how often a real model's drafts are accepted."
)
SHARES = 3  # a part may take this many equal shares of the time that is left


def attempt(command: list[str], seconds: float) -> tuple[str, str]:
    """-> a verdict, and the output"""
    if seconds <= 1:
        return "OUT OF TIME", ""
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        pipes = {"stdout": subprocess.PIPE, "stderr": errors, "text": True}
        with subprocess.Popen(command, start_new_session=True, **pipes) as child:
            try:
                output, verdict = child.communicate(timeout=seconds)[0], "FAILED" if child.returncode else "passed"
            except subprocess.TimeoutExpired:
                verdict = "OUT OF TIME"
            finally:
                with suppress(ProcessLookupError):
                    killpg(child.pid, signal.SIGKILL)  # with any TensorRT builder that it started
            if verdict == "OUT OF TIME":
                output = child.communicate()[0]
        errors.seek(0)
        said = errors.read().strip()[-3000:]
    return verdict, output + (f"\n```\n{said}\n```" if said else "")


def main(
    models: str = "t5-small,bart-large,flan-t5-base",
    precisions: str = "fp16,fp32,bf16",
    devices: Annotated[str, typer.Option(help="Add tensorrt where it is installed.")] = "cuda,cuda-portable",
    batches: str = "1,8,32",
    tokens: Annotated[int, typer.Option(min=8, max=128, help="In each output.")] = 64,
    minutes: Annotated[float, typer.Option(help="For the whole report.")] = 7.5,
    torch_device: str = "cuda",
    output: Annotated[Path, typer.Option(help="A folder for report.md.")] = Path("gpu-report"),
) -> None:
    deadline = time.monotonic() + 60 * minutes
    output.mkdir(parents=True, exist_ok=True)
    installed = {package.name: package.version for package in reversed(list(distributions()))}
    machine = [f"{platform.platform()}, Python {platform.python_version()}"]
    machine += sorted(f"{name} {version}" for name, version in installed.items() if name.startswith(PACKAGES))
    parts = {"GPU": ["nvidia-smi"]} if shutil.which("nvidia-smi") else {}
    for precision in precisions.split(","):
        for model in models.split(","):
            parts[f"{model} in {precision}"] = [*PART, model, precision, devices, batches, str(tokens), torch_device]
    verdicts, sections = {}, []
    for left, (title, command) in zip(range(len(parts), 0, -1), parts.items(), strict=True):
        started = time.monotonic()
        verdicts[title], said = attempt(command, (deadline - started) * min(1, SHARES / left))
        print(f"{title}: {verdicts[title]} after {time.monotonic() - started:.0f} s", flush=True)
        sections += [f"## {title}", f"```\n{said}\n```" if title == "GPU" else said]
        # Written after every part, so that an interrupted run still leaves a report.
        table = "\n".join(["| Part | Result |", "|---|---|", *(f"| {name} | {it} |" for name, it in verdicts.items())])
        report = ["# GPU report", NOTICE, "\n".join(f"- {line}" for line in machine), table, *sections]
        (output / "report.md").write_text("\n\n".join(report) + "\n", "utf-8")
    print(f"Wrote {output / 'report.md'}")
    raise typer.Exit(int(set(verdicts.values()) != {"passed"}))


if __name__ == "__main__":
    typer.run(main)
