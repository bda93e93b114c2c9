"""From a plan's calls to launches: which kernel, on what grid, and with what argument.

No choice made here changes any bit of the results.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from seqdraft.engines.fused import calls
from seqdraft.engines.fused.calls import Buffer, Call, Operand
from seqdraft.engines.fused.cuda.layout import Fragments, ceil_div
from seqdraft.engines.fused.cuda.tiling import DECODER_TILES, ENCODER_TILES, MOST_SHARED, GemmShape, Tile, Tiling

# These constants must match the .cuh files.
NORM_WARPS, ATTENTION_WARPS, SEGMENT_KEYS, HEAD_THREADS, SEGMENT_IDS, SPLICE_THREADS = 4, 4, 256, 512, 8192, 128
ENCODER_THREADS, ENCODER_QUERIES, STAGED_KEYS = 256, 128, 64
RANKING_BYTES = 144 + 8 * (128 + 1024)
EPILOGUES, ACTIVATIONS = ("split", "add", "activate", "gate"), ("relu", "gelu", "gelu_tanh", "silu")

HEAD_DIMS = (32, 64, 128)
ARRIVALS = "arrivals"  # the counters of `last_to_arrive`. They must start at zero, and kernels reset them
FLOAT, COUNTER, RANK = np.dtype(np.float32), np.dtype(np.uint32), np.dtype(np.uint64)

Field = Operand | Fragments | None | int | float  # None is a null span
Struct = tuple[Field | tuple[Field, ...], ...]  # a plain tuple is a struct within the struct


class KernelLaunch(NamedTuple):
    kernel: str
    grid: tuple[int, ...]
    threads: int
    shared: int  # bytes
    fields: Struct  # of the kernel's argument struct
    # The next kernel gets no programmatic dependent launch, since later kernels read this kernel's output before they
    # call `wait_for_dependencies`.
    runs_alone: bool = False


def kernel_names(head_dims: Sequence[int]) -> list[str]:
    """Every kernel that a network with heads of these sizes can launch."""
    names = [tile.kernel for tile in ENCODER_TILES + DECODER_TILES]
    names += ["embed<>", "norm_alone<>", "argmax<>", "processed_argmax<>", "scores<>", "alternatives<>", "splice<>"]
    return names + [f"{kind}_attention<{size}>" for kind in ("encoder", "cross", "self") for size in head_dims]


def launches(plan: Sequence[Call], dtype: np.dtype, tiling: Tiling) -> list[KernelLaunch]:
    """`dtype` is the type of the activations."""
    encoder = any(isinstance(call, calls.EncoderAttention) for call in plan)
    listed: list[KernelLaunch] = []
    normalised = None  # the norm whose result is still in the buffer "input", for the next linear layer to reuse
    for call in plan:
        if isinstance(call, calls.Linear):
            made = list(_linear(call, dtype, tiling, encoder=encoder, normalised=normalised is call.input))
            normalised = call.input if len(made) > 1 or normalised is call.input else None
        else:
            made, normalised = [_launch(call, tiling)], None
        listed += made
    return listed


def visible_keys_bytes(tile: int, positions: int) -> int:
    """The shared memory of self-attention's `VisibleKeys`, for `tile` queries that see up to `positions` keys each."""
    return 64 + 4 * tile * positions


def ranking_bytes(ids: int) -> int:
    """The shared memory for a top-k selection, including a bitset of `ids` bits."""
    return RANKING_BYTES + 4 * ceil_div(ids, 32)


def alternatives_bytes(listed: int, source: int) -> int:
    return ranking_bytes(listed + 1) + 12 * source


def _launch(call: Call, tiling: Tiling) -> KernelLaunch:
    fields: Struct
    match call:
        case calls.Embed():
            count, length = math.prod(call.tokens.shape), call.tokens.shape[1]
            fields = call.tokens, call.positions, Fragments(call.table), call.position_table, call.result
            starts, parents, (mask, keys) = call.ancestry or (None, None, (None, 0))
            fields += starts, parents, mask, count, length, call.width, call.last_position, keys, float(call.scale)
            grid = (ceil_div(count, NORM_WARPS),)
            return KernelLaunch("embed<>", grid, 32 * NORM_WARPS, 0, fields, runs_alone=bool(call.ancestry))
        case calls.Norm():
            return _norm_alone(call, None)
        case calls.Attention():
            return _attention(call, tiling)
        case calls.Argmax():
            return _over_vocabulary("argmax<>", call, 1, call.ids, call.not_finite)
        case calls.ProcessedArgmax():
            fields = _edits(call), call.processed_ids, call.next_timestamps, call.processed_logprobs, call.margins
            return _over_vocabulary("processed_argmax<>", call, 2, *fields)
        case calls.ProcessedTopK():
            fields = _edits(call), call.targets, call.top_k_index, call.beams, call.tied
            fields += call.top_ids, call.top_scores, call.top_logprobs, call.target_logprobs, call.mass
            return _over_vocabulary("scores<>", call, call.top_ids.shape[-1], *fields)
        case calls.Alternatives():
            batch, predictions, wanted = call.ids.shape
            source, width = call.keys.shape[2:] if call.keys else (0, 0)
            fields = call.logits, call.queries, call.keys, call.source, call.counts, call.shortlist, call.slots
            fields += call.ids, call.confidence, predictions, call.listed, width, source, wanted
            shared = alternatives_bytes(call.listed, source)
            return KernelLaunch("alternatives<>", (batch * predictions,), HEAD_THREADS, shared, fields)
        case calls.Splice():
            count = math.prod(call.given.shape)
            fields = call.given, call.drafted, call.tokens, call.deferred
            fields += count, call.given.shape[1], call.drafted.shape[1]
            return KernelLaunch("splice<>", (ceil_div(count, SPLICE_THREADS),), SPLICE_THREADS, 0, fields)
    raise TypeError(call)


def _norm_fields(norm: calls.Norm) -> tuple[Field, ...]:
    batch = norm.row_indices.shape[0] if norm.row_indices else 1
    listed = math.prod(norm.row_indices.shape[1:]) if norm.row_indices else 1
    sizes = norm.width, int(norm.subtract_mean), norm.count // batch, listed, norm.pitch
    operands = norm.input, norm.weight, norm.bias, norm.fp32_output, norm.row_indices
    return *operands, *sizes, float(norm.epsilon), float(norm.scale)


def _norm_alone(norm: calls.Norm, result: Buffer | None) -> KernelLaunch:
    fields = _norm_fields(norm), result, norm.count
    return KernelLaunch("norm_alone<>", (ceil_div(norm.count, NORM_WARPS),), 32 * NORM_WARPS, 8 * norm.width, fields)


def _linear(
    call: calls.Linear, dtype: np.dtype, tiling: Tiling, *, encoder: bool, normalised: bool
) -> Iterator[KernelLaunch]:
    """`normalised` says that the call's norm has already been run."""
    gemm, x = GemmShape(call.count, call.outputs * (1 + (call.epilogue == "gate")), call.inputs), call.input
    if isinstance(x, calls.Norm):
        if not encoder and (tile := tiling.normed(gemm)):
            yield linear_launch(call, gemm, tile, x)
            return
        norm, x = x, Buffer("input", call.count * call.inputs, dtype)
        if not normalised:
            yield _norm_alone(norm, x)
    yield linear_launch(call, gemm, tiling.plain(gemm, encoder=encoder), x)


def linear_launch(call: calls.Linear, gemm: GemmShape, tile: Tile, x: Buffer | calls.Norm) -> KernelLaunch:
    fields: Struct = (_norm_fields(x), None) if isinstance(x, calls.Norm) else ((None,) * 5 + (0,) * 7, x)
    fields += Fragments(call.weight, gated=call.epilogue == "gate"), call.bias, call.residual
    fields += (call.result, None) if call.epilogue == "add" else (None, call.result)
    fields += call.keys, call.values, call.starts, call.count, call.length, call.inputs, gemm.columns
    fields += call.residual.size // call.count if call.residual else 1, EPILOGUES.index(call.epilogue)
    fields += ACTIVATIONS.index(call.activation), call.capacity, call.outputs - 2 * call.key_width, call.key_width
    fields += int(tile.tokens_first(gemm)), float(call.scale)
    return KernelLaunch(tile.kernel, tile.grid(gemm), 32 * tile.warps, tile.shared_bytes(call.inputs), fields)


def _attention(call: calls.Attention, tiling: Tiling) -> KernelLaunch:
    batch, length, heads, state = call.batch, call.length, call.heads, call.head_dim + 4
    counts = mask = partials = arrivals = None
    tile, places, ahead, positions, segments, threads = min(16, length), 0, 0, 0, 1, 32 * ATTENTION_WARPS
    if isinstance(call, calls.SelfAttention):
        kind, mask, places, ahead = "self", call.attention_mask, call.places, call.ahead
        positions = min(places, call.longest) + ahead
        # Queries with different ancestors are serialised within a thread block, so queries share a thread block only
        # once the grid fills the GPU.
        while tile > 1 and (
            not tiling.fills_card(batch * heads * ceil_div(length, tile))
            or visible_keys_bytes(tile, positions) > MOST_SHARED // 2
        ):
            tile = ceil_div(tile, 2)
        shared = max(visible_keys_bytes(tile, positions), 4 * ATTENTION_WARPS * tile * state)
    elif isinstance(call, calls.CrossAttention):
        kind, counts, segments = "cross", call.counts, ceil_div(call.capacity, SEGMENT_KEYS)
        shared = 4 * ATTENTION_WARPS * tile * state
        if segments > 1:
            partials = Buffer("partials", batch * length * heads * segments * state, FLOAT)
            arrivals = Buffer(ARRIVALS, batch * heads * ceil_div(length, tile), COUNTER)
    else:
        assert isinstance(call, calls.EncoderAttention)
        kind, counts, tile, threads = "encoder", call.counts, ENCODER_QUERIES, ENCODER_THREADS
        key_and_value = (call.head_dim | 32) + call.head_dim + 8
        shared = 2 * (4 * (ENCODER_QUERIES + STAGED_KEYS) + 2 * STAGED_KEYS * key_and_value)
    fields: Struct = call.queries, call.result, call.keys, call.values, call.bias, counts, mask, partials, arrivals
    fields += length, call.capacity, heads, call.reach, tile, places, ahead, positions, call.scale * math.log2(math.e)
    grid = ceil_div(length, tile) * segments, heads, batch
    return KernelLaunch(f"{kind}_attention<{call.head_dim}>", grid, threads, shared, fields)


def _edits(call: calls.LogitsCall) -> tuple[Field, ...]:
    return call.edit_ids, call.edit_biases, call.edit_penalties, call.timestamps, call.edit_ids.shape[-1]


def _over_vocabulary(
    kernel: str, call: calls.Argmax | calls.LogitsCall, wanted: int, *fields: Field | tuple[Field, ...]
) -> KernelLaunch:
    """A kernel of head.cuh, in which each segment of the vocabulary offers `wanted` candidates."""
    tokens, size = math.prod(call.logits.shape[:-1]), call.logits.shape[-1]
    segments = ceil_div(size, SEGMENT_IDS)
    summaries = Buffer("candidates", tokens * wanted * segments, RANK), Buffer("totals", tokens * 2 * segments, FLOAT)
    vocabulary = call.logits, *summaries, Buffer(ARRIVALS, tokens, COUNTER), size, wanted
    shared = ranking_bytes(max(SEGMENT_IDS, size if isinstance(call, calls.LogitsCall) and call.timestamps else 0))
    return KernelLaunch(kernel, (tokens, segments), HEAD_THREADS, shared, (vocabulary, *fields))
