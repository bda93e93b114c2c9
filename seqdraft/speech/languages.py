"""Which language a window is in, given the model's probabilities for it and what was spoken before."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from seqdraft.runtime.model.output import ModelOutput

MIN_PROBABILITY = 0.5  # a language that was never as likely as this gives way to any other
SWITCH_ODDS = 20  # by which another must otherwise beat it. Close relatives, such as Hindi and Urdu, would alternate


class Language(NamedTuple):
    code: str
    probability: float = 1.0  # among the model's languages, if it was detected


def language_probabilities(codes: Mapping[int, str], model_output: ModelOutput) -> dict[str, float]:
    """Each language's probability, from a step on the start token."""
    tokens = sorted(codes)
    logits = model_output.logits(0)[tokens].astype(np.float64)
    shares = np.exp(logits - logits.max())
    return dict(zip(map(codes.__getitem__, tokens), (shares / shares.sum()).tolist(), strict=True))


def likeliest(found: Mapping[str, float]) -> Language:
    return Language(*max(found.items(), key=lambda pair: pair[1]))


def differs(found: Mapping[str, float], known: Language) -> bool:
    """Whether some sound is clearly in another language."""
    return likeliest(found).probability > max(MIN_PROBABILITY, SWITCH_ODDS * found[known.code])


def following(found: Mapping[str, float], known: Language) -> Language:
    """The language of a window that comes after one in `known`."""
    return likeliest(found) if known.probability < MIN_PROBABILITY or differs(found, known) else known
