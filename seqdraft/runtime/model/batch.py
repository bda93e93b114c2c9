"""The rows that are being decoded together, and the slots that hold their caches."""

from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import aligned
from seqdraft.engines.base import Engine
from seqdraft.errors import Option, OptionError
from seqdraft.runtime.model.caches import INT, CacheField, Extent, Pool, Scratch, field_of, output_fields, source_fields
from seqdraft.runtime.model.encoder import Encoder, SourceEncoder
from seqdraft.runtime.model.launch import Launcher
from seqdraft.runtime.row import RowState

BATCH_SIZE = 32  # the default limit on a call's rows, and on the rows of all calls together
# Narrowing the caches means copying them. A copy pays for itself in about this many forward passes, so the caches are
# not narrowed again any sooner.
PASSES_BEFORE_NARROWING = 12
NARROWING_RATIO = 0.75  # an axis of the caches is narrowed only if the rows need at most this share of it
# An output is assumed to be as long as its source, up to this many tokens. A wrong guess costs a copy of the caches.
USUAL_OUTPUT = 48
# Where padding is free, a lone row's caches are padded to a multiple of this many tokens. Most rows then never need a
# copy of their caches, and share their prepared launches.
LONE_ROW_PADDING = 128
UNLIMITED = 1 << 30
SMALL_SHARE = 0.25  # a batch is small if its caches take at most this share of their peak size
SMALL_ADMISSIONS = 8  # after this many admissions to small batches in a row, a CPU frees the memory of larger ones
MIN_TRIMMED_BYTES = 8 << 20  # memory is freed only if the caches' peak size was at least this


class DrafterCaches(NamedTuple):
    """The caches that some drafters need for each row, beside the model's own."""

    fields: frozenset[CacheField]  # the drafters' caches that lie in the model's own pool
    batches: frozenset["Batch"]  # the batches of draft models, which have pools of their own


NO_CACHES = DrafterCaches(frozenset(), frozenset())


class Batch:
    """Rows fill the first slots of the pool without gaps, so a graph runs on a contiguous prefix of each buffer."""

    def __init__(self, engine: Engine, bundle: Bundle, max_cache_bytes: int | None = None) -> None:
        manifest, capacity = bundle.manifest, bundle.manifest.capacity
        self.engine, self.bundle = engine, bundle
        self.graphs = engine.graphs(bundle)
        self.bucket = cache(engine.bucket)  # every step asks for the same few sizes
        self._fixed_capacity = bool(engine.limit("capacity"))
        self.rows: list[RowState] = []
        self.size = 1  # the batch dimension of a forward pass: the rows, padded to the engine's bucket
        self.source_lengths = np.zeros(0, INT)  # [size]
        self.max_source = min(capacity.source, engine.limit("source") or UNLIMITED)
        self.max_output = capacity.output
        self.max_block = min(capacity.block, (engine.limit("block") or UNLIMITED) - 1)
        # `last_start` is the last cache index where a block can start. Only beams, which share a row, fill more entries
        # than an output has tokens.
        fixed = engine.limit("capacity") or max_cache_bytes
        self.last_start = aligned(capacity.cache) - self.max_block - 1 if fixed else UNLIMITED
        # A draft tree reorders keys, which changes attention's rounding. In int8, quantisation can magnify that
        # rounding into a different token.
        self.takes_trees = manifest.precision != "int8" or engine.keys_by_position
        self.scratch = Scratch(engine)
        self.launcher = Launcher(engine, self.scratch, "step")
        # This launcher has buffers of its own, since alignment runs while a step's outputs are still being read.
        self.aligner = Launcher(engine, self.scratch, "align")
        largest: dict[Extent, int] = {"source": aligned(self.max_source), "capacity": aligned(capacity.cache)}
        self.pool = Pool(engine, self.scratch, largest)
        graph = self.graphs["encoder"]
        self._self_attention_fields = output_fields(self.graphs["body" if "body" in self.graphs else "verify"])
        self.encoder = Encoder(graph, source_fields(graph) + self._self_attention_fields)
        self.memory = field_of(graph, "memory")  # the encoder's output, which is kept only on request
        self.counting = np.arange(self.max_block + 1)  # cached, since every step needs offsets within a block
        self.max_cache_bytes, self.row_limit = max_cache_bytes, UNLIMITED
        self.check_fits(NO_CACHES)
        self._granted, self._rows_in_budget = NO_CACHES, self.rows_with(NO_CACHES)
        self._passes_since_layout = 0
        self._peak_bytes = self._small_admissions = 0
        self.draft_models: list[Batch] = []  # the batches of other models that draft for this one
        self._sources = SourceEncoder(engine, self.scratch, self.pool, self.memory, manifest.architecture.source)

    @property
    def max_rows(self) -> int:
        return min(self._rows_in_budget, self.row_limit)

    def assign_slots(
        self,
        leaving: Collection[RowState],
        joining: Sequence[RowState],
        extra: Sequence[Encoder] = (),
        upcoming: Iterable[RowState] = (),
    ) -> None:
        """Free the slots of the `leaving` rows, and encode the `joining` rows into slots.

        `extra` are the drafters' encoders. `upcoming` are the rows that will join next, longest first, of which a few
        may be encoded ahead of time.
        """
        self._peak_bytes = max(self._peak_bytes, self.pool.bytes_for(len(self.rows)))  # outputs may have grown
        staying = [row for row in self.rows if row not in leaving]
        reusing = _inherit_slots([row for row in self.rows if row in leaving], joining, extra)
        staying, joining = staying + reusing, [row for row in joining if row not in reusing]
        count = len(staying) + len(joining)
        free = sorted(set(range(count)) - {row.slot.index for row in staying}, reverse=True)
        outside = [row.slot for row in staying if row.slot.index >= count]
        moves = [(slot.index, free.pop()) for slot in outside]
        self.pool.move(moves)
        for slot, (_, index) in zip(outside, moves, strict=True):
            slot.index = index
        for row in joining:
            row.slot.index = free.pop()
        self.rows = sorted([*staying, *joining], key=lambda row: row.slot.index)
        self.size = self.engine.bucket("batch", count)
        self.source_lengths = np.array(self.padded([len(row.source) for row in self.rows], 1), INT)
        if joining:
            self._make_room(staying, [field for encoder in (self.encoder, *extra) for field in encoder.fields])
            if self.engine.gpu is None:  # on a GPU, new buffers would mean capturing every call again
                self._trim_if_small(staying)
            self._sources.fill(joining, (self.encoder, *extra), upcoming)
        if joining or moves:
            self.engine.synchronize()  # otherwise the encoder's time would be counted as the next step's

    def reserve(self, places: int) -> int:
        """Make room for `places` tokens in every KV cache. Return the number of keys that attention must read."""
        self._passes_since_layout += 1
        if places > self.pool.extents["capacity"]:
            self._resize("capacity", places, range(len(self.rows)))
        return self.keys(places)

    def keys(self, places: int) -> int:
        """The keys that attention reads. Only an engine with a fixed capacity reads fewer than the pool's view has."""
        extent = self.pool.extents["capacity"]
        return min(self.bucket("keys", places), extent) if self._fixed_capacity else extent

    def shape(self) -> tuple[int, int, int]:
        """The sizes that determine the shapes of the cache tensors: the batch, the source and the output."""
        extents = self.pool.extents
        return self.size, extents["source"], extents["capacity"]

    def reorder(self, row: RowState, start: int, places: Sequence[int]) -> bool:
        """Gather the entries at `places` in a row's KV cache into a contiguous run from `start`.

        Return False if the engine cannot move them, in which case the caller must recompute the entries.
        """
        return self.pool.reorder(self._self_attention_fields, row.slot.index, start, places)

    def padded(self, values: list[int], filler: int = 0) -> list[int]:
        """Pad a list with one value for each row to the batch dimension `size`."""
        return values + [filler] * (self.size - len(values))

    def clear(self) -> None:
        """Forget every row and buffer. After a failure a cache may hold NaN, which masking does not hide."""
        self.rows = []
        self._sources.forget()
        self.pool.clear()
        self.scratch.clear()

    def rows_with(self, caches: DrafterCaches) -> int:
        """The most rows for which the model's caches and the drafters' `caches` stay within `max_cache_bytes`."""
        most = self.engine.limit("batch") or 1 << 16
        if self.max_cache_bytes is None:
            return most
        each = self._row_bytes(caches)
        most = min(most, self.max_cache_bytes // each)
        while most and self.engine.bucket("batch", most) * each > self.max_cache_bytes:
            most -= 1
        return most

    def check_fits(self, caches: DrafterCaches) -> None:
        if not self.rows_with(caches):
            each, whose = self._row_bytes(caches), " with this drafter's" if any(caches) else ""
            raise OptionError(
                Option("max_cache_bytes"),
                f" is {self.max_cache_bytes:,}, but one row's caches{whose} take {each:,} bytes. "
                "Raise it, or export with a smaller --max-source and --max-output.",
                limit=each,
            )

    def grant(self, caches: DrafterCaches) -> bool:
        """Budget for a drafter's caches within `max_cache_bytes`, if they fit. This can lower `max_rows`."""
        if self.max_cache_bytes is None:
            return True
        joint = DrafterCaches(self._granted.fields | caches.fields, self._granted.batches | caches.batches)
        if joint == self._granted:
            return True
        rows, slots = self.rows_with(joint), max(batch.pool.slots for batch in (self, *joint.batches))
        if not rows or slots > self.engine.bucket("batch", rows):
            return False
        self._granted, self._rows_in_budget = joint, rows
        for batch in joint.batches:
            batch.row_limit = rows
        return True

    def revoke(self) -> None:
        """Free all caches, the drafters' too, to make room for other drafters' caches. No row may be under way."""
        for batch in (self, *self._granted.batches):
            batch.clear()
        self._granted, self._rows_in_budget = NO_CACHES, self.rows_with(NO_CACHES)

    def _row_bytes(self, caches: DrafterCaches) -> int:
        draft_models = sum(batch.pool.row_bytes(batch.encoder.fields) for batch in caches.batches)
        return self.pool.row_bytes(caches.fields.union(self.encoder.fields)) + draft_models

    def _make_room(self, staying: Sequence[RowState], fields: Sequence[CacheField]) -> None:
        live = [row.slot.index for row in staying]
        doubled = min(1 << (len(self.rows) - 1).bit_length(), self.max_rows)
        self.pool.provide(fields, self.engine.bucket("batch", doubled), live)
        longest = max(len(row.source) for row in self.rows)
        usual = min(longest, USUAL_OUTPUT, self.pool.largest["capacity"])
        used = [row.slot.extent() for row in self.rows]
        needs: dict[Extent, int] = {"source": longest, "capacity": max(usual, *used)}
        slack = NARROWING_RATIO if self._passes_since_layout >= PASSES_BEFORE_NARROWING else 0
        if self.engine.skips_padding and len(self.rows) == 1 and not self.bundle.manifest.architecture.audio:
            padded = {axis: need + -need % LONE_ROW_PADDING for axis, need in needs.items()}
            needs = {axis: max(needs[axis], min(size, self.pool.largest[axis])) for axis, size in padded.items()}
        for axis, need in needs.items():
            if not live or not slack * self.pool.extents[axis] < need <= self.pool.extents[axis]:
                self._resize(axis, need, live)

    def _trim_if_small(self, staying: Sequence[RowState]) -> None:
        """Free the pages that larger batches or longer sources used, once several admissions needed far less."""
        used = self.pool.bytes_for(len(self.rows))
        small = used <= SMALL_SHARE * self._peak_bytes and self._peak_bytes >= MIN_TRIMMED_BYTES
        self._small_admissions = self._small_admissions + 1 if small else 0
        if self._small_admissions < SMALL_ADMISSIONS:
            return
        self._peak_bytes = self._small_admissions = 0
        self.pool.shrink(len(self.rows), [row.slot.index for row in staying])
        self._sources.forget()
        self.scratch.clear()
        self.scratch.forget_views()
        self.engine.trim()
        for other in self.draft_models:  # a draft model recomputes its rows' caches when it is next asked
            other.clear()
            other.scratch.forget_views()
            other.engine.trim()

    def _resize(self, axis: Extent, size: int, live: Sequence[int]) -> None:
        before = self.pool.extents[axis]
        self.pool.resize(axis, size, live)
        if self.pool.extents[axis] != before:
            self._passes_since_layout = 0


def _inherit_slots(
    leaving: Sequence[RowState], joining: Sequence[RowState], extra: Sequence[Encoder]
) -> list[RowState]:
    """Give a joining row the slot of a leaving row that has the same encoded audio. Return the rows that got one."""
    held = {row.source: row for row in leaving if row.slot.encoders and set(extra) <= set(row.slot.encoders)}
    reusing = []
    for row in joining if held else ():
        if earlier := held.pop(row.source, None):
            row.slot.index, row.slot.encoders = earlier.slot.index, earlier.slot.encoders
            reusing.append(row)
    return reusing
