"""Transformer layers, written once for every family, precision and drafter.

Activations are [batch * length, width], so that each projection is one Gemm. A layer computes in the
type of its weights; the residual stream and the norms are always float32.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from seqdraft.bundle.graphs import updated
from seqdraft.bundle.manifest import Architecture, Stack
from seqdraft.export.graphs.builder import FLOAT, Builder, Value
from seqdraft.export.graphs.cpu.products import block_product, int8_product

KeysValues = tuple[Value, Value]  # each [batch, heads, length, head_dim]


class Cache(NamedTuple):
    keys_values: KeysValues
    starts: Value  # [batch], where each row's block is written
    capacity: Value  # a scalar


@dataclass(frozen=True)
class Layers:
    """The layers of one stack, over one block of tokens."""

    graph: Builder
    architecture: Architecture
    stack: Stack
    side: str  # the prefix of its weights' names
    tokens: Value  # [batch, length]
    _spread: dict[Value, Value] = field(default_factory=dict, init=False)  # masks, laid out for single queries

    @property
    def attention_type(self) -> ir.DataType:
        return self.compute_type(f"{self.side}.0.self.qkv")

    @property
    def attention_scale(self) -> float:
        return self.stack.head_dim**-0.5 if self.architecture.scale_attention else 1.0

    @property
    def quantised(self) -> bool:
        return f"{self.side}.0.self.qkv.scale" in self.graph.weights

    def compute_type(self, name: str) -> ir.DataType:
        """The float type that goes into and comes out of a linear layer."""
        stored = self.graph.weights[f"{name}.weight"].dtype
        return FLOAT if stored == ir.DataType.INT8 else stored

    def linear(self, x: Value, name: str, *, rectify: bool = False) -> Value:
        """`rectify` applies ReLU to `x` first, which an int8 layer does by rounding, and with one more bit."""
        g = self.graph
        bias = [g.weight(f"{name}.bias")] if f"{name}.bias" in g.weights else []
        x = g.cast(x, self.compute_type(name))
        if rectify and f"{name}.scale" not in g.weights:
            x = g.op("Relu", x)
        if f"{name}.scales" in g.weights:
            x = block_product(g, x, name)
        elif f"{name}.scale" in g.weights:
            x = int8_product(g, x, name, self.tokens, rectify)
        else:
            return g.op("Gemm", x, g.weight(f"{name}.weight"), *bias, transB=1)
        return g.op("Add", x, *bias) if bias else x

    def linears(self, x: Value, name: str, count: int) -> list[Value]:
        """A layer of `count` fused projections, as that many results."""
        g = self.graph
        if not self._apart(name):
            return list(g.ops("Split", count, self.linear(x, name), axis=1, num_outputs=count))
        stored = [weight for weight in (f"{name}.weight", f"{name}.bias") if weight in g.weights]
        parts = [[g.weight_part(weight, index, count) for weight in stored] for index in range(count)]
        return [g.op("Gemm", x, *part, transB=1) for part in parts]

    def _apart(self, name: str) -> bool:
        """On the CPU, several float products take less time than one whose result is then copied apart."""
        weights = self.graph.weights
        return self.graph.cpu and f"{name}.scale" not in weights and f"{name}.scales" not in weights

    def norm(self, x: Value, name: str) -> Value:
        """Apply a norm, if the model has one of that name."""
        g, epsilon = self.graph, self.architecture.epsilon
        if f"{name}.weight" not in g.weights:
            return x
        if self.architecture.norm == "rms":
            return g.op("RMSNormalization", x, g.weight(f"{name}.weight"), axis=-1, epsilon=epsilon)
        scale, bias = g.weight(f"{name}.weight"), g.weight(f"{name}.bias")
        return g.op("LayerNormalization", x, scale, bias, axis=-1, epsilon=epsilon)

    def embed(self, positions: Value) -> Value:
        """`positions` is [batch or 1, length]."""
        g, architecture = self.graph, self.architecture
        x = g.cast(g.op("Gather", g.weight(f"{self.side}.embedding"), self.tokens), FLOAT)
        if architecture.embedding_scale != 1:
            x = g.op("Mul", x, architecture.embedding_scale)
        if architecture.max_positions:
            inside = g.op("Min", positions, architecture.max_positions - 1)  # padding may run past the table
            x = g.op("Add", x, g.op("Gather", g.weight(f"{self.side}.positions"), inside))
        return self.norm(g.op("Reshape", x, [-1, architecture.width]), f"{self.side}.embedding_norm")

    def mask(self, visible: Value, offsets: Value | None = None) -> Value:
        """An additive mask [batch, 1 or heads, length, keys] from booleans [batch, length, keys].

        `offsets` is key position minus query position, [batch or 1, length, keys], for a position bias.
        """
        g = self.graph
        hidden = -60000.0 if self.attention_type == ir.DataType.FLOAT16 else -1e30
        mask = g.op("Unsqueeze", g.op("Where", visible, 0.0, hidden), [1])
        if offsets is not None and (bias := self.position_bias(offsets)) is not None:
            mask = g.op("Add", mask, bias)
        mask.dtype = FLOAT
        return g.cast(mask, self.attention_type)

    def position_bias(self, offsets: Value) -> Value | None:
        """[batch or 1, heads, length, keys], if the model has one."""
        g, name = self.graph, f"{self.side}.position_bias"
        if name not in g.weights:
            return None
        reach = g.weights[name].shape.numpy()[1] // 2
        index = g.op("Add", g.op("Min", g.op("Max", offsets, -reach), reach), reach)
        return g.op("Transpose", g.op("Gather", g.weight(name), index, axis=1), perm=[1, 0, 2, 3])

    def unpadded(self, keys: Value, lengths: Value) -> Value:
        """[batch, length, keys]: which of the positions `keys` are inside each row's `lengths`."""
        g = self.graph
        ends = g.op("Expand", g.op("Unsqueeze", lengths, [1, 2]), g.shape(self.tokens, 2, 1))
        return g.op("Less", keys, ends)

    def heads(self, x: Value, count: int) -> list[Value]:
        """Cut `count` fused projections into [batch, heads, length, head_dim] each."""
        g, stack = self.graph, self.stack
        x = g.op("Reshape", x, g.shape(self.tokens, 2, count * stack.heads, stack.head_dim))
        x = g.op("Transpose", x, perm=[0, 2, 1, 3])
        return [x] if count == 1 else list(g.ops("Split", count, x, axis=1, num_outputs=count))

    def source_heads(self, memory: Value, layer: int) -> list[Value]:
        """A layer's cross-attention keys and values for `memory` [batch * source, width]."""
        name = f"{self.side}.{layer}.cross.kv"
        if self._apart(name):
            return [self.heads(part, 1)[0] for part in self.linears(memory, name, 2)]
        return self.heads(self.linear(memory, name), 2)

    def attend(self, query: Value, keys_values: KeysValues, mask: Value) -> Value:
        """-> [batch, length, heads, head_dim]"""
        if self.quantised:
            x = self._attend_singly(query, keys_values, mask)
        else:
            x = self.graph.op("Attention", query, *keys_values, mask, scale=self.attention_scale)
        return self.graph.op("Transpose", x, perm=[0, 2, 1, 3])

    def attend_to_self(self, x: Value, name: str, mask: Value, cache: Cache | None) -> Value:
        """-> [batch, length, ...], with the heads side by side"""
        g, heads = self.graph, self.stack.heads
        if g.cpu and cache is None:  # the CPU's kernel can read the heads where they lie
            shape = g.shape(self.tokens, 2, heads * self.stack.head_dim)
            parts = [g.op("Reshape", part, shape) for part in self.linears(x, name, 3)]
            return g.op("Attention", *parts, mask, scale=self.attention_scale, q_num_heads=heads, kv_num_heads=heads)
        query, key, value = self.heads(self.linear(x, name), 3)
        return self.attend(query, self.cache_write(cache, (key, value)) if cache else (key, value), mask)

    def _attend_singly(self, query: Value, keys_values: KeysValues, mask: Value) -> Value:
        """Attention in which every query is a head of its own, sharing its real head's keys.

        The CPU rounds differently for one query than for several, and quantising would magnify that.
        This way a token's scores are the same, bit for bit, in a block of any size.
        """
        g, stack = self.graph, self.stack
        if mask not in self._spread:
            spread = g.op("Expand", mask, [1, stack.heads, 1, 1])
            shape = g.op("Concat", [0, -1, 1], g.op("Shape", mask, start=3), axis=0)
            self._spread[mask] = g.op("Reshape", spread, shape)
        single = g.op("Reshape", query, [0, -1, 1, stack.head_dim])
        x = g.op("Attention", single, *keys_values, self._spread[mask], scale=self.attention_scale)
        return g.op("Reshape", x, [0, stack.heads, -1, stack.head_dim])

    def residual(self, x: Value, name: str, branch: Callable[[Value], Value]) -> Value:
        first, g = self.architecture.norm_first, self.graph
        x = g.op("Add", x, g.cast(branch(self.norm(x, f"{name}.norm") if first else x), FLOAT))
        return x if first else self.norm(x, f"{name}.norm")

    def self_attention(self, x: Value, layer: int, mask: Value, cache: Cache | None = None) -> Value:
        name = f"{self.side}.{layer}.self"
        return self.residual(x, name, lambda x: self._merge(self.attend_to_self(x, f"{name}.qkv", mask, cache), name))

    def cross_attention(self, x: Value, layer: int, mask: Value, source: KeysValues) -> Value:
        name = f"{self.side}.{layer}.cross"

        def branch(x: Value) -> Value:
            return self._merge(self.attend(self.heads(self.linear(x, f"{name}.q"), 1)[0], source, mask), name)

        return self.residual(x, name, branch)

    def _merge(self, x: Value, name: str) -> Value:
        return self.linear(self.graph.op("Reshape", x, [-1, self.stack.heads * self.stack.head_dim]), f"{name}.out")

    def feed_forward(self, x: Value, layer: int) -> Value:
        g, name = self.graph, f"{self.side}.{layer}.ffn"

        def branch(x: Value) -> Value:
            # The gate's product can overflow too, so it is taken in the type of the layer that follows.
            wide, relu = self.compute_type(f"{name}.out"), self.architecture.activation == "relu"
            if self.architecture.gated:
                gate, x = (g.cast(part, wide) for part in self.linears(x, f"{name}.in", 2))
                return self.linear(g.op("Mul", self.activation(gate), x), f"{name}.out")
            x = g.cast(self.linear(x, f"{name}.in"), wide)
            return self.linear(x if relu else self.activation(x), f"{name}.out", rectify=relu)

        return self.residual(x, name, branch)

    def activation(self, x: Value) -> Value:
        g = self.graph
        match self.architecture.activation:
            case "relu":
                return g.op("Relu", x)
            case "silu":
                return g.op("Mul", x, g.op("Sigmoid", x))
            case kind:
                return g.op("Gelu", x, approximate="tanh" if kind == "gelu_tanh" else "none")

    def cache_dims(self, axis: str) -> list[int | str]:
        return ["batch", self.stack.heads, axis, self.stack.head_dim]

    def cache_input(self, name: str, axis: str) -> KeysValues:
        """The graph inputs `name.key` and `name.value`."""
        key, value = (
            self.graph.input(f"{name}.{part}", self.attention_type, self.cache_dims(axis)) for part in ("key", "value")
        )
        return key, value

    def cache_write(self, cache: Cache, block: KeysValues) -> KeysValues:
        """Write a block at each row's own position, and return the whole cache."""
        key, value = (
            self.graph.op("TensorScatter", old, new, cache.starts, axis=-2, mode="linear")
            for old, new in zip(cache.keys_values, block, strict=True)
        )
        self.cache_output(cache, (key, value))
        return key, value

    def cache_output(self, cache: Cache, written: Sequence[Value]) -> None:
        """The outputs that the runtime binds over the cache's inputs."""
        for old, new in zip(cache.keys_values, written, strict=True):
            self.graph.output(updated(str(old.name)), new, self.attention_type, self.cache_dims("capacity"))
