"""Summarisation: the drafters that need no training, and how far relaxed acceptance departs from greedy decoding.

python scripts/experiments/summarisation.py DATA WORK [--only t5-small]

DATA holds summarize/cnndm-dev.txt, with an article on each line. Each model is exported into seqdraft's cache.
Run it again to resume. It needs the `bench` extra.
"""

import argparse
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import common

AcceptanceRules = Sequence[tuple[int, float]]  # beta and tau


class Summariser(NamedTuple):
    checkpoint: str
    prefix: str
    articles: int
    lengths: Mapping[str, int] = {"truncate": 512, "max_new_tokens": 128}


MODELS = {
    "t5-small": Summariser("google-t5/t5-small", "summarize: ", 20),
    "bart-large-cnn": Summariser("facebook/bart-large-cnn", "", 8),
}
# Only copied drafts are relaxed: the twin's are nearly always the model's own choice already.
RULES = [(3, 1), (5, 3), (10, 5)]
BLOCK = 8


def measure(
    name: str, model: Summariser, rules: AcceptanceRules, articles: Sequence[str], arguments: argparse.Namespace
) -> None:
    relaxed = [
        common.variant(drafter="input", block_size=BLOCK, accept_top=beta, accept_tolerance=tau) for beta, tau in rules
    ]
    report = common.bench(
        arguments.work,
        name,
        model.checkpoint,
        articles[: arguments.articles or model.articles],
        prefix=model.prefix,
        drafter=["input", "twin", "auto"],
        variant=relaxed,
        metric="rouge",  # with no references, against greedy decoding's output
        peers="ctranslate2",
        threads=arguments.threads,
        **model.lengths,
    )
    rows = []
    for system in report["systems"]:
        options, label = system["options"], system["name"]
        if options:
            label = f"{system['drafter']}, β = {options['accept_top']}, τ = {options['accept_tolerance']:g}"
        scores = (f"{score:.1f}" for score in system["quality"].values())
        rows.append([label, *common.speed_cells(report, system), f"{system['tokens'] / report['inputs']:.0f}", *scores])
    print(f"## Summarisation with {name}\n\n{common.caption(report)}. ROUGE is against the greedy output.\n")
    common.table(["System", *common.SPEED, "Tokens", *report["systems"][0]["quality"]], rows)


def main(
    argv: Sequence[str] | None = None, models: Mapping[str, Summariser] = MODELS, rules: AcceptanceRules = RULES
) -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--only", action="append", choices=models)
    defaults = " and ".join(f"{model.articles} for {name}" for name, model in models.items())
    parser.add_argument("--articles", type=common.positive, help=f"how many to measure on: by default {defaults}")
    arguments = parser.parse_args(argv)
    articles = [article for (article,) in common.aligned(arguments.data / "summarize/cnndm-dev.txt")]
    for name in arguments.only or models:
        measure(name, models[name], rules, articles, arguments)


if __name__ == "__main__":
    common.run(main)
