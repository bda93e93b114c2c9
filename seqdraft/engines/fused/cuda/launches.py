"""From a plan's calls to launches: which kernel, on what grid, and with what argument. No choice here changes a bit."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from seqdraft.engines.fused import calls
from seqdraft.engines.fused.calls import Buffer, Call, Operand

# As the kernels' files have them.
NORM_WARPS, SLICES, ATTENTION_WARPS, SEGMENT, HEAD_THREADS, SPLICE_THREADS = 4, 8, 4, 256, 512, 128
RANKING_BYTES = 144 + 8 * (128 + 1024)
ENDINGS, ACTIVATIONS = ("split", "add", "activate", "gate"), ("relu", "gelu", "gelu_tanh", "silu")

HEAD_DIMS = (32, 64, 128)
MOST_SHARED = 48 << 10  # bytes. Every card gives a block this much unasked, and has room for two such blocks
FULL_GRID = 128  # blocks that keep a large card busy
# A kernel of its own costs more than each block normalising its tokens, up to this many tokens and blocks.
FUSED_NORM_TOKENS, FUSED_NORM_BLOCKS = 16, 512
TILES = ((2, 4), (2, 2), (1, 2), (2, 1), (1, 1))  # rows of 8 pairs and columns of 8 tokens, largest first
NORMED_TILES = TILES[2:]
LARGE_TILE = 64  # pairs, and tokens
ARRIVALS = "arrivals"  # the one buffer that must start as zeros, which its kernel leaves it as

Field = Operand | None | int | float  # None is an array that is not there


class Launch(NamedTuple):
    kernel: str
    grid: tuple[int, ...]
    threads: int
    shared: int  # bytes
    fields: tuple[Field | tuple[Field, ...], ...]  # of its argument. A plain tuple is a struct within it


def kernel_names(head_dims: Sequence[int]) -> list[str]:
    """Every kernel that a network with heads of these sizes can launch."""
    plain = "embed", "norm_alone", "large_linear", "choose", "rules", "scores", "alternatives", "splice"
    names = [f"{name}<>" for name in plain]
    names += [_linear_name(tile, False) for tile in TILES] + [_linear_name(tile, True) for tile in NORMED_TILES]
    return names + [f"attend_{kind}<{size}>" for kind in ("within", "to_source", "to_past") for size in head_dims]


def launches(plan: Sequence[Call], dtype: np.dtype) -> list[Launch]:
    """`dtype` is that of the activations."""
    listed: list[Launch] = []
    normalised = None  # what the buffer for a linear layer's input holds, while linear layers go on sharing it
    for call in plan:
        if isinstance(call, calls.Linear):
            made = list(_linear(call, dtype, normalised is call.input))
            normalised = call.input if len(made) > 1 or normalised is call.input else None
        else:
            made, normalised = [_launch(call)], None
        listed += made
    return listed


def past_bytes(tile: int, positions: int) -> int:
    return 64 + 4 * tile * positions


def edits_bytes(vocabulary: int) -> int:
    return RANKING_BYTES + 4 * _parts(vocabulary, 32)


def alternatives_bytes(listed: int, source: int) -> int:
    return edits_bytes(listed + 1) + 12 * source


def _launch(call: Call) -> Launch:
    fields: tuple[Field | tuple[Field, ...], ...]
    match call:
        case calls.Embed():
            count, length = math.prod(call.tokens.shape), call.tokens.shape[1]
            fields = call.tokens, call.positions, call.table, call.position_table, call.stream
            fields += count, length, call.width, call.last_position, float(call.scale)
            return Launch("embed<>", (_parts(count, NORM_WARPS),), 32 * NORM_WARPS, 0, fields)
        case calls.Norm():
            return _norm_alone(call, None)
        case calls.Attention():
            return _attention(call)
        case calls.Choose():
            fields = call.logits, call.ids, call.not_finite, call.logits.shape[-1]
            return Launch("choose<>", (math.prod(call.ids.shape),), HEAD_THREADS, RANKING_BYTES, fields)
        case calls.Rules():
            return _after_edits(
                "rules<>", call, call.ruled_ids, call.next_timestamps, call.ruled_logprobs, call.margins
            )
        case calls.Scores():
            flags = call.targets, call.last_kept, call.beams, call.tied
            results = call.top_ids, call.top_scores, call.top_logprobs, call.target_logprobs, call.mass
            return _after_edits("scores<>", call, *flags, *results, call.top_ids.shape[-1])
        case calls.Alternatives():
            batch, picks, wanted = call.ids.shape
            source, width = call.keys.shape[2:] if call.keys else (0, 0)
            fields = call.logits, call.queries, call.keys, call.source, call.counts, call.shortlist, call.slots
            fields += call.ids, call.confidence, picks, call.listed, width, source, wanted
            shared = alternatives_bytes(call.listed, source)
            return Launch("alternatives<>", (batch * picks,), HEAD_THREADS, shared, fields)
        case calls.Splice():
            count = math.prod(call.given.shape)
            fields = (
                call.given,
                call.drafted,
                call.tokens,
                call.deferred,
                count,
                call.given.shape[1],
                call.drafted.shape[1],
            )
            return Launch("splice<>", (_parts(count, SPLICE_THREADS),), SPLICE_THREADS, 0, fields)
    raise TypeError(call)


def _norm_fields(norm: calls.Norm) -> tuple[Field, ...]:
    batch = norm.picks.shape[0] if norm.picks else 1
    listed = math.prod(norm.picks.shape[1:]) if norm.picks else 1
    sizes = norm.width, int(norm.centred), norm.count // batch, listed, norm.pitch
    return norm.stream, norm.weight, norm.bias, norm.kept, norm.picks, *sizes, float(norm.epsilon), float(norm.scale)


def _norm_alone(norm: calls.Norm, result: Buffer | None) -> Launch:
    fields = _norm_fields(norm), result, norm.count
    return Launch("norm_alone<>", (_parts(norm.count, NORM_WARPS),), 32 * NORM_WARPS, 0, fields)


def _linear(call: calls.Linear, dtype: np.dtype, normalised: bool) -> Iterator[Launch]:
    """`normalised` says that its norm has already been run."""
    pairs, x = call.outputs if call.ending == "gate" else _parts(call.outputs, 2), call.input
    if isinstance(x, calls.Norm):
        name, grid, shared = _tiling(call, pairs, normed=True)
        if call.count <= FUSED_NORM_TOKENS and math.prod(grid) <= FUSED_NORM_BLOCKS and shared <= MOST_SHARED:
            yield Launch(name, grid, 32 * SLICES, shared, _linear_fields(call, _norm_fields(x), None))
            return
        norm, x = x, Buffer("input", call.count * call.inputs, dtype)
        if not normalised:
            yield _norm_alone(norm, x)
    name, grid, shared = _tiling(call, pairs, normed=False)
    yield Launch(name, grid, 32 * SLICES, shared, _linear_fields(call, (None,) * 5 + (0,) * 7, x))


def _tiling(call: calls.Linear, pairs: int, *, normed: bool) -> tuple[str, tuple[int, int], int]:
    """The largest tile that still fills the card. -> its kernel, grid and shared bytes"""
    grid = _parts(call.count, LARGE_TILE), _parts(pairs, LARGE_TILE)
    if not normed and call.count >= LARGE_TILE and math.prod(grid) >= FULL_GRID:
        return "large_linear<>", grid, MOST_SHARED
    for rows, columns in NORMED_TILES if normed else TILES:
        grid = _parts(call.count, 8 * columns), _parts(pairs, 8 * rows)
        if (columns == 1 or call.count > 4 * columns) and math.prod(grid) >= FULL_GRID:
            break
    shared = 8 * SLICES * 8 * columns * (8 * rows + 2)
    if normed:
        shared = 2 * 8 * columns * (_parts(call.inputs, 64) * 64 + 32) + max(shared, 8 * call.inputs)
    return _linear_name((rows, columns), normed), grid, shared


def _linear_name(tile: tuple[int, int], normed: bool) -> str:
    return f"linear<{tile[0]},{tile[1]},{str(normed).lower()}>"


def _linear_fields(
    call: calls.Linear, norm: tuple[Field, ...], x: Buffer | None
) -> tuple[Field | tuple[Field, ...], ...]:
    results = (call.result, None) if call.ending == "add" else (None, call.result)
    arrays = x, call.weight, call.bias, call.residual, *results, call.keys, call.values, call.starts
    sizes = call.count, call.length, call.inputs, call.outputs, call.residual.size // call.count if call.residual else 1
    kinds = ENDINGS.index(call.ending), ACTIVATIONS.index(call.activation)
    split = call.capacity, call.outputs - 2 * call.key_width, call.key_width
    return norm, *arrays, *sizes, *kinds, *split, float(call.scale)


def _attention(call: calls.Attention) -> Launch:
    batch, length, heads, state = call.batch, call.length, call.heads, call.head_dim + 4
    counts = distances = partials = arrivals = None
    tile, places, ahead, positions, segments, least_shared = min(16, length), 0, 0, 0, 1, 0
    if isinstance(call, calls.AttendToPast):
        kind, distances, places, ahead = "to_past", call.distances, call.distances.shape[2], call.ahead
        positions = min(places, call.longest) + ahead
        # Queries whose pasts differ take turns within a block, so they share one only once the card is full.
        while tile > 1 and (
            batch * heads * _parts(length, tile) < FULL_GRID or past_bytes(tile, positions) > MOST_SHARED
        ):
            tile = _parts(tile, 2)
        least_shared = past_bytes(tile, positions)
    elif isinstance(call, calls.AttendToSource):
        kind, counts, segments = "to_source", call.counts, _parts(call.capacity, SEGMENT)
        if segments > 1:
            partials = Buffer("partials", batch * length * heads * segments * state, np.dtype(np.float32))
            arrivals = Buffer(ARRIVALS, batch * heads * _parts(length, tile), np.dtype(np.uint32))
    else:
        assert isinstance(call, calls.AttendWithin)
        kind, counts, tile = "within", call.counts, 16
    arrays = call.queries, call.result, call.keys, call.values, call.bias, counts, distances, partials, arrivals
    fields = *arrays, length, call.capacity, heads, call.reach, tile, places, ahead, positions, float(call.scale)
    tiles = _parts(length, tile * ATTENTION_WARPS if kind == "within" else tile)
    shared = max(least_shared, 4 * ATTENTION_WARPS * tile * state)
    name = f"attend_{kind}<{call.head_dim}>"
    return Launch(name, (tiles * segments, heads, batch), 32 * ATTENTION_WARPS, shared, fields)


def _after_edits(kernel: str, call: calls.Edits, *fields: Field) -> Launch:
    *nodes, vocabulary = call.logits.shape
    arrays = call.logits, call.edit_ids, call.edit_biases, call.edit_penalties, call.timestamps
    edits = *arrays, vocabulary, call.edit_ids.shape[-1]
    return Launch(kernel, (math.prod(nodes),), HEAD_THREADS, edits_bytes(vocabulary), (edits, *fields))


def _parts(total: int, each: int) -> int:
    return -(-total // each)
