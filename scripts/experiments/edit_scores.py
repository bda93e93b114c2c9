"""Scores for edited text. BLEU would reward leaving the source alone, and sacrebleu has neither of these.

Each of `rows` is a source and then its references, and `outputs` has a text for each row.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from rapidfuzz.distance import Levenshtein
from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a

ORDERS = range(1, 5)
DRAWS = 500

Grams = Counter[tuple[str, ...]]
tokenize = Tokenizer13a()


def grams(text: str, order: int) -> Grams:
    words = tokenize(text).split()
    return Counter(tuple(words[start : start + order]) for start in range(len(words) - order + 1))


def edited_share(source: str, output: str) -> float:
    """Word-level Levenshtein distance over the longer text's length, with punctuation as words: 0 to 1."""
    return Levenshtein.normalized_distance(tokenize(source).split(), tokenize(output).split())


def gleu(rows: Sequence[Sequence[str]], outputs: Sequence[str]) -> float:
    """GLEU (Napoles et al. 2015): BLEU, less the source's n-grams that should have gone, over random references."""

    def counts(source: str, reference: str, output: str) -> list[int]:
        found = [grams(reference, 1).total()]
        for order in ORDERS:
            had, wanted, wrote = (grams(text, order) for text in (source, reference, output))
            stale = sum(count for gram, count in (wrote & had).items() if gram not in wanted)
            found += [max((wrote & wanted).total() - stale, 0), wrote.total()]
        return found

    pairs = zip(rows, outputs, strict=True)
    table = np.array([[counts(row[0], reference, output) for reference in row[1:]] for row, output in pairs])
    chosen = np.random.default_rng(0).integers(table.shape[1], size=(DRAWS, len(rows)))
    totals = table[np.arange(len(rows)), chosen].sum(1)  # [draws, 9]
    length, right, written = totals[:, 0], totals[:, 1::2], totals[:, 2::2].clip(1)
    brevity = np.exp(np.minimum(0, 1 - length / written[:, 0]))
    return float(100 * np.mean(brevity * (right / written).prod(1) ** (1 / len(ORDERS))))


def sari(rows: Sequence[Sequence[str]], outputs: Sequence[str]) -> float:
    """SARI (Xu et al. 2016) without case: the mean corpus F1 of adding, keeping and deleting n-grams of each order."""
    right, offered = np.zeros((2, len(ORDERS), 3))
    for (source, *references), output in zip(rows, outputs, strict=True):
        for order in ORDERS:
            # The references vote, so the source and the output count once for each of them.
            had, wrote, wanted = (
                sum((grams(text.lower(), order) for text in texts), Grams())
                for texts in ([source] * len(references), [output] * len(references), references)
            )
            ours, theirs = ([Counter(text.keys() - had.keys()), had & text, had - text] for text in (wrote, wanted))
            right[order - 1] += [(one & other).total() for one, other in zip(ours, theirs, strict=True)]
            offered[order - 1] += [one.total() + other.total() for one, other in zip(ours, theirs, strict=True)]
    return float(100 * np.mean(2 * right / offered.clip(1)))
