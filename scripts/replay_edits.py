"""Tokens per step of the input drafter if a model wrote exactly the given corrections. No model is run.

python scripts/replay_edits.py google/flan-t5-base sources.txt corrections.txt [--lines 500]
"""

import argparse
from itertools import islice
from pathlib import Path

from seqdraft.export.entry import open_bundle
from seqdraft.lines import read_lines
from seqdraft.runtime.drafters.input import Alignment
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.text.tokenizer import Text


def steps(alignment: Alignment, source: Ids, target: Ids) -> int:
    done = count = 0
    while done < len(target):
        draft = source[alignment.follow(target[:done]).next :]
        kept = next((i for i, (a, b) in enumerate(zip(draft, target[done:], strict=False)) if a != b), len(draft))
        done, count = done + kept + 1, count + 1
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="supplies the tokenizer")
    parser.add_argument("sources", type=Path)
    parser.add_argument("corrections", type=Path)
    parser.add_argument("--lines", type=int)
    arguments = parser.parse_args()
    text = Text(open_bundle(arguments.model))
    pairs = zip(read_lines(arguments.sources), read_lines(arguments.corrections), strict=True)
    tokens = calls = 0
    for pair in islice(pairs, arguments.lines):
        source, target = (text.encode(line.text, 1 << 16)[0] + text.format.after for line in pair)
        tokens += len(target)
        calls += steps(Alignment(source, text.starts_word), source, target)
    print(f"{tokens / calls:.2f} tokens per step")


if __name__ == "__main__":
    main()
