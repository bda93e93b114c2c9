"""Accepting tokens after verification: greedy decoding, sampling and beams, under the generation rules."""

from seqdraft.runtime.result import Step

__all__ = ["Step"]  # pickled results name it by this module
