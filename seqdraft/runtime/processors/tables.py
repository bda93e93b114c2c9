"""The tables of banned and biased tokens, which are the same for every input of a call and so are built once."""

import math
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from seqdraft.runtime.ids import Ids
from seqdraft.runtime.settings.groups import Constraints
from seqdraft.runtime.settings.options import as_tuple

LARGEST_BIAS = 1e30  # stands in for infinity, so that scores stay finite


class TokenTables:
    def __init__(self, constraints: Constraints) -> None:
        self.ends = frozenset(as_tuple(constraints.eos_token_id))
        biases = {word: min(bias, LARGEST_BIAS) for word, bias in constraints.sequence_bias}
        words = [word for word in constraints.bad_words_ids if len(word) > 1 or word[0] not in self.ends]
        words += [word for word, bias in biases.items() if bias == -math.inf]
        # Bans and biases are keyed by the tokens that must come before. The entries under () apply everywhere.
        self.bans = followers(words)
        self.biases: dict[Ids, dict[int, float]] = {}
        for word, bias in biases.items():
            if bias > -math.inf:
                self.biases.setdefault(word[:-1], {})[word[-1]] = bias
        self._bad, self.bias = self.bans.pop((), []), self.biases.pop((), {})
        self._suppressed = constraints.suppress_tokens
        self.always = frozenset((*self._bad, *self._suppressed))  # the ids that are banned at every position
        self.contexts = sorted({*map(len, self.bans), *map(len, self.biases)})  # the lengths of the tables' keys
        widest = sum(max(map(len, table.values()), default=0) for table in (self.bans, self.biases))
        self.most_edits = len(self.always) + len(self.bias) + widest * len(self.contexts)

    @cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """As arrays for the host: the ids that are always banned, suppressed and biased, and the biases."""
        bad, suppressed, biased = (np.fromiter(ids, np.intp) for ids in (self._bad, self._suppressed, self.bias))
        return bad, suppressed, biased, np.fromiter(self.bias.values(), np.float32)


def followers(words: Iterable[Ids]) -> dict[Ids, list[int]]:
    """Index token sequences by all but their last token. -> for each such context, the tokens that complete it"""
    table: dict[Ids, list[int]] = {}
    for word in words:
        table.setdefault(word[:-1], []).append(word[-1])
    return table
