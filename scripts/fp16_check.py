"""Compare a checkpoint's fp16 output with its fp32 output on the CPU, and measure its fp16 ranges.

python scripts/fp16_check.py google/flan-t5-base sentences.txt --prefix "Rewrite this sentence in correct English: "
"""

from itertools import islice
from pathlib import Path

import typer

from seqdraft import Generator
from seqdraft.evaluation.ranges import check_ranges
from seqdraft.export.entry import open_bundle
from seqdraft.lines import read_lines


def main(model: str, file: Path, prefix: str = "", limit: int = 100, threads: int | None = None) -> None:
    texts = list(islice((line.text for line in read_lines(file) if not line.blank), limit))
    outputs = {}
    for precision in ("fp32", "fp16"):
        with Generator(model, "cpu", precision, threads) as generator:
            results = generator.generate(texts, prefix, "input", batch_size=32, max_new_tokens=128, num_beams=1)
            outputs[precision] = [result.token_ids for result in results]
            sources = [generator.encode(text, prefix) for text in texts]
    equal = sum(half == full for half, full in zip(outputs["fp16"], outputs["fp32"], strict=True))
    print(f"{equal} of {len(texts)} fp16 outputs equal fp32's", flush=True)

    ranges = check_ranges(open_bundle(model, "fp16"), sources, outputs["fp32"])
    over = [found for found in ranges if found.peak > found.limit]
    print(f"{len(over)} of {len(ranges)} fp16 tensors exceed {ranges[0].limit:,.0f}")
    for masked, label in ((False, "activation"), (True, "sum with a mask")):
        largest = next(found for found in ranges if found.masked == masked)
        print(f"largest {label}: {largest.peak:,.0f} ({largest.name})")
    raise typer.Exit(1 if over or equal < 0.9 * len(texts) else 0)


if __name__ == "__main__":
    typer.run(main)
