"""The twin on a GPU: the same model in half precision on our kernels, which runs ahead of the fp32 graphs."""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

from seqdraft.engines.base import OutOfMemory
from seqdraft.runtime.draft import NOTHING, Draft
from seqdraft.runtime.drafters.base import NO_FORECAST, Forecast
from seqdraft.runtime.drafters.confidence import ByMargin
from seqdraft.runtime.drafters.lookahead_beams import ROUNDING
from seqdraft.runtime.drafters.smaller_model import ModelDrafter
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.decoder import Decoder
from seqdraft.runtime.model.head import NotFinite
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.beams import BeamSearch
from seqdraft.runtime.text.tokenizer import Text

log = logging.getLogger("seqdraft")

Guess = TypeVar("Guess")


class HalfTwinDrafter(ModelDrafter):
    least, beam_noise, helpers = 0.5, ROUNDING, ()  # a call of the verifier costs only a few of its steps

    def __init__(self, verifier: Decoder, text: Text, own: Batch) -> None:
        super().__init__(verifier, text, own)
        self.judge = ByMargin()

    def token_cost(self, slope: float, breadth: int) -> float:
        return 0.25 + 0.25 * breadth * slope

    def draft(self, rows: Sequence[Row], block_size: int) -> list[Draft]:
        return self._unless_it_fails(rows, lambda: ModelDrafter.draft(self, rows, block_size), NOTHING)

    def forecast(self, searches: Sequence[BeamSearch], depth: int) -> list[Forecast]:
        rows = [search.row for search in searches]
        return self._unless_it_fails(rows, lambda: ModelDrafter.forecast(self, searches, depth), NO_FORECAST)

    def can_draft_for(self, row: Row) -> bool:
        return super().can_draft_for(row) and NotFinite not in row.state

    def _unless_it_fails(self, rows: Sequence[Row], guess: Callable[[], list[Guess]], none: Guess) -> list[Guess]:
        try:
            return guess()
        except (NotFinite, OutOfMemory) as error:
            cause = "overflowed in half precision" if isinstance(error, NotFinite) else "ran out of memory"
            log.info("The twin %s, so %d input(s) go on without it.", cause, len(rows))
            for row in rows:
                row.state[NotFinite] = True
            return [none] * len(rows)
