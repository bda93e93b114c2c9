"""The named drafters, and the way from a call's `drafter` argument to a planner."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from seqdraft.bundle.folder import DRAFTER_KINDS, Bundle
from seqdraft.engines.base import Engine
from seqdraft.errors import Option, OptionError
from seqdraft.runtime.drafters import trained
from seqdraft.runtime.drafters.base import BaseDrafter
from seqdraft.runtime.drafters.input import InputDrafter
from seqdraft.runtime.drafters.smaller_model import ModelDrafter, check_compatible
from seqdraft.runtime.drafters.twin import TwinDrafter
from seqdraft.runtime.drafters.user import UserDrafter
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.decoder import Decoder
from seqdraft.runtime.planning.planner import Planner, claim_of
from seqdraft.runtime.request.tokenizer import Text

REMEMBERED = 8  # users' drafters whose record of acceptance is kept between calls


class Named(NamedTuple):
    make: Callable[[Decoder, Text], BaseDrafter]
    missing: Callable[[Batch], str | None] = BaseDrafter.missing  # why it cannot be used, and the fix


def _for_twin(decoder: Decoder, text: Text) -> list[BaseDrafter]:
    names = [name for name in ("input", *DRAFTER_KINDS) if not KINDS[name].missing(decoder.batch)]
    return [KINDS[name].make(decoder, text) for name in names[:2]]


# `auto` asks the first whenever it drafts, and weighs the others, which are listed best first.
KINDS: dict[str, Named] = {
    "input": Named(InputDrafter),
    **{kind: Named(partial(trained.make, kind), partial(trained.missing, kind)) for kind in DRAFTER_KINDS},
    "twin": Named(partial(TwinDrafter, helpers=_for_twin), TwinDrafter.missing),
}


class Drafters:
    """Makes each planner once, so that what it learns carries over from call to call."""

    def __init__(self, verifier: Decoder, text: Text, open_engine: Callable[[Bundle], Engine]) -> None:
        self._verifier, self._text, self._open_engine = verifier, text, open_engine
        self._missing = {name: kind.missing(verifier.batch) for name, kind in KINDS.items()}
        self.available = tuple(name for name, reason in self._missing.items() if reason is None)
        self._lock = threading.Lock()
        self._planners: dict[object, Planner] = {}
        self._foreign: dict[int, Planner] = {}
        self._batches: list[Batch] = []  # smaller models'

    def planner(self, drafter: Any) -> Planner | None:
        """`drafter` is a name, a smaller model's bundle, or a user's object."""
        if isinstance(drafter, str) and drafter == "none":
            return None
        with self._lock:
            if not isinstance(drafter, str | Bundle):
                return self._for_object(drafter)
            key = drafter if isinstance(drafter, str) else drafter.path
            if key not in self._planners:
                drafters = self._named(drafter) if isinstance(drafter, str) else [self._model(drafter)]
                self._planners[key] = Planner(self._verifier, drafters)
            return self._planners[key]

    def close(self) -> None:
        while self._batches:
            (batch := self._batches.pop()).scratch.forget_views()
            batch.engine.close()

    def _named(self, name: str) -> list[BaseDrafter]:
        if name != "auto" and name not in KINDS:
            raise OptionError(
                f"There is no drafter {name!r}. Use one of auto, none, {', '.join(self.available)}, "
                "or give a smaller model's folder or Hub id."
            )
        if reason := self._missing.get(name):
            raise OptionError(reason)
        if name != "auto":
            drafter = KINDS[name].make(self._verifier, self._text)
            self._verifier.batch.check_fits(claim_of([drafter]))
            return [drafter]
        # Each trained drafter reads every source that it might draft for, so `auto` takes only the best.
        lesser = [kind for kind in self.available if kind in DRAFTER_KINDS][1:]
        chosen: list[BaseDrafter] = []
        for kind in (kind for kind in self.available if kind not in lesser):
            drafter = KINDS[kind].make(self._verifier, self._text)
            if self._verifier.batch.rows_with(claim_of([*chosen, drafter])):  # within max_cache_bytes
                chosen.append(drafter)
        return chosen

    def _model(self, bundle: Bundle) -> BaseDrafter:
        check_compatible(bundle, self._verifier.batch, self._text)
        with ExitStack() as stack:
            stack.callback((engine := self._open_engine(bundle)).close)
            own = Batch(engine, bundle, self._verifier.batch.max_cache_bytes)
            drafter = ModelDrafter(self._verifier, self._text, own)
            self._verifier.batch.check_fits(claim_of([drafter]))
            stack.pop_all()
        self._batches.append(own)
        return drafter

    def _for_object(self, drafter: Any) -> Planner:
        if not callable(getattr(drafter, "draft", None)) or isinstance(drafter, type):
            raise OptionError(
                Option("drafter"),
                f" must be a name or an object with a method draft(rows, block_size), not {drafter!r}.",
            )
        planner = self._foreign.pop(id(drafter), None) or Planner(
            self._verifier, [UserDrafter(self._verifier, self._text, drafter)], foreign=True
        )
        self._foreign = dict(list(self._foreign.items())[1 - REMEMBERED :]) | {id(drafter): planner}
        return planner
