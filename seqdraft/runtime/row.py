"""One output in the making."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from seqdraft.runtime.search.rules import Ids, Rules

# What a row needs back from the verifier: the best id, the best few in order, their log-probabilities, or all scores.
Needs = Literal["ids", "ranks", "scores", "samples", "scored samples", "beams", "logits"]


@dataclass(eq=False, slots=True)
class Features:
    """A source that is not tokens: a window of audio. Its length is that of the encoder's output."""

    values: np.ndarray  # [frames, mels], or [positions, width] once an encoder has read them
    positions: int

    def __len__(self) -> int:
        return self.positions


Source = Ids | Features


@dataclass(eq=False, slots=True)
class Row:
    """What a drafter sees of one input. Only the first five fields are public."""

    source: Source  # as the encoder read it, task prefix and special tokens included
    guide: Ids  # what the output may resemble, in the output's vocabulary: the source text, or a guess
    output: Ids  # the tokens so far, without the start token
    fixed_block: bool  # the caller set block_size, so a drafter should not stop early
    state: dict[Any, Any] = field(default_factory=dict, init=False)  # a drafter's own notes on this row

    rules: Rules
    needs: Needs = "ids"
    sampled: bool = False
    top_k: int = 0  # where it needs samples
    lossy: bool = False  # its output depends on the draft, which must then be a chain that the host has seen
    slot: int = -1  # its place in the pool
    encoded: tuple[Any, ...] = ()  # the encoders that have read its window into that slot
    cached: int = 0  # places in use in its cache; for one beam, len(output) unless tokens still wait to be read
    held: dict[str, Ids] = field(default_factory=dict)  # by trained kind: the tokens in its cache, in this slot
    newest_state: tuple[Any, int] | None = None  # a decoder's `States`, and the one that chose the newest token
    overruled: tuple[Ids, list[int]] | None = None  # the latest draft's rejected tokens, and the choice for each place

    def unread(self) -> Ids:
        """The tokens that the decoder has yet to read. Usually just the newest."""
        return self.output[self.cached - 1 :] if self.cached else (self.rules.start, *self.output)

    def room(self, block_size: int) -> int:
        """How far a draft can go within a block, and within the output's limit."""
        done = len(self.output)
        room = min(block_size - done + self.cached, self.rules.limit - done - 1)
        return room if room > 0 else 0


def shared_length(first: Ids, second: Ids) -> int:
    """How many tokens two sequences start with in common. Quickest where they part near the end."""
    end, stride = min(len(first), len(second)), 8
    same = end
    while first[:same] != second[:same]:
        same, stride = max(0, same - stride), stride * 4
    while same < end and first[same] == second[same]:
        same += 1
    return same
