"""How far quantising moves the twin's scores. It differs severalfold between models, so it is learnt."""

import math
from collections.abc import Sequence

SCALES = (0.01, 0.02, 0.04, 0.08, 0.16, 0.32)
STRAY = 0.001  # the chance of a wrong token at any margin
CLEAR = 2.0  # a margin above which that is the only way to be wrong
MEMORY = 0.995  # of the evidence so far, at each token with a smaller margin


class Noise:
    """A belief over scales s, where a token that leads by m is wrong with a chance of exp(-m / s) / 2."""

    def __init__(self) -> None:
        self._belief = [1 / len(SCALES)] * len(SCALES)

    def confidence(self, margin: float) -> float:
        if not margin < CLEAR:
            return 1 - STRAY
        return sum(belief * right for belief, right in zip(self._belief, _chances(margin), strict=True))

    def learn(self, margins: Sequence[float], drafted: Sequence[int], actual: Sequence[int]) -> None:
        """Take in a draft, as far as its first wrong token."""
        for margin, token, truth in zip(margins, drafted, actual, strict=False):
            if margin < CLEAR:
                weights = [
                    belief**MEMORY * (right if token == truth else 1 - right)
                    for belief, right in zip(self._belief, _chances(margin), strict=True)
                ]
                total = sum(weights)
                self._belief = [weight / total for weight in weights]
            if token != truth:
                return


def _chances(margin: float) -> list[float]:
    return [1 - STRAY - 0.5 * math.exp(-margin / scale) for scale in SCALES]
