"""From a call's `drafter` argument to its drafters, opening any draft models that they need."""

import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from seqdraft.bundle.folder import DRAFTER_KINDS, WEIGHTS, Bundle
from seqdraft.engines.base import Engine
from seqdraft.errors import Option, OptionError, SeqdraftError
from seqdraft.runtime.drafters.base import BaseDrafter, DrafterSet
from seqdraft.runtime.drafters.smaller_model import SmallerModelDrafter, check_compatible
from seqdraft.runtime.drafters.twin import HalfTwinDrafter
from seqdraft.runtime.drafters.user import UserDrafter
from seqdraft.runtime.model.batch import BATCH_SIZE, Batch
from seqdraft.runtime.model.runner import ModelRunner
from seqdraft.runtime.model.shortlist import verifier_head
from seqdraft.runtime.speculation.registry import KINDS, draft_loop
from seqdraft.runtime.text.tokenizer import Text

log = logging.getLogger("seqdraft")

MAX_CUSTOM_DRAFTERS = 8  # the number of users' own drafters whose statistics are kept between calls
# On a GPU, `auto` takes the twin only if the free memory is this many times what the twin and a full batch need.
TWIN_MEMORY_MARGIN = 1.5


class Openers(NamedTuple):
    """Functions that the runtime is given, since it imports neither the backends nor the exporter."""

    engine: Callable[[Bundle], Engine]
    engine_on_same_device: Callable[[Bundle, Engine], Engine]  # opens another model on the same device as an engine
    half: Callable[[Bundle], Bundle]  # gives the same model in half precision


class DrafterLoader:
    """Makes each set of drafters once, so that what the speculator learns about the set outlasts a call."""

    def __init__(self, verifier: ModelRunner, text: Text, openers: Openers) -> None:
        self._verifier, self._batch, self._text, self._openers = verifier, verifier.batch, text, openers
        self._missing = {name: kind.missing(verifier.batch) for name, kind in KINDS.items()}
        self.available = tuple(name for name, reason in self._missing.items() if reason is None)
        self._lock = threading.Lock()
        self._loaded: dict[object, DrafterSet] = {}  # by name, or by a smaller model's path
        self._custom: dict[int, DrafterSet] = {}  # by the id of a user's object, with the latest used last
        self._half_twin: BaseDrafter | None = None

    def load(self, drafter: Any) -> DrafterSet | None:
        """`drafter` is a name, a smaller model's bundle, a user's object, or a set of drafters that is ready."""
        if isinstance(drafter, DrafterSet):
            return drafter
        if isinstance(drafter, str) and drafter == "none":
            return None
        with self._lock:
            if not isinstance(drafter, str | Bundle):
                return self._for_object(drafter)
            key = drafter if isinstance(drafter, str) else drafter.path
            if key not in self._loaded:
                members = self._named(drafter) if isinstance(drafter, str) else [self._smaller_model(drafter)]
                self._loaded[key] = DrafterSet(members)
            return self._loaded[key]

    def close(self) -> None:
        while self._batch.draft_models:
            (batch := self._batch.draft_models.pop()).scratch.forget_views()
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
            self._batch.check_fits(DrafterSet([drafter := self._make(name)]).caches)
            return [drafter]
        # A trained drafter encodes every source, whether it is asked or not, so `auto` takes only the best of them.
        skipped = [kind for kind in self.available if kind in DRAFTER_KINDS][1:]
        chosen: list[BaseDrafter] = []
        for kind in (kind for kind in self.available if kind not in skipped):
            if self._is_half_twin(kind) and not self._half_twin_fits():
                continue
            if self._batch.rows_with(DrafterSet([*chosen, drafter := self._make(kind)]).caches):
                chosen.append(drafter)
        return chosen

    def _make(self, name: str) -> BaseDrafter:
        if not self._is_half_twin(name):
            return KINDS[name].make(self._verifier, self._text)
        self._half_twin = self._half_twin or self._model(HalfTwinDrafter, self._openers.half(self._batch.bundle))
        return self._half_twin

    def _is_half_twin(self, name: str) -> bool:
        return name == "twin" and "twin" not in self._batch.graphs

    def _half_twin_fits(self) -> bool:
        """The twin's weights and caches take half as much as the verifier's, whose caches are yet to be allocated."""
        batch = self._batch
        caches = batch.pool.row_bytes(batch.encoder.fields) * min(BATCH_SIZE, batch.max_rows)
        needed = TWIN_MEMORY_MARGIN * (batch.bundle.manifest.files[WEIGHTS].size / 2 + 1.5 * caches)
        try:
            if not self._half_twin and needed > batch.engine.free_memory():
                raise SeqdraftError("the GPU has too little free memory.")
            self._make("twin")
        except SeqdraftError as error:
            log.info("The drafter auto goes without the twin: %s", error)
        return self._half_twin is not None

    def _smaller_model(self, bundle: Bundle) -> BaseDrafter:
        check_compatible(bundle, self._batch, self._text)
        return self._model(SmallerModelDrafter, bundle)

    def _model(self, kind: type[SmallerModelDrafter], bundle: Bundle) -> BaseDrafter:
        with ExitStack() as stack:
            stack.callback((engine := self._openers.engine_on_same_device(bundle, self._batch.engine)).close)
            if kind is HalfTwinDrafter and engine.most_steps == 1:
                raise OptionError(f"The twin needs our kernels, and it would run on {engine.kernels}. Use input.")
            head = verifier_head(Batch(engine, bundle, self._batch.max_cache_bytes))
            loop = draft_loop(ModelRunner(head, self._verifier.clock), self._text, kind.helpers)
            drafter = kind(self._verifier, self._text, loop)
            self._batch.check_fits(DrafterSet([drafter]).caches)
            bundle.check_weights()
            stack.pop_all()
        bundle.retain()
        self._batch.draft_models.append(drafter.own)
        return drafter

    def _for_object(self, drafter: Any) -> DrafterSet:
        if not callable(getattr(drafter, "draft", None)) or isinstance(drafter, type):
            raise OptionError(
                Option("drafter"),
                f" must be a name or an object with a method draft(rows, block_size), not {drafter!r}.",
            )
        drafters = self._custom.pop(id(drafter), None)
        drafters = drafters or DrafterSet([UserDrafter(self._verifier, self._text, drafter)], custom=True)
        self._custom = dict(list(self._custom.items())[1 - MAX_CUSTOM_DRAFTERS :]) | {id(drafter): drafters}
        return drafters
