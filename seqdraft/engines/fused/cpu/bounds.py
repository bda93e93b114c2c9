"""The kernels do no bounds checks, so each operand's size is first checked against what its call will access."""

import math
from collections.abc import Iterator, Sequence

from seqdraft.bundle.folder import damaged
from seqdraft.bundle.graphs import CANDIDATES
from seqdraft.engines.base import Tensor
from seqdraft.engines.fused import calls
from seqdraft.engines.fused.calls import Buffer, Call, Operand, Weight
from seqdraft.engines.fused.cpu.packing import HEADS
from seqdraft.engines.fused.layers import FLOAT
from seqdraft.engines.fused.network import NetworkSpec

Need = tuple[Operand | None, int]  # an operand, and the number of values that it needs in a plan for one token


def check_bounds(network: NetworkSpec, listed: Sequence[Call]) -> None:
    for call in listed:
        for operand, count in _needs(call, network):
            if operand is None:
                continue
            size = _size(operand, network)
            if size < count or (size > count and not isinstance(call, calls.Embed)):  # a table may have spare rows
                name = "a graph's tensor" if isinstance(operand, Tensor) else operand.name
                raise damaged(network.weights.path.parent, f"the size of {name} does not fit the manifest")


def _size(operand: Operand, network: NetworkSpec) -> int:
    if isinstance(operand, Buffer):
        return operand.size
    if isinstance(operand, Tensor):
        return math.prod(operand.shape)
    return math.prod(network.weights.shape(operand.name)) * (operand.name in network.weights)


def _needs(call: Call, network: NetworkSpec) -> Iterator[Need]:
    match call:
        case calls.Embed():
            stack = getattr(network.architecture, call.table.name.partition(".")[0])
            yield call.table, stack.vocab_size * call.width
            yield call.position_table, (call.last_position + 1) * call.width
        case calls.Convolve():
            yield from ((call.weight, call.outputs * 3 * call.channels), (call.bias, call.outputs))
            yield call.position_table, call.frames // 2 * call.outputs
        case calls.Norm():
            yield from ((each, call.width) for each in (call.input, call.weight, call.bias, call.fp32_output))
        case calls.Linear():
            yield from _linear_needs(call, network)
        case calls.Attention():
            scales = (getattr(call, name, None) for name in ("key_scales", "value_scales"))
            yield from ((each, call.heads * call.head_dim) for each in (call.keys, call.values, *scales))
            yield call.bias, call.heads * (2 * call.reach + 1)
        case calls.ProcessedTopK():
            vocabulary = network.architecture.decoder.vocab_size
            yield call.logits, vocabulary
            yield from (
                (each, min(CANDIDATES, vocabulary)) for each in (call.top_ids, call.top_scores, call.top_logprobs)
            )
        case calls.Rescore():
            width = call.hidden.shape[-1]
            yield from ((call.weight, call.vocabulary * width), (call.bias, call.vocabulary))
            yield from ((call.logits, call.vocabulary), (getattr(call, "bound", None), 3 * call.vocabulary))


def _linear_needs(call: calls.Linear, network: NetworkSpec) -> Iterator[Need]:
    columns, name = call.outputs * (2 if call.epilogue == "gate" else 1), call.weight.name.removesuffix(".weight")
    if isinstance(call.input, calls.Norm):
        yield from _needs(call.input, network)
    yield call.input.input if isinstance(call.input, calls.Norm) else call.input, call.inputs
    yield from ((call.weight, columns * call.inputs), (call.bias, columns))
    if network.weights.locate(call.weight.name)[1].dtype != FLOAT:
        yield Weight(f"{name}.scale", FLOAT), columns
    yield from ((call.keys, call.key_width), (call.values, call.key_width), (call.residual, call.outputs))
    yield call.result, call.outputs - 2 * call.key_width
    if call.result is None:  # the layer makes only keys and values
        yield call.weight, 2 * call.key_width * call.inputs
    by_input = ("head.smoothing", "head.shift.weight") if name in HEADS else (f"{name}.input_smoothing",)
    yield from ((Weight(each, FLOAT), call.inputs) for each in by_input if each in network.weights)
