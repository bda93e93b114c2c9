"""A draft: guessed tokens, as a chain or a tree."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache


# Nothing changes a draft, but the class is not frozen, since that triples the time to make one for every row and step.
@dataclass(slots=True, unsafe_hash=True)
class Draft:
    """Guessed tokens, each with the probability that the token is accepted, given that all its ancestors are.

    The tokens are a chain, unless `parents` gives each token's parent: an earlier index, or -1 for the output.
    """

    tokens: Sequence[int]
    confidence: Sequence[float]
    parents: Sequence[int] | None = None

    def tree(self) -> Sequence[int]:
        """Each token's parent, for a chain too."""
        return range(-1, len(self.tokens) - 1) if self.parents is None else self.parents

    def depths(self) -> list[int]:
        """Each token's depth. A token that directly follows the output has depth 1."""
        depths = [0]
        for parent in self.tree():
            depths.append(depths[parent + 1] + 1)
        return depths[1:]


EMPTY_DRAFT = Draft((), ())


def placeholder(index: int) -> int:
    """A negative id that stands for the token at `index` of a drafter's output, which is still on the device.

    A draft of placeholders goes through a search like any other. The model runner puts the real tokens in.
    """
    return ~index


def has_placeholders(draft: Draft) -> bool:
    """Placeholders always come after a draft's real tokens."""
    return bool(draft.tokens) and draft.tokens[-1] < 0


@lru_cache(maxsize=1024)
def cut_placeholders(draft: Draft, count: int, depth: int, offset: int = 0) -> Draft:
    """The first `count` placeholders that are no deeper than `depth`, with `offset` added to each one's index."""
    smaller = pruned(draft, [node for node, level in enumerate(draft.depths()) if level <= depth][: max(0, count)])
    return Draft(tuple([token - offset for token in smaller.tokens]), smaller.confidence, smaller.parents)


def pruned(draft: Draft, kept: Iterable[int]) -> Draft:
    """The `kept` nodes in the given order, without any node whose parent does not come before it."""
    old, places = draft.tree(), {-1: -1}
    for node in kept:
        if old[node] in places:
            places[node] = len(places) - 1
    nodes = list(places)[1:]
    parents = tuple([places[old[node]] for node in nodes])
    chain = parents == tuple(range(-1, len(nodes) - 1))
    tokens, confidence = tuple([draft.tokens[node] for node in nodes]), [draft.confidence[node] for node in nodes]
    return Draft(tokens, tuple(confidence), None if chain else parents)


def joined(first: Draft, second: Draft) -> Draft:
    """A tree that has both drafts as branches after the output."""
    if not first.tokens or not second.tokens:
        return first if first.tokens else second
    offset = len(first.tokens)
    parents = (*first.tree(), *[parent + offset if parent >= 0 else -1 for parent in second.tree()])
    return Draft((*first.tokens, *second.tokens), (*first.confidence[:offset], *second.confidence), parents)
