"""The lowering for ONNX Runtime's CUDA provider, which fuses little for itself, so a step costs its kernels.

Heads stay side by side, which needs no transposes. The residual stream is still float32. Every operator here
also has a CPU kernel, which is how the tests check the values, and none needs cuDNN.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import onnx_ir as ir

from seqdraft.export.graphs.builder import FLOAT, INT, Dims, Value
from seqdraft.export.graphs.layers import KeysValues, Layers

# A feed-forward layer whose values exceed fp16's range still runs in fp16 on tensor cores, scaled down by these
# factors. Scaling by a power of two loses no precision.
HEADROOM = 2.0**8  # for the layer's output
GATE_HEADROOM = 2.0**6  # for a gate's product


class CudaLayers(Layers):
    @cached_property
    def _wide(self) -> bool:
        name = f"{self.side}.0.ffn"
        narrower = self.compute_type(f"{name}.out") != self.attention_type
        return narrower and self._mixed and f"{name}.post_norm.weight" not in self.graph.weights

    @cached_property
    def _mixed(self) -> bool:
        """Whether norms can write half precision, and the residual can add it, with no casts between."""
        half = self.attention_type == ir.DataType.FLOAT16  # the provider has no such norm for bf16
        return half and self.architecture.norm == "rms" and self.architecture.norm_first

    @cached_property
    def _sums(self) -> dict[Value, Sequence[Value | None]]:
        """Maps the residual after a branch to the residual before, the branch and its bias, for a fused norm."""
        return {}

    @cached_property
    def _added(self) -> dict[Value, Value]:
        """Maps the residual after a branch to the same sum as a fused add-and-norm gave it."""
        return {}

    def heads(self, x: Value, counts: Sequence[int]) -> Sequence[Value]:
        """-> [batch, 1, length, heads * head_dim] each"""
        g, sizes = self.graph, [count * self.stack.head_dim for count in counts]
        x = g.op("Unsqueeze", g.op("Reshape", x, g.shape(self.tokens, 2, sum(sizes))), [1])
        return g.split(x, sizes, axis=3)

    def cache_dims(self, axis: str) -> Dims:
        return ["batch", 1, axis, self.kv_heads * self.stack.head_dim]

    def padding_mask(self, keys: Value, lengths: Value) -> Value:
        """Given lengths and no mask, the provider uses flash attention and reads each row only up to its length."""
        return lengths

    def attend(self, query: Value, keys_values: KeysValues, mask: Value) -> Value:
        g, stack = self.graph, self.stack
        operands = [g.op("Squeeze", operand, [1]) for operand in (query, *keys_values)]
        hiding = [None, None, None, mask] if mask.dtype == INT else [mask]
        sizes = {"q_num_heads": stack.heads, "kv_num_heads": self.kv_heads}
        cap = self.architecture.attention_cap or 0.0
        x = g.op("Attention", *operands, *hiding, scale=self.attention_scale, softcap=cap, **sizes)
        return g.op("Reshape", x, [-1, stack.heads * stack.head_dim])

    def norm(self, x: Value, name: str) -> Value:
        g = self.graph
        if x not in self._sums or f"{name}.weight" not in g.weights:
            return super().norm(x, name)
        (*terms, bias), layer = self._sums[x], self.architecture.norm == "layer"
        kind = "com.microsoft.SkipLayerNormalization" if layer else "com.microsoft.SkipSimplifiedLayerNormalization"
        operands = [*terms, *g.parameters(name), *[bias] * (bias is not None)]
        result = g.ops(kind, 4, *operands, epsilon=self.architecture.epsilon)
        self._added[x] = result[3]
        return result[0]

    def residual(self, x: Value, name: str, branch: Callable[[Value], Value], *, relu: bool = False) -> Value:
        g, first, half = self.graph, self.architecture.norm_first, self.attention_type
        if f"{name}.post_norm.weight" in g.weights:
            return super().residual(x, name, branch, relu=relu)
        weight, *bias = g.parameters(f"{name}.out")
        if self._mixed and not bias:
            inner = branch(self._half_norm(x, f"{name}.norm"))
            gated = self.architecture.gated and name.endswith("ffn")
            alpha = (GATE_HEADROOM if gated else 1) / HEADROOM if self._wide else 1.0
            inner = g.op("Relu", inner) if relu else inner
            return self._add_half(x, g.op("Gemm", inner, g.cast(weight, half), alpha=alpha, transB=1))
        inner = g.cast(branch(self.norm(x, f"{name}.norm") if first else x), self.compute_type(f"{name}.out"))
        result = g.cast(g.op("Gemm", g.op("Relu", inner) if relu else inner, weight, transB=1), FLOAT)
        x, shift = self._added.get(x, x), g.cast(bias[0], FLOAT) if bias else None
        # This node is dropped if a fused norm does the addition.
        total = g.op("Add", x, g.op("Add", result, shift) if shift is not None else result)
        self._sums[total] = (x, result, shift)
        return total if first else self.norm(total, f"{name}.norm")

    def feed_forward_inner(self, x: Value, name: str, *, activate: bool) -> Value:
        g, inner = self.graph, f"{name}.in"
        biased = f"{inner}.bias" in g.weights
        if self.architecture.activation == "gelu" and biased and not self.architecture.gated:
            weight, bias = g.parameters(inner)
            x = g.op("Gemm", g.cast(x, self.compute_type(inner)), weight, transB=1)
            return g.op("com.microsoft.BiasGelu", x, bias)
        if not self._wide:
            return super().feed_forward_inner(x, name, activate=activate)
        if not self.architecture.gated:
            return self.activation(self.linear(x, inner)) if activate else self.linear(x, inner)
        gate, value = (g.weight_part(f"{inner}.weight", index, 2) for index in range(2))
        gated = self.activation(g.op("Gemm", x, gate, transB=1))
        return g.op("Mul", gated, g.op("Gemm", x, value, alpha=1 / GATE_HEADROOM, transB=1))

    def _half_norm(self, x: Value, name: str) -> Value:
        g, half = self.graph, self.attention_type
        scale = g.cast(g.weight(f"{name}.weight"), half)
        x = g.op("SimplifiedLayerNormalization", x, scale, axis=-1, epsilon=self.architecture.epsilon)
        x.dtype = half
        return x

    def _add_half(self, x: Value, branch: Value) -> Value:
        """Widen, scale and add in one kernel: this operator gives `residual + gate * value`, for a gate of any type."""
        g = self.graph
        gains = g.filled(self.tokens, HEADROOM if self._wide else 1.0, FLOAT, self.width)
        residual, gate = (g.op("Unsqueeze", operand, [1]) for operand in (x, branch))
        return g.op("Squeeze", g.op("com.microsoft.HyperConnectionPostMix", residual, gains, gate), [1])
