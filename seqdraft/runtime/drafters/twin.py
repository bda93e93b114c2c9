"""The twin: the verifier's own decoder with quantised weights, which a CPU reads several times faster."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from seqdraft.bundle.graphs import ROUGH, ROUGH_SCALES
from seqdraft.runtime.drafters.base import NO_FORECAST, BaseDrafter, Forecast
from seqdraft.runtime.drafters.draft import NOTHING, Draft
from seqdraft.runtime.drafters.run_ahead import Runner, guessing_needs, run_ahead
from seqdraft.runtime.drafters.scouts import Scout, scout_in_place
from seqdraft.runtime.drafters.twin_decoder import LOWEST, TwinDecoder
from seqdraft.runtime.drafters.twin_noise import Noise
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.caches import FLOAT, Field, attention_fields
from seqdraft.runtime.model.decoder import Decoder, Verdict
from seqdraft.runtime.model.encoder import Encoder
from seqdraft.runtime.planning.planner import Planner
from seqdraft.runtime.request.tokenizer import Text
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.beams import BeamSearch

# Stop once the draft is less likely than this to be right as a whole. Stopping costs a verifier call,
# and running on past a wrong token costs about twenty of the twin's.
LEAST = 0.83
LEAST_FOR_BEAMS = 0.6  # a level costs the twin several tokens, but it makes only a few
BEAM_NOISE = 0.05  # how far its rounding usually moves the difference between two beams


class TwinDrafter(BaseDrafter):
    """Reads the verifier's caches and writes past their ends, where verifying then overwrites it."""

    def __init__(self, verifier: Decoder, text: Text, helpers: Callable[[Decoder, Text], list[BaseDrafter]]) -> None:
        """`helpers` makes the drafters that draft for the twin in turn, cheapest first."""
        super().__init__(verifier, text)
        self._decoder = TwinDecoder(self.batch)
        self._planner = Planner(self._decoder, helpers(self._decoder, text))
        self.encoders = [*self._planner.encoders, *_rough_source(self.batch)]
        self._noise = Noise()
        self._guessed: list[tuple[Row, Runner]] = []

    @classmethod
    def missing(cls, batch: Batch) -> str | None:
        if "twin" in batch.graphs:
            return None
        here = f"{batch.bundle.manifest.precision} on {batch.engine.device}"
        return f"The twin drafts only for fp32 on the CPU, and this is {here}. Use the drafter auto."

    def load(self) -> None:
        self._decoder.load()
        self._planner.load()

    def token_cost(self, slope: float, breadth: int) -> float:
        """It reads a quarter as much, and its arithmetic is about twice as fast."""
        return 0.2 + 0.5 * breadth * slope

    def draft(self, rows: Sequence[Row], block_size: int) -> list[Draft]:
        for row, runner in self._guessed:
            self._noise.learn(runner.clarities, runner.guesses(), row.output[runner.start :])
        # A row that is still reading a forced prefix has no room, and the twin would read it all again at every step.
        runners = {row: Runner(_stand_in(row), _margin, -float(LOWEST)) for row in rows if row.room(block_size)}
        self._guessed = [(row, runner) for row, runner in runners.items() if not row.fixed_block and not row.sampled]
        if not runners:
            return [NOTHING] * len(rows)
        sure = self._run(list(runners.values()), block_size, self._noise.confidence, LEAST)
        drafts = {row: Draft(runner.guesses(), each) for (row, runner), each in zip(runners.items(), sure, strict=True)}
        return [drafts.get(row, NOTHING) for row in rows]

    def forecast(self, searches: Sequence[BeamSearch], depth: int) -> list[Forecast]:
        # It is several times noisier on the start token, and a slip there wastes every later level.
        able = (search for search in searches if search.row.cached and not search.row.rules.foreign)
        scouts = {search: scout for search in able if (scout := scout_in_place(search))}
        if not scouts:
            return [NO_FORECAST] * len(searches)
        sure = self._run(list(scouts.values()), depth, _order_holds, LEAST_FOR_BEAMS)
        found = {search: scout.forecast(each) for (search, scout), each in zip(scouts.items(), sure, strict=True)}
        return [found.get(search, NO_FORECAST) for search in searches]

    def _run(
        self,
        runners: Sequence[Runner] | Sequence[Scout],
        depth: int,
        confidence: Callable[[float], float],
        least: float,
    ) -> list[list[float]]:
        helpers = self._planner if self.batch.size == 1 else None  # with more rows, its time is all arithmetic
        return run_ahead(self._decoder, helpers, runners, depth, confidence, least)


def _rough_source(batch: Batch) -> list[Encoder]:
    if "twin_source" not in batch.graphs:
        return []
    stack = batch.bundle.manifest.architecture.decoder
    scales = Field(ROUGH_SCALES, None, 2 * stack.layers, stack.heads * stack.head_dim, FLOAT)
    caches = attention_fields(ROUGH, "source", stack, "cpu", np.dtype(np.int8))
    return [Encoder(batch.graphs["twin_source"], (*caches, scales))]


def _order_holds(margin: float) -> float:
    return 1 - 0.5 * math.exp(-margin / BEAM_NOISE)


def _stand_in(row: Row) -> Row:
    other = replace(row, needs=guessing_needs(row, "ids"), lossy=False)
    other.state = row.state
    return other


def _margin(verdict: Verdict, node: int, scores: np.ndarray | None) -> float:
    if scores is None:
        return float(verdict.arrays["margin"][verdict.first + node])
    best = scores.argmax()
    return float(scores[best] - max(scores[:best].max(initial=-np.inf), scores[best + 1 :].max(initial=-np.inf)))
