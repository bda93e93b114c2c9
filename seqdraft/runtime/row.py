"""One output in the making."""

from dataclasses import dataclass, field
from typing import Any, Literal

from seqdraft.engines.base import Tensor
from seqdraft.runtime.search.rules import Ids, Rules

# What a row needs back from the verifier beside the chosen ids.
Needs = Literal["ids", "scores", "beam scores", "logits"]


@dataclass(eq=False, slots=True)
class Row:
    """What a drafter sees of one input. Only the first five fields are public."""

    source: Ids  # as the encoder read it, task prefix and special tokens included
    guide: Ids  # what the output may resemble, in the output's vocabulary: the source text, or a guess
    output: Ids  # the tokens so far, without the start token
    fixed_block: bool  # the caller set block_size, so a drafter should not stop early
    state: dict[Any, Any] = field(default_factory=dict, init=False)  # a drafter's own notes on this row

    rules: Rules
    needs: Needs = "ids"
    slot: int = -1  # its place in the pool
    cached: int = 0  # positions in the cache; len(output) unless forced tokens still wait to be read
    newest_state: tuple[Tensor, int] | None = None  # a decoder's states, and the one that chose the newest token
    overruled: tuple[Ids, Ids] = ((), ())  # the latest draft's rejected tokens, and the decoder's choice for each place

    def unread(self) -> Ids:
        """The tokens that the decoder has yet to read. Usually just the newest."""
        return self.output[self.cached - 1 :] if self.cached else (self.rules.start, *self.output)

    def room(self, block_size: int) -> int:
        """How many tokens can be drafted within a block, and within the output's limit."""
        done = len(self.output)
        return max(0, min(block_size - (done - self.cached), self.rules.limit - done - 1))

    def extend(self, tokens: Ids) -> None:
        """Add verified tokens. All but the last were in the block, so the cache has them."""
        self.output += tokens
        self.cached = len(self.output)
