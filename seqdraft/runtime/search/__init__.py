"""What is done with a verdict: greedy decoding, sampling and beams, under the generation rules."""

from dataclasses import dataclass


# Pickled results name this class by this module, so it stays here.
@dataclass(frozen=True)
class Step:
    """One verifier call, as token ids: the drafted ones that were kept, those that were not, and its own."""

    accepted: tuple[int, ...]
    rejected: tuple[int, ...]
    token: int
