"""Scores of outputs against references, by the libraries that papers cite."""

from collections.abc import Sequence
from statistics import mean

from seqdraft.errors import OptionError
from seqdraft.extras import require

LIBRARIES = {"bleu": "sacrebleu", "rouge": "rouge_score", "wer": "jiwer"}
ROUGE = {"ROUGE-1": "rouge1", "ROUGE-2": "rouge2", "ROUGE-L": "rougeL"}


class Scorer:
    def __init__(self, metric: str, references: Sequence[Sequence[str]] = (), english: bool = True) -> None:
        """`references` has a list for each file, with a text for each input. Without any, greedy's output serves.

        `english` says which of Whisper's two normalisers comes before counting word errors.
        """
        if metric not in LIBRARIES:
            raise OptionError(f"Unknown metric {metric!r}. Use bleu (which adds chrF), rouge or wer.")
        require("bench", "Scoring outputs", LIBRARIES[metric])
        if metric == "wer" and len(references) > 1:
            raise OptionError("A word error rate takes one file of references. Leave the others out.")
        self.metric, self.references, self._english = metric, references, english

    def __call__(self, outputs: Sequence[str], greedy: Sequence[str]) -> dict[str, float]:
        """Scores out of 100."""
        references = self.references or [greedy]
        if self.metric == "wer":
            from jiwer import wer
            from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

            plain = EnglishTextNormalizer({}) if self._english else BasicTextNormalizer()
            return {"WER": 100 * wer(list(map(plain, references[0])), list(map(plain, outputs)))}
        if self.metric == "bleu":
            from sacrebleu import BLEU, CHRF

            metrics = {"BLEU": BLEU(), "chrF": CHRF()}
            return {name: metric.corpus_score(outputs, references).score for name, metric in metrics.items()}
        from rouge_score.rouge_scorer import RougeScorer

        scorer = RougeScorer(list(ROUGE.values()), use_stemmer=True)
        best = [scorer.score_multi(wanted, output) for output, *wanted in zip(outputs, *references, strict=True)]
        return {name: 100 * mean(scores[key].fmeasure for scores in best) for name, key in ROUGE.items()}
