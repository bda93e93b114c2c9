"""A row is one sequence that is being decoded, and its slot is its share of the KV caches."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from seqdraft.runtime.ids import Ids, shared_length
from seqdraft.runtime.processors.logits import LogitsProcessors


class Slot:
    """One `index` along the caches' batch axis, which the batch assigns. Caches are contiguous and not paged.

    After each step, the search sets `filled` to the number of cached tokens that are still valid.
    """

    __slots__ = ("_drafters", "encoders", "filled", "index", "newest_state")

    def __init__(self) -> None:
        self.index = -1
        self.filled = 0  # the valid tokens in the decoder's KV cache. With beams, this counts all the branches.
        # The encoders that have run on this slot's audio. A retry of the same window reuses their results.
        self.encoders: tuple[Any, ...] = ()
        # For trained drafters: the hidden state that chose the newest token, as a `HiddenStates` and an index.
        self.newest_state: tuple[Any, int] | None = None
        self._drafters: dict[str, Ids] = {}  # the tokens in each trained drafter's own KV cache

    def keep(self, places: int) -> None:
        """Caches are written in place, so rolling back a rejected draft only lowers the count of valid places."""
        self.filled = places

    def fork(self, filled: int | None = None) -> "Slot":
        """The same cache memory with a `filled` of its own, for a drafter's copy of the row."""
        other = Slot()
        other.index, other.newest_state, other._drafters = self.index, self.newest_state, self._drafters
        other.filled = self.filled if filled is None else filled
        return other

    def drafter_filled(self, kind: str) -> int:
        return len(self._drafters.get(kind, ()))

    def drafter_reads(self, kind: str, tokens: Ids) -> int:
        """Record that a drafter's cache is about to hold `tokens`.

        -> the length of the prefix that is already cached, which never includes the last token
        """
        held, self._drafters[kind] = self._drafters.get(kind, ()), tokens
        return shared_length(held, tokens[:-1])

    def drafter_wrote(self, kind: str, output: Ids, tokens: Ids) -> None:
        """Record that a drafter's cache has the draft `tokens` after `output`, unless the cache holds another beam."""
        if self._drafters[kind][1:] == output:
            self._drafters[kind] += tokens

    def forget_drafts(self) -> None:
        self._drafters.clear()

    def extent(self) -> int:
        """The number of cache places that must be kept when the caches are laid out again."""
        return max([self.filled + 1, *map(len, self._drafters.values())])


@dataclass(eq=False, slots=True)
class Features:
    """A source that is not tokens: a window of audio. Its length is that of the encoder's output."""

    values: np.ndarray  # [frames, mels], or [positions, width] if the audio is already encoded
    positions: int

    def __len__(self) -> int:
        return self.positions


Source = Ids | Features


@dataclass(eq=False, slots=True)
class RowState:
    source: Source  # as the encoder read it, task prefix and special tokens included
    guide: Ids  # what the output may resemble, in the output's vocabulary: the source text, or a guess
    output: Ids  # the tokens so far, without the start token
    fixed_block: bool  # the caller set block_size, so a drafter should not stop early
    processors: LogitsProcessors
    slot: Slot = field(default_factory=Slot)
    sampled: bool = False
    lossy: bool = False  # the output depends on the draft, which must then be a chain of tokens that the host knows
    rejected: tuple[Ids, list[int]] | None = None  # the last draft's rejected tokens, and the verifier's choice at each
    state: dict[Any, Any] = field(default_factory=dict, init=False)  # whatever each drafter keeps about this row

    @property
    def behind(self) -> int:
        """How many tokens before the newest one are not yet in the KV cache."""
        return len(self.output) - self.slot.filled

    @property
    def left(self) -> int:
        """The deepest draft that fits within the output's length limit, together with the verifier's own token."""
        return self.processors.limit - len(self.output) - 1

    def room(self, block_size: int) -> int:
        """The longest draft that fits both in a block of this size and within the output's length limit."""
        length = len(self.output)  # this runs for every row at every step, so it spells out `behind` and `left`
        in_block, in_output = block_size - length + self.slot.filled, self.processors.limit - length - 1
        room = in_block if in_block < in_output else in_output
        return room if room > 0 else 0
