"""An open bundle on an engine: its caches, verifier, loop and drafters."""

from collections.abc import Callable, Sequence

from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import memory_width
from seqdraft.engines.base import Engine
from seqdraft.runtime.drafters.registry import Drafters
from seqdraft.runtime.loop import Loop
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.caches import Field, memory_field
from seqdraft.runtime.model.decoder import Verdict
from seqdraft.runtime.planning.planner import Planner
from seqdraft.runtime.request.options import NO_DECODING, resolve
from seqdraft.runtime.request.tokenizer import Text
from seqdraft.runtime.sharing import Turns
from seqdraft.runtime.warmup import run_shapes


class Session:
    def __init__(
        self,
        bundle: Bundle,
        open_engine: Callable[[Bundle], Engine],
        open_beside: Callable[[Bundle, Engine], Engine],
        max_cache_bytes: int | None = None,
    ) -> None:
        """`open_beside` opens a smaller model on the same device as an engine."""
        self.bundle, self.text = bundle, Text(bundle)
        self.engine = engine = open_engine(bundle)
        try:
            self.batch = Batch(engine, bundle, max_cache_bytes)
            self.loop = Loop(self.batch)
            self.loop.verifier.load()
            engine.load(self.batch.encoder.graph)
            self.drafters = Drafters(self.loop.verifier, self.text, lambda small: open_beside(small, engine))
        except BaseException:
            engine.close()
            raise
        self.turns = Turns(self.loop)

    def limit_rows(self, rows: int) -> None:
        """Keep all calls together to this many rows."""
        self.batch.row_limit = min(self.batch.row_limit, rows)

    def observe(self, observer: Callable[[Sequence[Verdict]], None]) -> Field:
        """Show every call of the verifier to `observer`. Return the field that keeps the encoder's output."""
        memory = memory_field(memory_width(self.bundle.manifest.architecture))
        self.batch.encoder = self.batch.encoder._replace(fields=(*self.batch.encoder.fields, memory))
        self.loop.verifier.observer = observer
        return memory

    def warm_up(self, batch_size: int, planner: Planner | None) -> None:
        """Load every graph that a call may need, and run each shape up to this batch."""
        with self.turns.alone():
            for name in ("rules", "scores"):
                self.engine.load(self.batch.graphs[name])
            if planner:
                planner.load()
                if not self.batch.grant(planner.claim):
                    self.batch.revoke()
                    self.batch.grant(planner.claim)
            run_shapes(self.loop.verifier, resolve(self.bundle.manifest, NO_DECODING), batch_size)

    def release(self) -> None:
        """Free the memory. No step may be under way."""
        self.drafters.close()
        self.batch.scratch.forget_views()
        self.engine.close()
