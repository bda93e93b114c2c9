"""A call's drafters, with a policy for each kind of search that says when to ask them."""

from collections.abc import Sequence

from seqdraft.runtime.drafters.base import BaseDrafter
from seqdraft.runtime.model.batch import DrafterCaches
from seqdraft.runtime.model.decoder import Decoder
from seqdraft.runtime.planning.beams import BeamPolicy
from seqdraft.runtime.planning.policy import Policy
from seqdraft.runtime.planning.single import SinglePolicy
from seqdraft.runtime.search.base import Search
from seqdraft.runtime.search.beams import BeamSearch


def caches_of(drafters: Sequence[BaseDrafter]) -> DrafterCaches:
    fields = [field for drafter in drafters for encoder in drafter.encoders for field in encoder.fields]
    return DrafterCaches(frozenset(fields), frozenset(batch for drafter in drafters for batch in drafter.batches))


class Planner:
    def __init__(self, decoder: Decoder, drafters: Sequence[BaseDrafter], *, custom: bool = False) -> None:
        """`drafters` come cheapest first. `custom` marks a user's own, which is asked at every step."""
        self.drafters, self.custom = drafters, custom
        self.encoders = [encoder for drafter in drafters for encoder in drafter.encoders]
        self.caches = caches_of(drafters)
        self.single = SinglePolicy(decoder, decoder.costs, drafters, custom=custom)
        self.beams = BeamPolicy(decoder, decoder.beam_costs, drafters, custom=custom)

    def load(self) -> None:
        for drafter in self.drafters:
            drafter.load()

    def policy(self, search: Search) -> Policy:
        return self.beams if isinstance(search, BeamSearch) else self.single
