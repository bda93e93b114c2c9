"""A draft: guessed tokens, as a chain or a tree."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from seqdraft.runtime.ids import Ids


@dataclass(frozen=True, slots=True)
class Draft:
    """Guessed tokens, each with the chance, from 0 to 1, that it is right if all that lead to it are.

    They are a chain, unless `parents` gives the index of the earlier token that each follows, or -1 for the output.
    """

    tokens: Sequence[int]
    confidence: Sequence[float]
    parents: Sequence[int] | None = None

    def tree(self) -> Sequence[int]:
        return range(-1, len(self.tokens) - 1) if self.parents is None else self.parents

    def depths(self) -> list[int]:
        """Of each token. Those that follow the output have 1."""
        depths = [0]
        for parent in self.tree():
            depths.append(depths[parent + 1] + 1)
        return depths[1:]


NOTHING = Draft((), ())


class DeviceDraft(NamedTuple):
    """The shape of a draft whose tokens go from drafter to verifier on the device, unseen by the host until after."""

    places: Ids  # of each node's token in the drafter's output
    parents: Ids  # as a `Draft` has them

    @property
    def is_chain(self) -> bool:
        return len(set(self.parents)) == len(self.parents)


NO_DEVICE_DRAFT = DeviceDraft((), ())


@lru_cache(maxsize=1024)
def cut(draft: DeviceDraft, count: int, depth: int, offset: int = 0) -> DeviceDraft:
    """Its first `count` nodes of those no deeper than `depth`, for an output that lies `offset` further on."""
    whole = Draft(draft.places, draft.places, draft.parents)
    smaller = pruned(whole, [node for node, level in enumerate(whole.depths()) if level <= depth][: max(0, count)])
    return DeviceDraft(tuple([place + offset for place in smaller.tokens]), tuple(smaller.tree()))


def pruned(draft: Draft, kept: Iterable[int]) -> Draft:
    """These nodes, in this order, less any whose parent is not before it. A tree that is a chain becomes one."""
    old, places = draft.tree(), {-1: -1}
    for node in kept:
        if old[node] in places:
            places[node] = len(places) - 1
    nodes = list(places)[1:]
    parents = tuple([places[old[node]] for node in nodes])
    chain = parents == tuple(range(-1, len(nodes) - 1))
    tokens, confidence = tuple([draft.tokens[node] for node in nodes]), [draft.confidence[node] for node in nodes]
    return Draft(tokens, confidence, None if chain else parents)


def joined(first: Draft, second: Draft) -> Draft:
    """Both, side by side after the output."""
    if not first.tokens or not second.tokens:
        return first if first.tokens else second
    offset = len(first.tokens)
    parents = (*first.tree(), *[parent + offset if parent >= 0 else -1 for parent in second.tree()])
    return Draft((*first.tokens, *second.tokens), (*first.confidence[:offset], *second.confidence), parents)
