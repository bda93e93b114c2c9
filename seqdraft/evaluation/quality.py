"""Scores of outputs against references, by the libraries that papers cite."""

from collections.abc import Sequence
from statistics import mean

from seqdraft.errors import OptionError
from seqdraft.extras import require

LIBRARIES = {"bleu": "sacrebleu", "rouge": "rouge_score"}
ROUGE = {"ROUGE-1": "rouge1", "ROUGE-2": "rouge2", "ROUGE-L": "rougeL"}


class Scorer:
    def __init__(self, metric: str, references: Sequence[Sequence[str]] = ()) -> None:
        """`references` has a list for each file, with a text for each input. Without any, greedy's output serves."""
        if metric not in LIBRARIES:
            raise OptionError(f"Unknown metric {metric!r}. Use bleu (which adds chrF) or rouge.")
        require("bench", "Scoring outputs", LIBRARIES[metric])
        self.metric, self.references = metric, references

    def __call__(self, outputs: Sequence[str], greedy: Sequence[str]) -> dict[str, float]:
        """Scores from 0 to 100."""
        references = self.references or [greedy]
        if self.metric == "bleu":
            from sacrebleu import BLEU, CHRF

            metrics = {"BLEU": BLEU(), "chrF": CHRF()}
            return {name: metric.corpus_score(outputs, references).score for name, metric in metrics.items()}
        from rouge_score.rouge_scorer import RougeScorer

        scorer = RougeScorer(list(ROUGE.values()), use_stemmer=True)
        best = [scorer.score_multi(wanted, output) for output, *wanted in zip(outputs, *references, strict=True)]
        return {name: 100 * mean(scores[key].fmeasure for scores in best) for name, key in ROUGE.items()}
