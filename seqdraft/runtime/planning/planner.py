"""A call's drafters, with a policy for each kind of search that says when to ask them."""

from collections.abc import Sequence

from seqdraft.runtime.drafters.base import BaseDrafter
from seqdraft.runtime.model.batch import Claim
from seqdraft.runtime.model.decoder import Decoder, QueuedDraft
from seqdraft.runtime.planning.beams import BeamPolicy
from seqdraft.runtime.planning.policy import Policy
from seqdraft.runtime.planning.single import SinglePolicy
from seqdraft.runtime.search.base import Search
from seqdraft.runtime.search.beams import BeamSearch


def claim_of(drafters: Sequence[BaseDrafter]) -> Claim:
    fields = [field for drafter in drafters for encoder in drafter.encoders for field in encoder.fields]
    return Claim(frozenset(fields), frozenset(batch for drafter in drafters for batch in drafter.batches))


class Planner:
    def __init__(self, decoder: Decoder, drafters: Sequence[BaseDrafter], *, custom: bool = False) -> None:
        """`drafters` come cheapest first. `custom` marks a user's own, which is asked at every step."""
        self.drafters, self.custom, self._decoder = drafters, custom, decoder
        self.encoders = [encoder for drafter in drafters for encoder in drafter.encoders]
        self.claim = claim_of(drafters)
        self.single = SinglePolicy(decoder, decoder.costs, drafters, skips=not custom)
        self.beams = BeamPolicy(decoder, decoder.beam_costs, drafters, skips=not custom)

    def load(self) -> None:
        for drafter in self.drafters:
            drafter.load()

    def propose(
        self, searches: Sequence[Search], block_size: int | None, most: int | None, *, may_queue: bool
    ) -> list[QueuedDraft]:
        """Give searches of one kind their drafts. Return any drafter's parts of the decoder's launch."""
        policy: Policy = self.beams if isinstance(searches[0], BeamSearch) else self.single
        policy.queued, policy.may_queue = [], may_queue
        if block_size is not None:
            policy.fixed(searches, block_size)
        else:
            policy.adaptive(searches, most or self._decoder.batch.max_block)
        return policy.queued

    def learn(self) -> None:
        self.single.learn()
        self.beams.learn()
