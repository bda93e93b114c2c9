"""Running each shape once ahead of time, so that no request pays for loading, allocating or capturing."""

from seqdraft.runtime.model.decoder import Decoder
from seqdraft.runtime.request.options import Settings
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.rules import Rules


def run_shapes(decoder: Decoder, settings: Settings, batch_size: int) -> None:
    """Run the engine's buckets on dummy rows. The batch must be empty, and is left so."""
    batch, engine = decoder.batch, decoder.batch.engine
    rules = Rules(settings, batch.bundle.manifest.capacity.output, ())
    try:
        # Largest first, so that every buffer gets its lasting address before a call is captured with it.
        for count in reversed(engine.buckets("batch", min(batch_size, batch.max_rows))):
            for length in reversed(engine.buckets("source", batch.max_source)):
                rows = [Row((0,) * min(length, batch.max_source), (), (), True, rules) for _ in range(count)]
                batch.seat(set(batch.rows), [[row] for row in rows])
                for width in reversed(engine.buckets("block", batch.max_block + 1)):
                    for _ in range(2):  # an engine may capture a call only when it comes again
                        decoder.run(batch.rows, [(0,) * (width - 1)] * count)
        batch.seat(set(batch.rows), [])
    except BaseException:
        batch.clear()
        raise
