"""The twin: the verifier's own decoder with quantised weights, which a CPU reads several times faster."""

import math
from collections.abc import Sequence
from dataclasses import replace

from seqdraft.bundle import TWIN, Bundle
from seqdraft.engines.base import Engine
from seqdraft.runtime.decoder import Decoder, Verdict
from seqdraft.runtime.drafters.ahead import run_ahead
from seqdraft.runtime.drafters.base import Draft, Drafter
from seqdraft.runtime.planner import Planner
from seqdraft.runtime.row import Row

NOISE = 0.05  # about how far quantising moves the gap between two scores
LEAST = 0.7  # stop once the draft is less likely than this to be right as a whole


def missing(bundle: Bundle, engine: Engine) -> str | None:
    if engine.device == "cpu" and bundle.graph(TWIN).exists():
        return None
    return (
        f"The twin drafts only for fp32 on the CPU, and this is {bundle.manifest.precision} on {engine.device}. "
        "Use the drafter auto."
    )


class TwinDrafter:
    """Reads the verifier's caches and writes past their ends, where verifying then overwrites it."""

    best_rate = 2.0  # about the most tokens that it brings in the time of one plain step

    def __init__(self, verifier: Decoder, helper: Drafter) -> None:
        """`helper` drafts for the twin in turn."""
        self._batch = batch = verifier.batch
        # Its weights are read in a quarter of the time, so a further token costs that much more in proportion.
        self._decoder = Decoder(batch, batch.bundle.graph(TWIN), ["margin"], token_cost=0.45)
        self._planner = Planner(self._decoder, helper)

    def load(self) -> None:
        self._decoder.load()

    def draft(self, rows: Sequence[Row], block_size: int) -> list[Draft]:
        seated = [replace(row, needs="ids") for row in self._batch.rows]
        for row in rows:
            seated[row.slot].state = row.state
        runners = [seated[row.slot] for row in rows]
        return run_ahead(self._decoder, self._planner, seated, runners, block_size, _confidence, LEAST)


def _confidence(verdict: Verdict) -> list[float]:
    margins = verdict.arrays["margin"][verdict.read :].tolist()
    return [0.998 - 0.5 * math.exp(-margin / NOISE) for margin in margins]
