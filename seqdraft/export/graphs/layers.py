"""Transformer layers, written once for every family, precision and drafter.

Activations are [tokens, width], so that each projection is one Gemm. A layer computes in the type of its
weights; the residual stream and the norms are always float32. This is the portable form, and a target's
lowering overrides the few methods that it can do better.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from seqdraft.bundle.graphs import memory_width, updated
from seqdraft.bundle.manifest import Architecture
from seqdraft.export.graphs.builder import FLOAT, Builder, Dims, Value

KeysValues = Sequence[Value]  # the keys and the values, each laid out as a cache is


class Cache(NamedTuple):
    keys_values: KeysValues
    starts: Value  # [batch], where each row's block is written


class Layers:
    """The layers of one stack, over one block of tokens."""

    def __init__(self, graph: Builder, architecture: Architecture, side: str, tokens: Value) -> None:
        """`side` is encoder or decoder. `tokens` is [batch, length]."""
        self.graph, self.architecture, self.side, self.tokens = graph, architecture, side, tokens
        self.stack = stack = architecture.encoder if side == "encoder" else architecture.decoder
        self.width = memory_width(architecture) if side == "encoder" else architecture.width
        self.kv_heads = stack.kv_heads or stack.heads
        self.attention_scale = architecture.attention_scale or (
            stack.head_dim**-0.5 if architecture.scale_attention else 1.0
        )
        self._rotation: tuple[Value, Value, np.ndarray] | None = None

    @property
    def attention_type(self) -> ir.DataType:
        return self.compute_type(f"{self.side}.0.self.qkv")

    def compute_type(self, name: str) -> ir.DataType:
        """The float type that goes into and comes out of a linear layer."""
        stored = self.graph.weights[f"{name}.weight"].dtype
        return FLOAT if stored == ir.DataType.INT8 else stored

    def linear(self, x: Value, name: str, *, relu: bool = False) -> Value:
        """`relu` applies ReLU to `x` first."""
        g = self.graph
        x = g.cast(x, self.compute_type(name))
        return g.op("Gemm", g.op("Relu", x) if relu else x, *g.parameters(name), transB=1)

    def linear_by_token(self, x: Value, name: str) -> Value:
        """[batch * length, inputs] -> [batch, length, outputs]"""
        g, weight = self.graph, self.graph.weights[f"{name}.weight"]
        outputs = weight.shape.numpy()[weight.dtype == ir.DataType.INT8]
        return g.op("Reshape", self.linear(x, name), g.shape(self.tokens, 2, outputs))

    def linears(self, x: Value, name: str, count: int) -> Sequence[Value]:
        """A layer of `count` fused projections, as that many results."""
        return self.graph.ops("Split", count, self.linear(x, name), axis=1, num_outputs=count)

    def norm(self, x: Value, name: str) -> Value:
        """Apply a norm, if the model has one of that name."""
        if f"{name}.weight" not in self.graph.weights:
            return x
        kind = "RMSNormalization" if self.architecture.norm == "rms" else "LayerNormalization"
        return self.graph.op(kind, x, *self.graph.parameters(name), axis=-1, epsilon=self.architecture.epsilon)

    def embed(self, positions: Value) -> Value:
        """`positions` is [batch or 1, length]."""
        g, architecture = self.graph, self.architecture
        x = g.cast(g.op("Gather", g.weight(f"{self.side}.embedding"), self.tokens), FLOAT)
        scale = (self.side == "encoder" and architecture.encoder_embedding_scale) or architecture.embedding_scale
        if scale != 1:
            x = g.op("Mul", x, scale)
        if architecture.max_positions:
            inside = g.op("Min", positions, architecture.max_positions - 1)  # padding may run past the table
            x = g.op("Add", x, g.op("Gather", g.weight(f"{self.side}.positions"), inside))
        if architecture.rope_theta:
            self._prepare_rotation(positions, architecture.rope_theta)
        return self.norm(g.op("Reshape", x, [-1, self.width]), f"{self.side}.embedding_norm")

    def self_attention(self, x: Value, layer: int, mask: Value, cache: Cache | None = None) -> Value:
        name = f"{self.side}.{layer}.self"
        return self.residual(x, name, lambda x: self.attend_to_self(x, f"{name}.qkv", mask, cache))

    def cross_attention(self, x: Value, layer: int, mask: Value, source: KeysValues) -> Value:
        name = f"{self.side}.{layer}.cross"
        return self.residual(x, name, lambda x: self.attend_to_source(x, name, mask, source))

    def feed_forward(self, x: Value, layer: int) -> Value:
        name, architecture = f"{self.side}.{layer}.ffn", self.architecture
        # Int8 applies ReLU as part of quantising.
        relu = architecture.activation == "relu" and not architecture.gated
        return self.residual(x, name, lambda x: self.feed_forward_inner(x, name, activate=not relu), relu=relu)

    def residual(self, x: Value, name: str, branch: Callable[[Value], Value], *, relu: bool = False) -> Value:
        """Add `branch`, through the projection `name.out`, to the residual."""
        first, g = self.architecture.norm_first, self.graph
        inner = branch(self.norm(x, f"{name}.norm") if first else x)
        result = g.cast(self.linear(inner, f"{name}.out", relu=relu), FLOAT)
        x = g.op("Add", x, self.norm(result, f"{name}.post_norm"))
        return x if first else self.norm(x, f"{name}.norm")

    def feed_forward_inner(self, x: Value, name: str, *, activate: bool) -> Value:
        """The feed-forward layer, without its last projection."""
        # The gate's product can overflow too, so it is taken in the type of the layer that follows.
        g, wide = self.graph, self.compute_type(f"{name}.out")
        if self.architecture.gated:
            gate, x = (g.cast(part, wide) for part in self.linears(x, f"{name}.in", 2))
            return g.op("Mul", self.activation(gate), x)
        x = g.cast(self.linear(x, f"{name}.in"), wide)
        return self.activation(x) if activate else x

    def activation(self, x: Value) -> Value:
        g = self.graph
        match self.architecture.activation:
            case "relu":
                return g.op("Relu", x)
            case "silu":
                return g.op("Mul", x, g.op("Sigmoid", x))
            case kind:
                return g.op("Gelu", x, approximate="tanh" if kind == "gelu_tanh" else "none")

    def heads(self, x: Value, counts: Sequence[int]) -> Sequence[Value]:
        """Split fused projections, with `counts` heads each, into [batch, heads, length, head_dim]."""
        g = self.graph
        x = g.op("Reshape", x, g.shape(self.tokens, 2, sum(counts), self.stack.head_dim))
        return g.split(g.op("Transpose", x, perm=[0, 2, 1, 3]), counts, axis=1)

    def merged(self, x: Value) -> Value:
        """[batch, heads, length, head_dim] -> [tokens, heads * head_dim]"""
        x = self.graph.op("Transpose", x, perm=[0, 2, 1, 3])
        return self.graph.op("Reshape", x, [-1, self.stack.heads * self.stack.head_dim])

    def source_heads(self, memory: Value, layer: int) -> KeysValues:
        """A layer's cross-attention keys and values for `memory` [batch * source, width]."""
        return self.heads(self.linear(memory, f"{self.side}.{layer}.cross.kv"), [self.kv_heads] * 2)

    def projected(self, x: Value, name: str) -> Value:
        """Self-attention's queries, keys and values side by side, with any rotary embedding applied."""
        g, x = self.graph, self.linear(x, name)
        if self._rotation is None:
            return x
        cosines, sines, partners = self._rotation
        return g.op("Add", g.op("Mul", x, cosines), g.op("Mul", g.op("Gather", x, partners, axis=1), sines))

    def attend_to_self(self, x: Value, name: str, mask: Value, cache: Cache | None) -> Value:
        query, *block = self.heads(self.projected(x, name), [self.stack.heads, self.kv_heads, self.kv_heads])
        if cache is None:
            return self.attend(query, block, mask)
        written = [
            self.graph.op("TensorScatter", old, new, cache.starts, axis=-2, mode="linear")
            for old, new in zip(cache.keys_values, block, strict=True)
        ]
        self.cache_output(cache, written)
        return self.attend(query, written, mask)

    def attend_to_source(self, x: Value, name: str, mask: Value, source: KeysValues) -> Value:
        return self.attend(self.heads(self.linear(x, f"{name}.q"), [self.stack.heads])[0], source, mask)

    def attend(self, query: Value, keys_values: KeysValues, mask: Value) -> Value:
        """-> [tokens, heads * head_dim]"""
        g, stack = self.graph, self.stack
        if not (cap := self.architecture.attention_cap):
            return self.merged(g.op("Attention", query, *keys_values, mask, scale=self.attention_scale))
        # TensorRT's attention has no soft cap, so this is spelt out. Each group of query heads becomes one longer run
        # of queries.
        query, keys, values, mask = (g.cast(operand, FLOAT) for operand in (query, *keys_values, mask))
        grouped = g.op("Reshape", query, [0, self.kv_heads, -1, stack.head_dim])
        scores = g.op("MatMul", grouped, g.op("Transpose", keys, perm=[0, 1, 3, 2]))
        capped = g.op("Mul", g.op("Tanh", g.op("Mul", scores, self.attention_scale / cap)), cap)
        probabilities = g.op("Softmax", g.op("Add", g.op("Reshape", capped, [0, stack.heads, -1, 0]), mask), axis=3)
        x = g.op("MatMul", g.op("Reshape", probabilities, [0, self.kv_heads, -1, 0]), values)
        return self.merged(g.op("Reshape", x, [0, stack.heads, -1, stack.head_dim]))

    def additive(self, visible: Value) -> Value:
        """Booleans -> an additive float32 mask, which stays finite in attention's type."""
        mask = self.graph.op("Where", visible, 0.0, self.hidden)
        mask.dtype = FLOAT
        return mask

    @property
    def hidden(self) -> float:
        return -60000.0 if self.attention_type == ir.DataType.FLOAT16 else -1e30

    def padding_mask(self, keys: Value, lengths: Value) -> Value:
        """The mask that `attend` takes, which hides the positions `keys` that lie past each row's `lengths`."""
        g = self.graph
        return g.cast(g.op("Unsqueeze", self.additive(self.unpadded(keys, lengths)), [1]), self.attention_type)

    def unpadded(self, keys: Value, lengths: Value) -> Value:
        """-> booleans [batch, length, keys]"""
        g = self.graph
        return g.op("Less", keys, g.op("Expand", g.op("Unsqueeze", lengths, [1, 2]), g.shape(self.grid, 2, 1)))

    @property
    def grid(self) -> Value:
        """A tensor [batch, length], as attention lays the queries out."""
        return self.tokens

    def cache_dims(self, axis: str) -> Dims:
        return ["batch", self.kv_heads, axis, self.stack.head_dim]

    def cache_input(self, name: str, axis: str) -> KeysValues:
        """The graph inputs `name.key` and `name.value`."""
        dims = self.cache_dims(axis)
        return [self.graph.input(f"{name}.{part}", self.attention_type, dims) for part in ("key", "value")]

    def cache_output(self, cache: Cache, written: Sequence[Value]) -> None:
        """The outputs that the runtime binds over the cache's inputs."""
        for old, new in zip(cache.keys_values, written, strict=True):
            self.graph.output(updated(str(old.name)), new, self.attention_type, self.cache_dims("capacity"))

    def _prepare_rotation(self, positions: Value, theta: float) -> None:
        """One rotary embedding for a whole fused projection, in which the values are rotated by an angle of 0."""
        g, dim, turned = self.graph, self.stack.head_dim, self.stack.heads + self.kv_heads
        rates = 1 / np.float32(theta) ** (np.arange(0, dim, 2, dtype=np.float32) / np.float32(dim))
        rates = np.concatenate([np.tile(np.concatenate([-rates, rates]), turned), np.zeros(self.kv_heads * dim)])
        places = g.op("Reshape", g.op("Expand", positions, g.op("Shape", self.tokens)), [-1, 1])
        angles = g.op("Mul", g.convert(places, FLOAT), rates)
        partners = np.roll(np.arange(len(rates)).reshape(-1, dim), dim // 2, axis=1).ravel()
        cosines, sines = (g.cast(g.op(wave, angles), self.attention_type) for wave in ("Cos", "Sin"))
        self._rotation = cosines, sines, partners
