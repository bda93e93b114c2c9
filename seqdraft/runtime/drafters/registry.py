"""The named drafters."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from seqdraft.bundle.folder import DRAFTER_KINDS
from seqdraft.runtime.drafters import trained
from seqdraft.runtime.drafters.base import BaseDrafter
from seqdraft.runtime.drafters.input import InputDrafter
from seqdraft.runtime.drafters.twin import TwinDrafter
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.decoder import Decoder
from seqdraft.runtime.text.tokenizer import Text


class Named(NamedTuple):
    make: Callable[[Decoder, Text], BaseDrafter]
    missing: Callable[[Batch], str | None] = lambda _: None  # why it cannot be used here, and the fix


# `auto` asks the first whenever it drafts, and weighs the others, which are listed best first.
KINDS: dict[str, Named] = {
    "input": Named(InputDrafter),
    **{kind: Named(partial(trained.make, kind), partial(trained.missing, kind)) for kind in DRAFTER_KINDS},
    "twin": Named(TwinDrafter, TwinDrafter.missing),
}
