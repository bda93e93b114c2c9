"""Which language a window is in, given the model's probabilities for it and what was spoken before."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from seqdraft.runtime.model.output import ModelOutput

MIN_PROBABILITY = 0.5  # a language that was never as likely as this gives way to any other
# Otherwise a new language must be this many times as likely. Without that, close relatives such as Hindi and Urdu would
# alternate.
SWITCH_ODDS = 20


class Language(NamedTuple):
    code: str
    probability: float = 1.0  # the probability among the model's languages, if the language was detected


def language_probabilities(codes: Mapping[int, str], model_output: ModelOutput) -> dict[str, float]:
    """Each language's probability, from a step on the start token."""
    tokens = sorted(codes)
    logits = model_output.logits(0)[tokens].astype(np.float64)
    probabilities = np.exp(logits - logits.max())
    return dict(zip(map(codes.__getitem__, tokens), (probabilities / probabilities.sum()).tolist(), strict=True))


def likeliest(found: Mapping[str, float]) -> Language:
    return Language(*max(found.items(), key=lambda pair: pair[1]))


def differs(found: Mapping[str, float], known: Language) -> bool:
    """Whether some sound is clearly in another language."""
    return likeliest(found).probability > max(MIN_PROBABILITY, SWITCH_ODDS * found[known.code])


def following(found: Mapping[str, float], known: Language) -> Language:
    """The language of a window that comes after one in `known`."""
    return likeliest(found) if known.probability < MIN_PROBABILITY or differs(found, known) else known
