"""One output in the making."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from seqdraft.runtime.ids import Ids
from seqdraft.runtime.rules.rules import Rules
from seqdraft.runtime.slot import Slot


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
    source: Source  # as the encoder read it, task prefix and special tokens included
    guide: Ids  # what the output may resemble, in the output's vocabulary: the source text, or a guess
    output: Ids  # the tokens so far, without the start token
    fixed_block: bool  # the caller set block_size, so a drafter should not stop early
    rules: Rules
    slot: Slot = field(default_factory=Slot)
    sampled: bool = False
    lossy: bool = False  # its output depends on the draft, which must then be a chain that the host has seen
    rejected: tuple[Ids, list[int]] | None = None  # the latest draft's rejected tokens, and the choice at each of them
    state: dict[Any, Any] = field(default_factory=dict, init=False)  # drafters' notes on this row

    def unread(self) -> Ids:
        """The tokens that the decoder has yet to read. Usually just the newest."""
        filled = self.slot.filled
        return self.output[filled - 1 :] if filled else (self.rules.start, *self.output)

    def room(self, block_size: int) -> int:
        """How far a draft can go within a block, and within the output's limit."""
        done = len(self.output)
        room = min(block_size - done + self.slot.filled, self.rules.limit - done - 1)
        return room if room > 0 else 0
