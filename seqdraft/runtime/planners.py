"""From a call's `drafter` argument to its planner, with the drafters and the smaller models that this takes."""

import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from seqdraft.bundle.folder import DRAFTER_KINDS, WEIGHTS, Bundle
from seqdraft.engines.base import Engine
from seqdraft.errors import Option, OptionError, SeqdraftError
from seqdraft.runtime.drafters.base import BaseDrafter
from seqdraft.runtime.drafters.lookahead import LookaheadDrafter
from seqdraft.runtime.drafters.registry import KINDS
from seqdraft.runtime.drafters.smaller_model import ModelDrafter, check_compatible
from seqdraft.runtime.drafters.twin import HalfTwinDrafter
from seqdraft.runtime.drafters.user import UserDrafter
from seqdraft.runtime.loop import BATCH_SIZE, DrafterLoop
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.decoder import Decoder
from seqdraft.runtime.planning.planner import Planner, caches_of
from seqdraft.runtime.text.tokenizer import Text

log = logging.getLogger("seqdraft")

REMEMBERED = 8  # users' drafters whose record of acceptance is kept between calls
SPARE = 1.5  # `auto` takes the twin on a GPU only if this many times what it and a full batch need is free


class Openers(NamedTuple):
    """Passed in, since the runtime imports neither the backends nor the exporter."""

    engine: Callable[[Bundle], Engine]
    beside: Callable[[Bundle, Engine], Engine]  # opens another model on the same device as an engine
    half: Callable[[Bundle], Bundle]  # gives the same model in half precision


class Planners:
    """Makes each planner once, so that what it learns carries over from call to call."""

    def __init__(self, verifier: Decoder, text: Text, openers: Openers) -> None:
        self._verifier, self._batch, self._text, self._openers = verifier, verifier.batch, text, openers
        self._missing = {name: kind.missing(verifier.batch) for name, kind in KINDS.items()}
        self.available = tuple(name for name, reason in self._missing.items() if reason is None)
        self._lock = threading.Lock()
        self._planners: dict[object, Planner] = {}
        self._custom: dict[int, Planner] = {}
        self._half_twin: BaseDrafter | None = None
        self.batches = verifier.batch.draft_models

    def planner(self, drafter: Any) -> Planner | None:
        """`drafter` is a name, a smaller model's bundle, a user's object, or a planner that is ready."""
        if isinstance(drafter, Planner):
            return drafter
        if isinstance(drafter, str) and drafter == "none":
            return None
        with self._lock:
            if not isinstance(drafter, str | Bundle):
                return self._for_object(drafter)
            key = drafter if isinstance(drafter, str) else drafter.path
            if key not in self._planners:
                drafters = self._named(drafter) if isinstance(drafter, str) else [self._smaller_model(drafter)]
                self._planners[key] = Planner(self._verifier, drafters)
            return self._planners[key]

    def close(self) -> None:
        while self.batches:
            (batch := self.batches.pop()).scratch.forget_views()
            batch.engine.close()
            batch.bundle.release()

    def _named(self, name: str) -> list[BaseDrafter]:
        if name != "auto" and name not in KINDS:
            raise OptionError(
                f"There is no drafter {name!r}. Use one of auto, none, {', '.join(self.available)}, "
                "or give a smaller model's folder or Hub id."
            )
        if reason := self._missing.get(name):
            raise OptionError(reason)
        if name != "auto":
            self._batch.check_fits(caches_of([drafter := self._make(name)]))
            return [drafter]
        # Each trained drafter reads every source that it might draft for, so `auto` takes only the best.
        lesser = [kind for kind in self.available if kind in DRAFTER_KINDS][1:]
        chosen: list[BaseDrafter] = []
        for kind in (kind for kind in self.available if kind not in lesser):
            if self._is_half_twin(kind) and not self._half_twin_fits():
                continue
            if self._batch.rows_with(caches_of([*chosen, drafter := self._make(kind)])):  # within max_cache_bytes
                chosen.append(drafter)
        return chosen

    def _make(self, name: str) -> BaseDrafter:
        if not self._is_half_twin(name):
            return self._with_loop(KINDS[name].make(self._verifier, self._text))
        self._half_twin = self._half_twin or self._model(HalfTwinDrafter, self._openers.half(self._batch.bundle))
        return self._half_twin

    def _is_half_twin(self, name: str) -> bool:
        return name == "twin" and "twin" not in self._batch.graphs

    def _half_twin_fits(self) -> bool:
        """It has half the weights and half the caches."""
        batch = self._batch
        caches = batch.pool.row_bytes(batch.encoder.fields) * min(BATCH_SIZE, batch.max_rows)
        needed = SPARE * (batch.bundle.manifest.files[WEIGHTS].size / 2 + 1.5 * caches)
        try:
            if not self._half_twin and needed > batch.engine.free_memory():
                raise SeqdraftError("the GPU has too little free memory.")
            self._make("twin")
        except SeqdraftError as error:
            log.info("The drafter auto goes without the twin: %s", error)
        return self._half_twin is not None

    def _smaller_model(self, bundle: Bundle) -> BaseDrafter:
        check_compatible(bundle, self._batch, self._text)
        return self._model(ModelDrafter, bundle)

    def _model(self, kind: type[ModelDrafter], bundle: Bundle) -> BaseDrafter:
        with ExitStack() as stack:
            stack.callback((engine := self._openers.beside(bundle, self._batch.engine)).close)
            if kind is HalfTwinDrafter and engine.most_steps == 1:
                raise OptionError(f"The twin needs our kernels, and it would run on {engine.kernels}. Use input.")
            drafter = kind(self._verifier, self._text, Batch(engine, bundle, self._batch.max_cache_bytes))
            self._batch.check_fits(caches_of([drafter]))
            bundle.check_weights()
            stack.pop_all()
        bundle.retain()
        self.batches.append(drafter.own)
        return self._with_loop(drafter)

    def _with_loop(self, drafter: BaseDrafter) -> BaseDrafter:
        if isinstance(drafter, LookaheadDrafter):
            names = [name for name in drafter.helpers if not KINDS[name].missing(drafter.decoder.batch)][:2]
            helpers = [KINDS[name].make(drafter.decoder, self._text) for name in names]
            drafter.loop = DrafterLoop(drafter.decoder, Planner(drafter.decoder, helpers) if helpers else None)
            drafter.encoders = [*(encoder for helper in helpers for encoder in helper.encoders), *drafter.encoders]
        return drafter

    def _for_object(self, drafter: Any) -> Planner:
        if not callable(getattr(drafter, "draft", None)) or isinstance(drafter, type):
            raise OptionError(
                Option("drafter"),
                f" must be a name or an object with a method draft(rows, block_size), not {drafter!r}.",
            )
        planner = self._custom.pop(id(drafter), None) or Planner(
            self._verifier, [UserDrafter(self._verifier, self._text, drafter)], custom=True
        )
        self._custom = dict(list(self._custom.items())[1 - REMEMBERED :]) | {id(drafter): planner}
        return planner
