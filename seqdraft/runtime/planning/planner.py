"""A call's drafters, with a policy for each kind of search that says when to ask them."""

from collections.abc import Sequence

from seqdraft.runtime.drafters.base import BaseDrafter
from seqdraft.runtime.model.batch import Claim
from seqdraft.runtime.model.decoder import Decoder, Pending
from seqdraft.runtime.planning.beams import BeamPolicy
from seqdraft.runtime.planning.policy import Policy
from seqdraft.runtime.planning.single import SinglePolicy
from seqdraft.runtime.search.base import Search
from seqdraft.runtime.search.beams import BeamSearch


def claim_of(drafters: Sequence[BaseDrafter]) -> Claim:
    fields = [field for drafter in drafters for encoder in drafter.encoders for field in encoder.fields]
    return Claim(frozenset(fields), frozenset(batch for drafter in drafters for batch in drafter.batches))


class Planner:
    def __init__(self, decoder: Decoder, drafters: Sequence[BaseDrafter], *, foreign: bool = False) -> None:
        """`drafters` come cheapest first. `foreign` marks a user's, which is asked at every step."""
        self.drafters, self.foreign, self._decoder = drafters, foreign, decoder
        self.encoders = [encoder for drafter in drafters for encoder in drafter.encoders]
        self.claim = claim_of(drafters)
        self.single = SinglePolicy(decoder, decoder.costs, drafters, rests=not foreign)
        self.beams = BeamPolicy(decoder, decoder.beam_costs, drafters, rests=not foreign)

    def load(self) -> None:
        for drafter in self.drafters:
            drafter.load()

    def propose(
        self, searches: Sequence[Search], block_size: int | None, most: int | None, *, may_queue: bool
    ) -> Pending | None:
        """Give searches of one kind their drafts. Return any work that must go in the decoder's launch."""
        policy: Policy = self.beams if isinstance(searches[0], BeamSearch) else self.single
        policy.pending, policy.may_queue = None, may_queue
        if block_size is not None:
            policy.fixed(searches, block_size)
        else:
            policy.adaptive(searches, most or self._decoder.batch.max_block)
        return policy.pending

    def learn(self) -> None:
        self.single.learn()
        self.beams.learn()
