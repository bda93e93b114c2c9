"""The CPU time, memory and disk that `seqdraft build` takes for one checkpoint. Linux only.

python scripts/build_cost.py google/flan-t5-base --precision fp16
"""

import os
import resource
import tempfile
from pathlib import Path

import typer

from seqdraft import export_bundle
from seqdraft.building import build_engines
from seqdraft.engines.plans import load_library


def main(model: str, precision: str = "fp32") -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SEQDRAFT_CACHE"] = folder  # so that the timing cache starts empty
        bundle = export_bundle(model, Path(folder) / "bundle", precision=precision)
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        size = sum(engine.stat().st_size for engine in build_engines(bundle))
        after = resource.getrusage(resource.RUSAGE_CHILDREN)  # the builder runs in a child process
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    library = load_library()
    print(
        f"{model} {precision}, {library.__name__} {library.__version__}: {seconds:.0f} CPU seconds, "
        f"{after.ru_maxrss * 1024 / 1e9:.1f} GB peak memory, {size / 1e9:.2f} GB of engines"
    )


if __name__ == "__main__":
    typer.run(main)
