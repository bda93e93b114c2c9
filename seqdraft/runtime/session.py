"""An open bundle on an engine: its caches, verifier, loop and drafters."""

from collections.abc import Callable

from seqdraft.bundle.folder import Bundle
from seqdraft.engines.base import Engine
from seqdraft.runtime.drafters.choice import Choice
from seqdraft.runtime.loop import Loop
from seqdraft.runtime.model.batch import Batch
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
            self.drafters = Choice(self.loop.verifier, self.text, lambda small: open_beside(small, engine))
        except BaseException:
            engine.close()
            raise
        self.turns = Turns(self.loop)

    def limit_rows(self, rows: int) -> None:
        """Keep all calls together to this many rows."""
        self.batch.max_rows = min(self.batch.max_rows, rows)

    def warm_up(self, batch_size: int, planner: Planner | None) -> None:
        """Load every graph that a call may need, and run each shape up to this batch."""
        with self.turns.alone():
            for name in ("rules", "scores"):
                self.engine.load(self.bundle.graph(name))
            if planner:
                planner.load()
            run_shapes(self.loop.verifier, resolve(self.bundle.manifest, NO_DECODING), batch_size)

    def release(self) -> None:
        """Free the memory. No step may be under way."""
        self.drafters.close()
        self.engine.close()
