"""A row's share of the caches: where it lies, and how much of it is in use."""

from typing import Any

from seqdraft.runtime.ids import Ids, shared_length


class Slot:
    """The batch gives it its `index`. Whoever decodes in it says afterwards, through `keep`, how much still counts."""

    __slots__ = ("_drafters", "encoders", "filled", "index", "newest_state")

    def __init__(self) -> None:
        self.index = -1
        self.filled = 0  # places in use in the decoder's cache. For one output that is its length, less any unread
        self.encoders: tuple[Any, ...] = ()  # that have read the row's window into it, so that another row may reuse it
        self.newest_state: tuple[Any, int] | None = (
            None  # a decoder's `States`, and the one that chose the newest token
        )
        self._drafters: dict[str, Ids] = {}  # by trained drafter: the tokens in its own cache

    def keep(self, places: int, newest_state: tuple[Any, int] | None = None) -> None:
        """Caches are written in place, so dropping a rejected draft is only this."""
        self.filled, self.newest_state = places, newest_state or self.newest_state

    def fork(self, filled: int | None = None) -> "Slot":
        """The same memory, for a stand-in row that counts its places by itself. Drafters' caches stay in common."""
        other = Slot()
        other.index, other.newest_state, other._drafters = self.index, self.newest_state, self._drafters
        other.filled = self.filled if filled is None else filled
        return other

    def drafter_filled(self, kind: str) -> int:
        return len(self._drafters.get(kind, ()))

    def drafter_reads(self, kind: str, tokens: Ids) -> int:
        """Note that a drafter's cache is about to hold these. -> how many, short of the newest, it holds already"""
        held, self._drafters[kind] = self._drafters.get(kind, ()), tokens
        return shared_length(held, tokens[:-1])

    def drafter_wrote(self, kind: str, output: Ids, tokens: Ids) -> None:
        """Its own draft follows that output in its cache, unless it has read another beam since."""
        if self._drafters[kind][1:] == output:
            self._drafters[kind] += tokens

    def forget_drafts(self) -> None:
        self._drafters.clear()

    def extent(self) -> int:
        """The places that must survive when the caches are laid out again."""
        return max([self.filled + 1, *map(len, self._drafters.values())])
