"""Time and peak memory at ten times the inputs, and from short sources up to the longest.

python scripts/scaling.py MODEL sentences.txt [--prefix TEXT] [--precision int8]
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from seqdraft import Generator
from seqdraft.evaluation.workers import peak_memory
from seqdraft.export.entry import open_bundle
from seqdraft.lines import read_lines


def measure(arguments: argparse.Namespace, texts: list[str], options: dict[str, int]) -> str:
    with Generator(arguments.model, "cpu", arguments.precision) as generator:
        generator.generate(texts[:2], arguments.prefix, **options)
        read = sum(len(generator.encode(text, arguments.prefix, options["truncate"])) for text in texts)
        started = time.perf_counter()
        results = generator.generate(texts, arguments.prefix, **options)
        seconds = time.perf_counter() - started
    written, peak = sum(len(result.token_ids) for result in results), peak_memory()
    each = 1000 * seconds / (read + written)
    return f"| {len(texts):,} | {read:,} | {written:,} | {seconds:.1f} | {each:.2f} | {peak / 2**20:,.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("sentences", type=Path, help="at least 1,000")
    parser.add_argument("--prefix")
    parser.add_argument("--precision")
    arguments = parser.parse_args()
    lines = [line.text for line in read_lines(arguments.sentences)]
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:  # each has its own peak
        longest = fresh.submit(open_bundle, arguments.model, arguments.precision).result().manifest.capacity.source
        runs = [(lines[:count], {"truncate": longest, "max_new_tokens": 128}) for count in (100, 1000)]
        passages = [" ".join(lines[start : start + 60]) for start in range(0, 960, 60)]
        for length in (longest // 8, longest):
            runs.append((passages, {"truncate": length, "min_new_tokens": length // 4, "max_new_tokens": length // 4}))
        print("| Inputs | Source tokens | Output tokens | Seconds | ms a token | Peak MB |\n|--:|--:|--:|--:|--:|--:|")
        for texts, options in runs:
            print(fresh.submit(measure, arguments, texts, options | {"num_beams": 1}).result(), flush=True)


if __name__ == "__main__":
    main()
