"""Accepting tokens after verification, in greedy decoding, sampling and beam search."""

from seqdraft.runtime.result import Step

__all__ = ["Step"]  # pickled results refer to `Step` in this module
