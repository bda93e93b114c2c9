"""A graph's plan as the structs of kernels/program.h. It is made once, for one token, and serves every shape."""

import struct
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from seqdraft.bundle.graphs import ALTERNATIVES, Graph
from seqdraft.bundle.held import HeldFile
from seqdraft.engines.base import Tensor
from seqdraft.engines.fused import calls
from seqdraft.engines.fused.calls import Buffer, Call, Operand, Weight
from seqdraft.engines.fused.cpu.bounds import check_bounds
from seqdraft.engines.fused.cpu.packing import FP16, FP32, INTEGER, PackedWeights
from seqdraft.engines.fused.network import NetworkSpec
from seqdraft.engines.fused.plan import plan

# These lists and sizes must match kernels/program.h.
KINDS = (
    *(calls.Embed, calls.Norm, calls.Linear),
    *(calls.EncoderAttention, calls.CrossAttention, calls.SelfAttention),
    *(calls.Argmax, calls.Rank, calls.Prove, calls.ProcessedTopK, calls.Convolve, calls.Alternatives),
    calls.EmbedPositions,
)
EPILOGUES, ACTIVATIONS = ("split", "add", "activate", "gate"), ("relu", "gelu", "gelu_tanh", "silu")
MOST_BUFFERS, CALL_FIELDS = 8, 33
CHAIN = (
    *("tokens", "logits_indices", "first_state_node", "ids", "confidence"),
    *("limits", "end_tokens", "min_probability", "chain_ids", "chain_confidence", "chain_length"),
)

Field = Operand | np.ndarray | None | int | float


class CompiledPlan:
    def __init__(self, graph: Graph, network: NetworkSpec, *, integer_attention: bool = False) -> None:
        """With `integer_attention`, an encoder's attention runs in 16-bit integers."""
        self._integer_attention, self._network = integer_attention, network
        names, signature = graph.inputs + graph.outputs, graph.signature
        self._stored, self._weights = network.weights, PackedWeights.of(network.weights, quantise=bool(network.drafter))
        self.file: HeldFile | None = None  # the weights file from which a run reads embedding and LM head rows
        self._dims = {
            dim: (names.index(name), axis) for name, kind in signature.items() for axis, dim in enumerate(kind.dims)
        }
        # These are dummy tensors. Each address encodes the tensor's index among the graph's inputs and outputs.
        tensors = {
            name: Tensor(names.index(name) << 32, kind.shape(defaultdict(lambda: 1)), kind.dtype)
            for name, kind in signature.items()
        }
        kernel_calls = plan(network, "draft" if graph.role == "quantised" else graph.role, tensors)
        if not network.drafter:  # a drafter's weights and tensors are checked against their declared shapes
            check_bounds(network, kernel_calls)
        layers = [call for call in kernel_calls if isinstance(call, calls.Linear)]
        self.packed = self._weights.pack(layers)
        self._buffers: dict[str, int] = {}  # each buffer's bytes for one token
        self._first_weight = 1 + MOST_BUFFERS + len(names)
        self.arrays: list[np.ndarray] = []  # the weights, in the order of their places in the table
        body = [
            self._struct(KINDS.index(type(call)), _on_predictions(call, tensors), *self._fields(call)).ljust(
                8 * CALL_FIELDS, b"\0"
            )
            for call in kernel_calls
        ]
        sizes = [*self._buffers.values(), *[0] * MOST_BUFFERS][:MOST_BUFFERS]
        assert len(self._buffers) <= MOST_BUFFERS
        # A convolution's windows take as much of a thread's memory as a linear layer of twice its channels does.
        windows = [2 * call.channels for call in kernel_calls if isinstance(call, calls.Convolve)]
        widest = max([*(layer.inputs for layer in layers), *windows], default=0)
        scores_vocabulary = max(
            [call.logits.shape[-1] for call in kernel_calls if isinstance(call, calls.ProcessedTopK)], default=0
        )
        places = tensors.get("counts"), tensors.get("starts"), tensors.get("parents")
        ahead = network.drafter.block if network.drafter else 0
        chain = [*map(tensors.get, CHAIN), ALTERNATIVES] if graph.role == "chain" else [0] * (len(CHAIN) + 1)
        header = self._struct(
            *sizes,
            len(names),
            widest,
            scores_vocabulary,
            *places,
            tensors.get("attention_mask"),
            ahead,
            *chain,
            len(kernel_calls),
        )
        self.code = b"".join([header, *body])
        self.table = np.array([0] * self._first_weight + [array.ctypes.data for array in self.arrays], np.uintp)

    def binding(self, tensors: tuple[Tensor, ...]) -> bytes:
        """`tensors` are the graph's inputs and then its outputs."""

        def size(dim: str, otherwise: int) -> int:
            return tensors[self._dims[dim][0]].shape[self._dims[dim][1]] if dim in self._dims else otherwise

        batch, source = size("batch", 1), size("source", 1)
        block = size("block", source)  # an encoder's block is its source, and so are its caches
        nodes = size("nodes", batch * block)
        if (
            self._network.drafter and "nodes" in self._dims
        ):  # a drafter's "nodes" are the verifier's, and its block may be a single token
            nodes = batch * (block := size("block", 1))
        sizes = (
            batch,
            block,
            nodes,
            source,
            size("capacity", source),
            size("keys", 0),
            size("edits", 0),
            size("predictions", 0),
            size("chain_steps", 0),
            size("end_tokens", 0),
        )
        return struct.pack(f"{len(sizes)}q{len(tensors)}Q", *sizes, *[tensor.address for tensor in tensors])

    def _fields(self, call: Call) -> tuple[Field, ...]:
        fields: tuple[Field, ...]
        match call:
            case calls.Embed():
                table = self._stored.locate(call.table.name)[1]
                fields = call.tokens, call.positions, *self._rows(call.table), call.position_table, call.result
                return *fields, table.dtype == np.float16, *table.shape, call.last_position, float(call.scale)
            case calls.EmbedPositions():
                return call.tokens, call.tokens_copy, call.position_table, call.result, call.width, call.last_position
            case calls.Convolve():
                fields = call.input, call.weight, call.bias, call.position_table, call.result
                return *fields, call.frames, call.channels, call.outputs, call.stride
            case calls.Norm():
                fields = call.input, call.weight, call.bias, call.fp32_output, call.width, call.subtract_mean
                attends = self._network.drafter and self._network.drafter.attention_layers
                return *fields, float(call.epsilon), float(call.scale), call.row_indices, 0 if attends else call.pitch
            case calls.Linear():
                x, packed = call.input, self.packed[call.weight]
                x = x if isinstance(x, calls.Norm) else calls.Norm(input=x, count=call.count, width=call.inputs)
                fields = *self._fields(x), *packed, call.residual, call.result, call.keys, call.values, call.starts
                kinds = EPILOGUES.index(call.epilogue), ACTIVATIONS.index(call.activation)
                fields += call.outputs, call.after_relu, *kinds, call.key_width, call.head_dim, _format(call.keys)
                return *fields, call.residual.size if call.residual else call.outputs
            case calls.Attention():
                key_scales, value_scales, counts = _optional_fields(call, "key_scales", "value_scales", "counts")
                fields = call.queries, call.keys, call.values, key_scales, value_scales, call.bias, counts, call.result
                quantised = isinstance(call, calls.EncoderAttention) and self._integer_attention
                format = INTEGER if quantised else _format(call.keys)
                return *fields, call.heads, call.head_dim, call.reach, format, float(call.scale)
            case calls.Argmax():
                return call.logits, call.ids, call.not_finite, call.logits.shape[-1]
            case calls.ProcessedTopK():
                fields = call.logits, call.edit_ids, call.edit_biases, call.edit_penalties
                fields += call.targets, call.top_k_index, call.beams, call.top_ids, call.top_scores, call.top_logprobs
                fields += call.target_logprobs, call.mass, call.tied
                return *fields, call.logits.shape[-1], call.top_ids.shape[-1]
            case calls.Alternatives():
                fields = call.logits, call.queries, call.keys, call.source, call.counts
                fields += (
                    *(self._stored[table.name] for table in (call.shortlist, call.slots)),
                    call.ids,
                    call.confidence,
                )
                vocabulary = self._network.architecture.decoder.vocab_size
                return *fields, call.listed, call.queries.size, vocabulary, call.ids.shape[-1]
            case calls.Rescore():
                fields = call.logits, call.hidden, *self._rows(call.weight), call.bias
                fields += call.ranked, call.scores, call.vocabulary, call.hidden.shape[-1], call.ranked.shape[-1]
                return *fields, float(call.scale), *_optional_fields(call, "logprobs", "proved", "smoothing", "bound")
        raise TypeError(call)

    def _rows(self, table: Weight) -> tuple[int, int]:
        """A vocabulary's table stays in its file, since a call reads few of its rows. -> the descriptor and offset"""
        self.file, tensor = self._stored.locate(table.name)
        return self.file.descriptor, tensor.offset

    def _struct(self, *fields: Field) -> bytes:
        return b"".join(
            struct.pack("d", each) if isinstance(each, float) else struct.pack("q", self._number(each))
            for each in fields
        )

    def _number(self, field: Operand | np.ndarray | int | None) -> int:
        """Encode a field: an integer as itself, and an operand as its index in the pointer table."""
        match field:
            case None:
                return 0
            case Buffer(name, size, dtype):
                self._buffers[name] = max(self._buffers.get(name, 0), size * dtype.itemsize)
                return 1 + list(self._buffers).index(name)
            case Tensor():
                return 1 + MOST_BUFFERS + (field.address >> 32)
            case Weight():
                return self._number(self._weights.floats(field.name))
            case np.ndarray():
                self.arrays.append(field)
                return self._first_weight + len(self.arrays) - 1
        return field


def _on_predictions(call: Call, tensors: Mapping[str, Tensor]) -> bool:
    norm = call.input if isinstance(call, calls.Linear) else None
    indices = norm.row_indices if isinstance(norm, calls.Norm) else None
    return isinstance(call, calls.Alternatives) or (indices is not None and indices == tensors["logits_indices"])


def _format(cache: Operand | None) -> int:
    return {"int8": INTEGER, "float16": FP16}.get(cache.dtype.name, FP32) if cache else FP32


def _optional_fields(call: Call, *names: str) -> tuple[Field, ...]:
    """The named fields of a call, with None for each field that this kind of call lacks."""
    return tuple(getattr(call, name, None) for name in names)
