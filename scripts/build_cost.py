"""The CPU time, memory and disk that `seqdraft build` takes for one checkpoint. Linux only.

python scripts/build_cost.py google/flan-t5-base --precision fp16
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import typer

SEQDRAFT = [sys.executable, "-m", "seqdraft"]


def main(model: str, precision: str = "fp32") -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SEQDRAFT_CACHE"] = folder  # so that the timing cache starts empty
        bundle = Path(folder) / "bundle"
        # Not in this process, because a child inherits its parent's peak memory.
        subprocess.run([*SEQDRAFT, "export", model, "-o", str(bundle), "--precision", precision], check=True)
        _, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.executable, [*SEQDRAFT, "build", str(bundle)]), 0)
        if status:
            raise typer.Exit(1)
        size = sum(engine.stat().st_size for engine in bundle.glob("engines/*.engine"))
    print(
        f"{model} {precision}: {usage.ru_utime + usage.ru_stime:.0f} CPU seconds, "
        f"{usage.ru_maxrss * 1024 / 1e9:.1f} GB peak memory, {size / 1e9:.2f} GB of engines"
    )


if __name__ == "__main__":
    typer.run(main)
