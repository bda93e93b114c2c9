"""The named drafters."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from seqdraft.bundle.folder import DRAFTER_KINDS
from seqdraft.runtime.drafters import trained
from seqdraft.runtime.drafters.base import BaseDrafter, DrafterSet
from seqdraft.runtime.drafters.draft_model import DraftLoop
from seqdraft.runtime.drafters.input import InputDrafter
from seqdraft.runtime.drafters.twin import TwinDrafter, twin_runner
from seqdraft.runtime.loop import Loop
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.runner import ModelRunner
from seqdraft.runtime.speculation.speculator import Speculation, Speculator
from seqdraft.runtime.text.tokenizer import Text


class DrafterKind(NamedTuple):
    make: Callable[[ModelRunner, Text], BaseDrafter]
    missing: Callable[[Batch], str | None] = lambda _: None  # why the drafter cannot be used here, and the fix


def draft_loop(runner: ModelRunner, text: Text, helpers: Sequence[str]) -> DraftLoop:
    """The loop of a draft model, which is itself sped up by the first two of the named drafters that are available."""
    loop = Loop(runner, Speculator(runner))
    if not (names := [name for name in helpers if not KINDS[name].missing(runner.batch)][:2]):
        return DraftLoop(loop)
    drafters = DrafterSet([KINDS[name].make(runner, text) for name in names])
    return DraftLoop(loop, drafters, Speculation(drafters, None), Speculation(drafters, runner.batch.max_block))


def _twin(verifier: ModelRunner, text: Text) -> TwinDrafter:
    return TwinDrafter(verifier, text, draft_loop(twin_runner(verifier), text, TwinDrafter.helpers))


# The drafter `auto` starts with the first of these. The costlier drafters follow, best first.
KINDS: dict[str, DrafterKind] = {
    "input": DrafterKind(InputDrafter),
    **{kind: DrafterKind(partial(trained.make, kind), partial(trained.missing, kind)) for kind in DRAFTER_KINDS},
    "twin": DrafterKind(_twin, TwinDrafter.missing),
}
