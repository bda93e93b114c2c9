"""The twin: the verifier's own decoder with quantised weights, which a CPU reads several times faster."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from seqdraft.runtime.drafters.base import BaseDrafter, Forecast
from seqdraft.runtime.drafters.draft import NOTHING, Draft
from seqdraft.runtime.drafters.run_ahead import Runner, Scout, run_ahead
from seqdraft.runtime.drafters.twin_noise import Noise
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.decoder import Decoder, Verdict
from seqdraft.runtime.planning.planner import Planner
from seqdraft.runtime.request.tokenizer import Text
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.beams import BeamSearch
from seqdraft.runtime.search.branches import Node

# Stop once the draft is less likely than this to be right as a whole. Stopping costs a verifier call,
# and running on past a wrong token costs about twenty of the twin's.
LEAST = 0.83
LEAST_FOR_BEAMS = 0.6  # a level costs the twin several tokens, but it makes only a few
# Its weights are read in a quarter of the time, so a further token costs that much more in proportion.
TOKEN_COST = 0.45


class TwinDrafter(BaseDrafter):
    """Reads the verifier's caches and writes past their ends, where verifying then overwrites it."""

    def __init__(self, verifier: Decoder, text: Text, helpers: Callable[[Decoder, Text], list[BaseDrafter]]) -> None:
        """`helpers` makes the drafters that draft for the twin in turn, cheapest first."""
        super().__init__(verifier, text)
        self._decoder = Decoder(self.batch, self.batch.graphs["twin"], token_cost=TOKEN_COST)
        self._planner = Planner(self._decoder, helpers(self._decoder, text))
        self.encoders = self._planner.encoders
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

    def token_cost(self, slope: float) -> float:
        """It reads a fraction as much, but its kernel's arithmetic is the slower."""
        return 0.2 + 1.8 * slope

    def draft(self, rows: Sequence[Row], block_size: int) -> list[Draft]:
        for row, runner in self._guessed:
            self._noise.learn(runner.clarities, runner.guesses(), row.output[runner.start :])
        # A row that is still reading a forced prefix has no room, and the twin would read it all again at every step.
        runners = {row: Runner(_stand_in(row), _margin) for row in rows if row.room(block_size)}
        self._guessed = [
            pair for pair in runners.items() if pair[0].needs in ("ids", "scores") and not pair[0].fixed_block
        ]
        if not runners:
            return [NOTHING] * len(rows)
        helpers = self._planner if self.batch.size == 1 else None  # with more rows, its time is all arithmetic
        sure = run_ahead(self._decoder, helpers, list(runners.values()), block_size, self._noise.confidence, LEAST)
        drafts = {row: Draft(runner.guesses(), each) for (row, runner), each in zip(runners.items(), sure, strict=True)}
        return [drafts.get(row, NOTHING) for row in rows]

    def forecast(self, searches: Sequence[BeamSearch], depth: int) -> list[Forecast]:
        scouts = {search: _scout(search) for search in searches if _can_scout(search)}
        if not scouts:
            return [Forecast((), ())] * len(searches)
        sure = run_ahead(self._decoder, None, list(scouts.values()), depth, self._noise.confidence, LEAST_FOR_BEAMS)
        found = {search: scout.forecast(each) for (search, scout), each in zip(scouts.items(), sure, strict=True)}
        return [found.get(search, Forecast((), ())) for search in searches]


def _stand_in(row: Row) -> Row:
    other = replace(row, needs="ids", lossy=False)
    other.state = row.state
    return other


def _margin(verdict: Verdict, node: int) -> float:
    return float(verdict.arrays["margin"][verdict.first + node])


def _can_scout(search: BeamSearch) -> bool:
    """Whether the verifier's cache has all that leads to the beams."""
    parents = [beam.node.parent for beam in search.beams]
    return search.row.needs == "beams" and all(parent is None or parent.place >= 0 for parent in parents)


def _scout(search: BeamSearch) -> Scout:
    nodes = []
    for _, node, _ in search.beams:
        nodes.append(stand_in := Node(node.parent, node.token, node.output))
        stand_in.place, stand_in.sees, stand_in.scores = node.place, node.sees, node.scores if node.place >= 0 else None
    return Scout(search, search.branches.beyond(replace(search.row)), nodes, clears=False)
