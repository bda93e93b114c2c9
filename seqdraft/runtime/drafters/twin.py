"""The twin: the verifier's own decoder with quantised weights, which a CPU reads several times faster."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import TWIN
from seqdraft.engines.base import Engine
from seqdraft.runtime.drafters.ahead import run_ahead
from seqdraft.runtime.drafters.base import Draft, Drafter
from seqdraft.runtime.drafters.noise import Noise
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.decoder import Decoder, Verdict
from seqdraft.runtime.planning.planner import Planner
from seqdraft.runtime.row import Row

# Stop once the draft is less likely than this to be right as a whole. Stopping costs a verifier call,
# and running on past a wrong token costs about twenty of the twin's.
LEAST = 0.83


def missing(bundle: Bundle, engine: Engine) -> str | None:
    if engine.device == "cpu" and bundle.graph(TWIN).exists():
        return None
    return (
        f"The twin drafts only for fp32 on the CPU, and this is {bundle.manifest.precision} on {engine.device}. "
        "Use the drafter auto."
    )


class Twin(Decoder):
    def __init__(self, batch: Batch) -> None:
        # Its weights are read in a quarter of the time, so a further token costs that much more in proportion.
        super().__init__(batch, batch.bundle.graph(TWIN), ["margin"], token_cost=0.45)

    @property
    def max_block(self) -> int:
        """Its attention takes a block only for one row. With more, its time is all arithmetic, so little is lost."""
        return self.batch.max_block if self.batch.size == 1 else 0


class TwinDrafter:
    """Reads the verifier's caches and writes past their ends, where verifying then overwrites it."""

    def __init__(self, verifier: Decoder, helpers: Callable[[Decoder], Sequence[Drafter]]) -> None:
        """`helpers` makes the drafters that draft for the twin in turn, cheapest first."""
        self._batch, self._decoder = verifier.batch, Twin(verifier.batch)
        first, *others = helpers(self._decoder)
        self._planner = Planner(self._decoder, first, others)
        self.encoders = self._planner.encoders
        self._noise = Noise()
        self._guessed: list[tuple[Row, int, Sequence[int], list[float]]] = []  # row, start, tokens, margins

    def load(self) -> None:
        self._decoder.load()
        self._planner.load()

    def token_cost(self, slope: float) -> float:
        """In the verifier's plain steps. It reads a fraction as much, but its kernel's arithmetic is the slower."""
        return 0.2 + 1.8 * slope

    def draft(self, rows: Sequence[Row], block_size: int) -> list[Draft]:
        for row, start, tokens, margins in self._guessed:
            self._noise.learn(margins, tokens, row.output[start:])
        # A row that is still reading a forced prefix has no room, and the twin would read it all again at every step.
        asked, rows = rows, [row for row in rows if row.room(block_size)]
        seated = [replace(row, needs="ids") for row in self._batch.rows]
        for row in rows:
            seated[row.slot].state = row.state
        seen: dict[Row, list[float]] = {seated[row.slot]: [] for row in rows}

        def confidence(runner: Row, verdict: Verdict, count: int) -> list[float]:
            margins = verdict.arrays["margin"][verdict.read : verdict.read + count].tolist()
            seen[runner] += margins
            return [self._noise.confidence(margin) for margin in margins]

        drafts = run_ahead(self._decoder, self._planner, seated, list(seen), block_size, confidence, LEAST)
        self._guessed = [
            (row, len(row.output), draft.tokens, margins)
            for row, draft, margins in zip(rows, drafts, seen.values(), strict=True)
            if row.needs != "logits" and not row.fixed_block  # neither sampled nor under a relaxed rule
        ]
        found = dict(zip(rows, drafts, strict=True))
        return [found.get(row, Draft((), ())) for row in asked]
