"""Transformer layers, written once for every family, precision and drafter.

Activations are [batch * length, width], so that each projection is one Gemm. A layer computes in the
type of its weights; the residual stream and the norms are always float32.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import onnx_ir as ir

from seqdraft.bundle import Architecture, Stack, updated
from seqdraft.export.builder import FLOAT, Builder, Value
from seqdraft.export.products import block_product, int8_product

KeysValues = tuple[Value, Value]  # each [batch, heads, length, head_dim]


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
    def quantised(self) -> bool:
        return f"{self.side}.0.self.qkv.scale" in self.graph.weights

    def compute_type(self, name: str) -> ir.DataType:
        """The float type that goes into and comes out of a linear layer."""
        stored = self.graph.weights[f"{name}.weight"].dtype
        return FLOAT if stored == ir.DataType.INT8 else stored

    def linear(self, x: Value, name: str, *, positive: bool = False) -> Value:
        """`positive` promises that `x` has no negative value, which leaves an int8 layer one more bit."""
        g = self.graph
        bias = [g.weight(f"{name}.bias")] if f"{name}.bias" in g.weights else []
        x = g.cast(x, self.compute_type(name))
        if f"{name}.scales" in g.weights:
            x = block_product(g, x, name)
        elif f"{name}.scale" in g.weights:
            x = int8_product(g, x, name, self.tokens, positive)
        else:
            return g.op("Gemm", x, g.weight(f"{name}.weight"), *bias, transB=1)
        return g.op("Add", x, *bias) if bias else x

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
        if offsets is not None and (name := f"{self.side}.position_bias") in g.weights:
            reach = g.weights[name].shape.numpy()[1] // 2
            index = g.op("Add", g.op("Min", g.op("Max", offsets, -reach), reach), reach)
            bias = g.op("Transpose", g.op("Gather", g.weight(name), index, axis=1), perm=[1, 0, 2, 3])
            mask = g.op("Add", mask, bias)
        mask.dtype = FLOAT
        return g.cast(mask, self.attention_type)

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

    def attend(self, query: Value, keys_values: KeysValues, mask: Value, name: str) -> Value:
        g, stack = self.graph, self.stack
        scale = stack.head_dim**-0.5 if self.architecture.scale_attention else 1.0
        if self.quantised and self.side == "decoder":
            x = self._attend_singly(query, keys_values, mask, scale)
        else:
            x = g.op("Attention", query, *keys_values, mask, scale=scale)
        x = g.op("Transpose", x, perm=[0, 2, 1, 3])
        return self.linear(g.op("Reshape", x, [-1, stack.heads * stack.head_dim]), f"{name}.out")

    def _attend_singly(self, query: Value, keys_values: KeysValues, mask: Value, scale: float) -> Value:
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
        x = g.op("Attention", single, *keys_values, self._spread[mask], scale=scale)
        return g.op("Reshape", x, [0, stack.heads, -1, stack.head_dim])

    def residual(self, x: Value, name: str, branch: Callable[[Value], Value]) -> Value:
        first, g = self.architecture.norm_first, self.graph
        x = g.op("Add", x, g.cast(branch(self.norm(x, f"{name}.norm") if first else x), FLOAT))
        return x if first else self.norm(x, f"{name}.norm")

    def self_attention(
        self, x: Value, layer: int, mask: Value, remember: Callable[[KeysValues], KeysValues] | None = None
    ) -> Value:
        """`remember` adds the block's keys and values to a cache and returns the whole of it."""
        name = f"{self.side}.{layer}.self"

        def branch(x: Value) -> Value:
            query, key, value = self.heads(self.linear(x, f"{name}.qkv"), 3)
            return self.attend(query, remember((key, value)) if remember else (key, value), mask, name)

        return self.residual(x, name, branch)

    def cross_attention(self, x: Value, layer: int, mask: Value, source: KeysValues) -> Value:
        name = f"{self.side}.{layer}.cross"

        def branch(x: Value) -> Value:
            return self.attend(self.heads(self.linear(x, f"{name}.q"), 1)[0], source, mask, name)

        return self.residual(x, name, branch)

    def feed_forward(self, x: Value, layer: int) -> Value:
        g, name = self.graph, f"{self.side}.{layer}.ffn"

        def branch(x: Value) -> Value:
            # The gate's product can overflow too, so it is taken in the type of the layer that follows.
            x = g.cast(self.linear(x, f"{name}.in"), self.compute_type(f"{name}.out"))
            if self.architecture.gated:
                gate, x = g.ops("Split", 2, x, axis=1, num_outputs=2)
                return self.linear(g.op("Mul", self.activation(gate), x), f"{name}.out")
            return self.linear(self.activation(x), f"{name}.out", positive=self.architecture.activation == "relu")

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

    def cache_write(self, caches: KeysValues, starts: Value, block: KeysValues) -> KeysValues:
        """Write a block at each row's own position. The results are outputs, bound over the inputs."""
        written = []
        for cache, new in zip(caches, block, strict=True):
            written.append(self.graph.op("TensorScatter", cache, new, starts, axis=-2, mode="linear"))
            self.graph.output(updated(str(cache.name)), written[-1], self.attention_type, self.cache_dims("capacity"))
        return written[0], written[1]
