"""Drafts for beam search. A level is gained only if all its beams were drafted, so levels are weighed whole."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from seqdraft.runtime.draft import DeviceDraft, Draft, cut, pruned
from seqdraft.runtime.drafters.base import NO_FORECAST, Forecast, by_beam
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.model.block import tree_layout
from seqdraft.runtime.planning.calibration import Calibration
from seqdraft.runtime.planning.policy import QUEUED_NODES, Contender, Policy
from seqdraft.runtime.planning.single import SURE, allowed, within
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.beams import BeamSearch


class LevelsOffer(NamedTuple):
    forecast: Forecast
    chances: list[float]  # that each level will be reached


class BeamPolicy(Policy):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._before: dict[BeamSearch, int] = {}
        self._made: list[tuple[BeamSearch, Forecast, Calibration]] = []
        self._reached: list[set[Ids]] = []  # by each of those forecasts

    def breadth(self, searches: Sequence[BeamSearch]) -> int:
        return max(search.options.num_beams for search in searches)

    def adaptive(self, searches: Sequence[BeamSearch], most: int) -> None:
        if self.decoder.batch.takes_trees:  # or else the output would depend on the clock
            super().adaptive(searches, most)

    def fixed(self, searches: Sequence[BeamSearch], block_size: int) -> None:
        """`block_size` is the depth after each beam, as far as the bundle's largest block allows."""
        forecasts = dict(zip(searches, self._ask(self.contenders[0], searches, block_size), strict=True))
        if self.queued:
            return
        unsure = [search for search, (_, sure) in forecasts.items() if not sure or sure[0] < SURE]
        if len(self.contenders) > 1 and unsure:
            forecasts |= zip(unsure, self._ask(self.contenders[1], unsure, block_size), strict=True)
        for search, forecast in forecasts.items():
            self._give(search, forecast, block_size)

    def offer(
        self, contender: Contender, searches: Sequence[BeamSearch], price: float, most: int, earlier: Any = None
    ) -> list[LevelsOffer]:
        if earlier is None:
            self._made, self._before = [], {search: search.level for search in searches}
        forecasts, calibration = self._ask(contender, searches, most), contender.calibration
        self._made += [(search, forecast, calibration) for search, forecast in zip(searches, forecasts, strict=True)]
        offers = [LevelsOffer(forecast, calibration.chances(_levels(forecast), price)) for forecast in forecasts]
        earlier = offers if self.queued else earlier or offers  # there is no room for both
        return [max(pair, key=lambda offer: sum(offer.chances)) for pair in zip(offers, earlier, strict=True)]

    def gain(self, offers: Sequence[LevelsOffer], price: float) -> float:
        return sum(chance - price for offer in offers for chance in offer.chances) / len(offers)

    def commit(self, searches: Sequence[BeamSearch], offers: Sequence[LevelsOffer], price: float) -> bool:
        for search, (forecast, chances) in zip(searches, offers, strict=True):
            if chances:
                self._give(search, forecast, len(chances))
        self._reached = [_reached(search, forecast) for search, forecast, _ in self._made]
        return bool(self.queued) or any(offer.chances for offer in offers)

    def review(self) -> float:
        """Even a forecast that was not verified shows how far it was right."""
        for (search, forecast, calibration), outputs in zip(self._made, self._reached, strict=True):
            right = [outputs.issuperset(beams) for beams in search.passed]
            calibration.learn(_levels(forecast), [at if each else -1 for at, each in enumerate(right)])
        tokens = sum(search.level - level + bool(search.hypotheses) for search, level in self._before.items())
        return tokens / len(self._before)

    def _ask(self, contender: Contender, searches: Sequence[BeamSearch], depth: int) -> list[Forecast]:
        batch = self.decoder.batch
        for search in searches:
            search.make_room(batch)
        depth = min(depth, (batch.max_block + 1) // self.breadth(searches) - 1)
        if depth <= 0 or (self.can_queue(searches) and self._queue(contender, searches, depth)):
            return [NO_FORECAST] * len(searches)
        return contender.drafter.forecast(searches, depth)

    def _queue(self, contender: Contender, searches: Sequence[BeamSearch], budget: int) -> bool:
        """Have the drafter go on from each beam in turn, all in the decoder's launch. Return whether it can."""
        depth, tips = budget, [search.tips() for search in searches]
        if not searches[0].row.fixed_block:
            budget = min(budget, max(1, QUEUED_NODES // self.breadth(searches) - 1))
            depth = self.queued_depth(contender)
        drafts: dict[Row, DeviceDraft] = {}
        for rows in by_beam(tips):
            if not (queued := contender.drafter.queue(rows, budget, depth)):
                return False
            offset = sum(part.guesses for part in self.queued)
            drafts |= {row: cut(queued[0], budget, row.room(budget), offset) for row in rows}
            self.queued += queued[1]
        for search, rows in zip(searches, tips, strict=True):
            search.device_drafts = [drafts[row] for row in rows]
        return True

    def _give(self, search: BeamSearch, forecast: Forecast, depth: int) -> None:
        most, drafts = self.decoder.batch.max_block, []
        for row, draft in zip(search.tips(), forecast.drafts, strict=False):
            depths = tree_layout(tuple(draft.tree()))[0]
            shallow = pruned(draft, [node for node, level in enumerate(depths) if level < depth])
            drafts.append(allowed(row, within(row, shallow, most, most, trees=True)))
        search.drafts = drafts


def _levels(forecast: Forecast) -> Draft:
    """The levels as a chain, so that they are calibrated as tokens are."""
    return Draft(range(len(forecast.confidence)), forecast.confidence)


def _reached(search: BeamSearch, forecast: Forecast) -> set[Ids]:
    """Every output in a forecast."""
    outputs = set()
    for beam, draft in zip(search.beams, forecast.drafts, strict=False):
        known = [beam.node.output or ()]
        for token, parent in zip(draft.tokens, draft.tree(), strict=True):
            known.append((*known[parent + 1], token))
        outputs.update(known)
    return outputs
