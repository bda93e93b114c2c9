"""The lowering for ONNX Runtime's CPU provider: quantised products, and blocks without padding."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from seqdraft.export.graphs.builder import INT, INT32, Value
from seqdraft.export.graphs.cpu.products import block_product, int8_product
from seqdraft.export.graphs.layers import Cache, KeysValues, Layers


class CpuLayers(Layers):
    @cached_property
    def quantised(self) -> bool:
        """Whether this is an int8 bundle's own model, whose logits must not depend on the block."""
        return f"{self.side}.0.self.qkv.scale" in self.graph.weights

    @cached_property
    def _made(self) -> dict[object, Value]:
        """Indices and masks that every layer uses."""
        return {}

    def linear(self, x: Value, name: str, *, relu: bool = False) -> Value:
        g = self.graph
        if f"{name}.scales" in g.weights:
            x = block_product(g, g.op("Relu", x) if relu else x, name)
        # The int8 product applies ReLU by quantising with a zero point of 0, which gains a bit.
        elif f"{name}.scale" in g.weights:
            x = int8_product(g, x, name, self.tokens, relu=relu, head=name == "head")
        else:
            return super().linear(x, name, relu=relu)
        return g.op("Add", x, g.weight(f"{name}.bias")) if f"{name}.bias" in g.weights else x

    def linear_by_token(self, x: Value, name: str) -> Value:
        """A graph's output that is only reshaped gets copied, so the input is reshaped instead."""
        g = self.graph
        if not self._is_float(name):
            return super().linear_by_token(x, name)
        weight, *bias = g.parameters(name)
        x = g.op("com.microsoft.FusedMatMul", g.op("Reshape", x, g.shape(self.tokens, 2, -1)), weight, transB=1)
        return g.op("Add", x, *bias) if bias else x

    def linears(self, x: Value, name: str, count: int) -> Sequence[Value]:
        """Several float products take less time than one whose result is then copied apart."""
        g = self.graph
        if not self._is_float(name):
            return super().linears(x, name, count)
        stored = [weight for weight in (f"{name}.weight", f"{name}.bias") if weight in g.weights]
        parts = [[g.weight_part(weight, index, count) for weight in stored] for index in range(count)]
        return [g.op("Gemm", x, *part, transB=1) for part in parts]

    def source_heads(self, memory: Value, layer: int) -> KeysValues:
        if not self._is_float(name := f"{self.side}.{layer}.cross.kv"):
            return super().source_heads(memory, layer)
        return [self.heads(part, [self.kv_heads])[0] for part in self.linears(memory, name, 2)]

    def attend_to_self(self, x: Value, name: str, mask: Value, cache: Cache | None) -> Value:
        g, heads, architecture = self.graph, self.stack.heads, self.architecture
        if cache or self.kv_heads != heads or architecture.rope_theta or architecture.attention_cap:
            return super().attend_to_self(x, name, mask, cache)
        inner = heads * self.stack.head_dim  # the kernel can read the heads where they lie
        parts = [g.op("Reshape", part, g.shape(self.tokens, 2, inner)) for part in self.linears(x, name, 3)]
        x = g.op("Attention", *parts, mask, scale=self.attention_scale, q_num_heads=heads, kv_num_heads=heads)
        return g.op("Reshape", x, [-1, inner])

    def attend(self, query: Value, keys_values: KeysValues, mask: Value) -> Value:
        """In int8, every query is a head of its own, sharing its real head's keys.

        The CPU rounds differently for one query than for several, and quantising would magnify that.
        This way a token's scores are the same, bit for bit, in a block of any size.
        """
        g, stack = self.graph, self.stack
        if self.quantised:
            if mask not in self._made:
                shape = g.op("Concat", [0, -1, 1], g.op("Shape", mask, start=3), axis=0)
                self._made[mask] = g.op("Reshape", g.op("Expand", mask, [1, stack.heads, 1, 1]), shape)
            query, mask = g.op("Reshape", query, [0, -1, 1, stack.head_dim]), self._made[mask]
        cap = self.architecture.attention_cap or 0.0
        return self.merged(g.op("Attention", query, *keys_values, mask, scale=self.attention_scale, softcap=cap))

    def merged(self, x: Value) -> Value:
        single = [0, self.stack.heads, -1, self.stack.head_dim]
        return super().merged(self.graph.op("Reshape", x, single) if self.quantised else x)

    def _is_float(self, name: str) -> bool:
        return f"{name}.scale" not in self.graph.weights and f"{name}.scales" not in self.graph.weights


class PackedLayers(CpuLayers):
    """A decoder whose `tokens` are [1, nodes]: all rows' tokens end to end, so that no row pays for padding.

    Only attention sees the tokens padded. The gathers that pad and unpad them take the place of its transposes.
    """

    @cached_property
    def grid(self) -> Value:
        """The node at each padded place."""
        return self.graph.input("spread", INT, ["batch", "block"])

    @cached_property
    def _places(self) -> Value:
        """The padded place of each node, counted across rows."""
        return self.graph.input("places", INT, ["nodes"])

    @cached_property
    def _counts(self) -> Value:
        return self.graph.input("counts", INT32, ["batch"])

    def heads(self, x: Value, counts: Sequence[int]) -> Sequence[Value]:
        g, total, parts = self.graph, sum(counts), []
        x = g.op("Reshape", x, [-1, self.stack.head_dim])
        for end, count in zip(np.cumsum(counts).tolist(), counts, strict=True):
            if (key := (total, end, count)) not in self._made:
                firsts = g.op("Mul", g.op("Unsqueeze", self.grid, [1]), total)
                self._made[key] = g.op("Add", firsts, np.arange(end - count, end)[:, None])
            parts.append(g.op("Gather", x, self._made[key]))
        return parts

    def merged(self, x: Value) -> Value:
        g, heads, dim = self.graph, self.stack.heads, self.stack.head_dim
        if "merged" not in self._made:
            block, places = g.op("Shape", self.grid, start=1), g.op("Unsqueeze", self._places, [1])
            firsts = g.op("Add", places, g.op("Mul", g.op("Div", places, block), g.op("Mul", block, heads - 1)))
            self._made["merged"] = g.op("Add", firsts, g.op("Mul", block, np.arange(heads)))
        return g.op("Reshape", g.op("Gather", g.op("Reshape", x, [-1, dim]), self._made["merged"]), [-1, heads * dim])

    def attend_to_self(self, x: Value, name: str, mask: Value, cache: Cache | None) -> Value:
        """In float, one fused operator writes the KV cache, and reads only the filled part of each row."""
        g, stack = self.graph, self.stack
        if cache is None or self.quantised or stack.head_dim % 8 or self.architecture.attention_cap:
            return super().attend_to_self(x, name, mask, cache)
        if "last" not in self._made:
            self._made["last"] = g.op("Add", g.convert(g.op("Sub", cache.starts, 1), INT32), self._counts)
            self._made["keys"] = g.convert(g.op("Shape", cache.keys_values[0], start=2, end=3), INT32)
        padded = self.padded(self.projected(x, name))
        operands = [padded, None, None, *cache.keys_values, self._made["last"], self._made["keys"]]
        operands += [*[None] * 3, mask, *[None] * 5, self._counts]
        sizes = {"num_heads": stack.heads, "kv_num_heads": self.kv_heads, "scale": self.attention_scale}
        x, *written = g.ops("com.microsoft.GroupQueryAttention", 3, *operands, **sizes)
        self.cache_output(cache, written)
        return self.packed(x)

    def padded(self, x: Value) -> Value:
        """[nodes, width] -> [batch, block, width]"""
        return self.graph.op("Gather", x, self.grid)

    def packed(self, x: Value) -> Value:
        """[batch, block, heads * head_dim] -> [nodes, heads * head_dim]"""
        g = self.graph
        return g.op("Gather", g.op("Reshape", x, [-1, self.stack.heads * self.stack.head_dim]), self._places)
