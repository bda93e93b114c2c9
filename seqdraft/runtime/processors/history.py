"""The tokens and n-grams that an output already contains, at a cost that does not grow with its length."""

import math

from seqdraft.runtime.ids import Ids


class History:
    """An index of outputs that branch and roll back, as drafts and beams do.

    Such outputs agree on all but their last few tokens. That common prefix, the trunk, is indexed once, and only the
    rest is scanned.
    """

    def __init__(self, start: int, ngram: int) -> None:
        self._start, self._context = start, max(0, ngram - 1)
        self._lag = 8  # the trunk ends at least this many tokens before the output does
        self._forget()

    def _forget(self) -> None:
        self._trunk: Ids = ()
        self._beyond: tuple[float, ...] = (math.inf,)  # sorts after every output that starts with the trunk
        self._tokens = {self._start}
        self._followers: dict[Ids, set[int]] = {}

    def last(self, output: Ids, count: int) -> Ids:
        """The last `count` tokens that the decoder read, the start token included. Fewer if there are fewer."""
        return output[len(output) - count :] if count <= len(output) else (self._start, *output)

    def tokens(self, output: Ids) -> set[int]:
        known = self._follow(output)
        return self._tokens.union(output[known:])

    def repeats(self, output: Ids) -> set[int]:
        """The tokens that would complete an n-gram for the second time."""
        if not (size := self._context):
            return self.tokens(output)
        rest = self.last(output, len(output) - self._follow(output) + size)
        context, newest = rest[-size:], rest[-1]
        found, end = set(self._followers.get(context, ())), 0
        for _ in range(rest.count(newest) - 1):
            end = rest.index(newest, end) + 1
            if end >= size and rest[end - size : end] == context:
                found.add(rest[end])
        return found

    def _follow(self, output: Ids) -> int:
        """Make the trunk a prefix of `output` that ends not far from the output's end. Return the trunk's length."""
        if not self._trunk <= output < self._beyond:  # this tests for a prefix without copying
            self._lag *= 2  # branches diverge further back than was allowed for. Doubling makes this rare.
            self._forget()
        if len(output) - (known := len(self._trunk)) > 2 * self._lag:
            self._trunk = trunk = output[: -self._lag]
            self._beyond = (*trunk, math.inf)
            self._tokens.update(trunk[known:])
            if size := self._context:
                new = self.last(trunk, len(trunk) - known + size)
                for end in range(size, len(new)):
                    self._followers.setdefault(new[end - size : end], set()).add(new[end])
        return len(self._trunk)
