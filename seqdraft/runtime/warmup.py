"""Running each shape ahead of time, so that no request pays for loading, allocating or capturing."""

from seqdraft.runtime.model.block import Block
from seqdraft.runtime.model.runner import ModelRunner
from seqdraft.runtime.processors.logits import LogitsProcessors
from seqdraft.runtime.row import RowState
from seqdraft.runtime.search.beams import FOR_BEAMS
from seqdraft.runtime.settings.groups import Settings


def run_shapes(runner: ModelRunner, settings: Settings, batch_size: int) -> None:
    """Run the engine's buckets on dummy rows. The batch must be empty, and is left so."""
    batch, engine, capacity = runner.batch, runner.batch.engine, runner.batch.bundle.manifest.capacity
    processors = LogitsProcessors(settings, capacity.output, ())
    widths = engine.buckets("block", batch.max_block + 1)[::-1]
    fixed = batch.bundle.manifest.architecture.source.fixed_length
    lengths = [batch.max_source] if fixed else engine.buckets("source", batch.max_source)[::-1]
    buffers_at_full_size = not engine.synchronises
    try:
        # Largest first, so that every buffer has its final address before a CUDA graph captures that address.
        for count in reversed(engine.buckets("batch", min(batch_size, batch.max_rows))):
            for length in lengths:
                for _ in range(2):  # an engine captures a launch as a CUDA graph only the second time
                    rows = [
                        RowState((0,) * min(length, batch.max_source), (), (), True, processors) for _ in range(count)
                    ]
                    batch.assign_slots(set(batch.rows), rows)
                for keys in reversed(engine.buckets("keys", capacity.cache)):
                    batch.pool.resize("capacity", keys, ())
                    for width in (width for width in widths for _ in range(2) if width <= keys):
                        blocks = [Block(row, (0,) * width, keys - width, width) for row in rows]
                        # Beams need the largest buffers, and growing a buffer later would drop the captures.
                        if not buffers_at_full_size:
                            runner.forward([Block(row, (0,) * width, keys - width, width, FOR_BEAMS) for row in rows])
                            buffers_at_full_size = True
                        runner.forward(blocks)
                    runner.warm_up_plain_decoding(rows, keys)
        batch.assign_slots(set(batch.rows), [])
    except BaseException:
        batch.clear()
        raise
