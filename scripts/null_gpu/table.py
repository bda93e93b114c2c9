"""What a decoding step asks of the device and costs the host, on the null GPU.

    scripts/null_gpu/run python scripts/null_gpu/table.py [--beside CHECKOUT] [--model MODEL] [--device DEVICE]

Each figure is the difference between a long call and a short one. A time is the least of several calls, and
leaves out the driver's own, so compare times only within one table.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer
from counters import counts, library

TEXT = (
    "The committee said on Monday that it would publish its report on the city's new bridge before the end of the year."
)
SHORT, LONG = 16, 64  # tokens
KINDS = ("blockwise", "nar", "ar")
DRAFTED = {"drafter": "input", "block_size": 8}
STEPS: dict[str, dict[str, Any]] = {
    "plain": {"drafter": "none"},
    "drafted": DRAFTED,
    "drafted, n-gram bans": DRAFTED | {"no_repeat_ngram_size": 3},
    "plain, batch 32": {"drafter": "none", "batch_size": 32},
    "drafted, batch 32": DRAFTED | {"batch_size": 32},
    "4 beams": {"drafter": "none", "num_beams": 4},
    "4 beams, ar": {"drafter": "ar", "block_size": 4, "num_beams": 4},
    "sampling": {"drafter": "none", "do_sample": True, "top_k": 50},
    **{kind: {"drafter": kind, "block_size": 4} for kind in KINDS},
}
COLUMNS = {
    "kernels": "Kernels",
    "fp32_products": "fp32 products",
    "replays": "Graph launches",
    "launches": "Loose launches",
    "call_waits": f"Waits in {LONG} tokens",
    "down_bytes": "Bytes down",
    "host": "Host µs",
    "call_launches": "Loose in a call",
    "device": "Device MB",
}


def warm_call(generator: Any, rounds: int, **options: Any) -> dict[str, float]:
    texts, times = [TEXT] * options.get("batch_size", 1), []
    for _ in range(4 + rounds):
        before, started = counts(), time.perf_counter()
        results = generator.generate(texts, **options)
        times.append((time.perf_counter() - started) * 1e6)
    used = counts(before)
    return {**used, "kernels": used["launches"] + used["replayed"], "steps": results[0].steps, "host": min(times[4:])}


def measure(
    model: str, precision: str, device: str, trained: bool, rounds: int, folder: Path
) -> dict[str, dict[str, float]]:
    """With whichever seqdraft is on the path, so through its public interface alone."""
    from seqdraft import Generator, export_bundle

    if trained:  # one step of training will do, since nothing is computed
        from seqdraft.training import train_drafter

        model = str(export_bundle(model, folder / "fp32"))
        for kind in KINDS:
            sources = [f"{number}. {TEXT}" for number in range(40)]
            train_drafter(model, kind, sources, steps=1, device="cpu", max_new_tokens=12)
    bundle, figures = export_bundle(model, folder / "bundle", precision=precision), {}
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # waking another core takes erratic time
    for title, options in STEPS.items():
        if options["drafter"] in KINDS and not trained:
            continue
        options = {"min_new_tokens": 0, "num_beams": 1, "no_repeat_ngram_size": 0} | options
        held = counts()
        with Generator(bundle, device=device) as generator:
            library.null_gpu_trace(bytes(folder / title))
            for _ in range(2):
                generator.generate([TEXT] * options.get("batch_size", 1), max_new_tokens=SHORT, **options)
            library.null_gpu_trace(None)
            short, long = (warm_call(generator, rounds, max_new_tokens=tokens, **options) for tokens in (SHORT, LONG))
            step = {name: (long[name] - short[name]) / (long["steps"] - short["steps"]) for name in long}
            step["call_launches"] = short["launches"] - step["launches"] * short["steps"]
            figures[title] = step | {"call_waits": long["waits"], "device": counts(held)["device_bytes"] / 1e6}
    return figures


def main(
    beside: Annotated[
        Path | None, typer.Option(exists=True, help="Another checkout, whose figures come first.")
    ] = None,
    model: str = "google-t5/t5-small",
    precision: str = "fp16",
    device: str = "cuda",
    trained: Annotated[bool, typer.Option(help="Include the trained drafters, which needs torch.")] = True,
    rounds: int = 25,
    kernels: Annotated[bool, typer.Option(help="Also name the kernels that plain calls captured.")] = False,
    into: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    if into:
        (into / "figures.json").write_text(json.dumps(measure(model, precision, device, trained, rounds, into)))
        return
    checkouts = []
    for checkout in [*[beside] * bool(beside), Path(__file__).resolve().parents[2]]:
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | {"PYTHONPATH": str(checkout), "SEQDRAFT_CACHE": folder}
            subprocess.run([sys.executable, *sys.argv, "--into", folder], env=environment, check=True)
            checkouts.append(json.loads(Path(folder, "figures.json").read_text()))
            trace = Path(folder, "plain").read_text().splitlines()
    print("| Step |", " | ".join(COLUMNS.values()), "|\n|---" + "|---" * len(COLUMNS) + "|")
    for title in checkouts[-1]:
        cells = (" → ".join(f"{round(figures[title][name], 1):,g}" for figures in checkouts) for name in COLUMNS)
        print(f"| {title} |", " | ".join(cells), "|")
    if kernels:
        for name, count in Counter(line.split("\t")[1] for line in trace if line.startswith("captured")).most_common():
            print(count, name[:150])


if __name__ == "__main__":
    typer.run(main)
