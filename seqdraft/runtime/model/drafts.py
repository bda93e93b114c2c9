"""The drafts of one step, as the speculator hands them to the model runner."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from seqdraft.runtime.draft import Draft
from seqdraft.runtime.model.launch import Arrays, LaunchPart


class DeferredDraft(NamedTuple):
    """A drafter's graphs, to be run in the verifier's own launch so that the host waits for the device only once.

    The graphs leave each row's `deferred_tokens` in the tensor `drafted`. Placeholders refer to those tokens.
    """

    part: LaunchPart
    deferred_tokens: int
    write: Callable[[Arrays], None]  # fills the part's inputs
    # Called after the launch with the tokens of this part and of all later parts, by slot.
    done: Callable[[list[list[int]]], None] | None = None


class Drafts:
    __slots__ = ("by_slot", "deferred", "every_step", "seconds", "trials")

    def __init__(self, rows: int) -> None:
        # A search has no draft, or one draft for each of its beams. Without beam search, that is a single draft.
        self.by_slot: list[Sequence[Draft]] = [()] * rows
        self.deferred: Sequence[DeferredDraft] = ()
        self.every_step = False  # some drafter must be asked at every step, which rules out a multi-step launch
        self.seconds = 0.0  # the time that drafting took
        self.trials: list[Any] = []  # the speculator's `DraftTrial`s, which update its statistics after the step


def concatenate_steps(parts: Sequence[Arrays], name: str) -> np.ndarray:
    """The output `name` of every step of a drafter's parts, side by side. -> [batch, guesses]"""
    arrays = [each[name] for each in parts]
    arrays = [each if each.ndim == 2 else each.swapaxes(0, 1).reshape(each.shape[1], -1) for each in arrays]
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=1)
