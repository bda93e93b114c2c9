"""A Transformer's layers as kernel calls: 8 calls for a decoder layer, and 5 for an encoder layer."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from seqdraft.engines.base import Tensor
from seqdraft.engines.fused import calls
from seqdraft.engines.fused.calls import Buffer, Call, Norm, Operand, Weight
from seqdraft.engines.fused.network import NetworkSpec

FLOAT = np.dtype(np.float32)
GATE_HEADROOM = 2.0**6  # gated activations that could overflow fp16 are stored divided by this factor


class PlanBuilder:
    """Lists the calls of one stack over one block of tokens.

    A norm is fused into the next linear layer as its input wherever possible. So in a post-norm stack, the norm after
    each sublayer stays pending until the next sublayer starts.
    """

    def __init__(
        self,
        network: NetworkSpec,
        side: str,
        tokens: Tensor,
        positions: Tensor | None = None,
        ancestry: calls.Ancestry | None = None,
    ) -> None:
        """`side` is encoder or decoder. `tokens` and `positions` are [batch, length]."""
        self.network, self.side = network, side
        self.architecture = architecture = network.architecture
        self.stack = architecture.encoder if side == "encoder" else architecture.decoder
        self.batch, self.length = tokens.shape
        self.count, self.attention_width = self.batch * self.length, self.stack.heads * self.stack.head_dim
        self.hidden = self._residual = self.buffer("hidden states", architecture.width, FLOAT)
        self._queries = self.buffer("queries", self.attention_width)
        self._attended = self.buffer("attended", self.attention_width)
        embed = calls.Embed(
            tokens=tokens,
            positions=positions,
            ancestry=ancestry,
            table=Weight(f"{side}.embedding", network.dtype),
            position_table=self.weight(f"{side}.positions"),
            last_position=(architecture.max_positions or 1) - 1,
            scale=(side == "encoder" and architecture.encoder_embedding_scale) or architecture.embedding_scale,
            width=architecture.width,
            result=self.hidden,
        )
        self.calls: list[Call] = [embed]
        self._pending = f"{side}.embedding_norm" if f"{side}.embedding_norm.weight" in network.weights else None
        if architecture.norm_first:
            self._apply_pending()

    def buffer(self, name: str, width: int, dtype: np.dtype | None = None) -> Buffer:
        """-> [tokens, width]"""
        return Buffer(name, self.count * width, dtype or self.network.dtype)

    def weight(self, name: str, dtype: np.dtype = FLOAT) -> Weight | None:
        return Weight(name, dtype) if name in self.network.weights else None

    def norm(self, name: str | None, **fields: Any) -> Norm:
        """A norm of the hidden states, unless `fields` name another input. With no `name`, it is the identity."""
        defaults: dict[str, Any] = {"input": self.hidden, "count": self.count, "width": self.architecture.width}
        if name:
            defaults |= {"weight": self.weight(f"{name}.weight"), "bias": self.weight(f"{name}.bias")}
            defaults |= {"subtract_mean": self.architecture.norm == "layer", "epsilon": self.architecture.epsilon}
        return Norm(**defaults | fields)

    def last_norm(self, **fields: Any) -> Norm:
        """The norm that gives the stack's output."""
        if f"{self.side}.final_norm.weight" not in self.network.weights:
            return self.norm(self._pending, **fields)
        self._apply_pending()
        return self.norm(f"{self.side}.final_norm", **fields)

    def linear(self, x: Buffer | Norm, name: str, epilogue: Any, **fields: Any) -> None:
        rows, inputs = self.network.weights.shape(f"{name}.weight")
        call = calls.Linear(
            input=x,
            weight=Weight(f"{name}.weight", self.network.dtype),
            bias=fields.pop("bias", self.weight(f"{name}.bias")),
            count=x.count if isinstance(x, Norm) else self.count,
            length=self.length,
            inputs=inputs,
            outputs=rows // 2 if epilogue == "gate" else rows,
            epilogue=epilogue,
            activation=self.architecture.activation,
            **fields,
        )
        self.calls.append(call)

    def convolutional_stem(self, features: Tensor) -> None:
        """Start from `features` [batch, frames, mels], in place of the tokens' embeddings."""
        width, (_, frames, mels) = self.architecture.width, features.shape

        def convolve(name: str, **fields: Any) -> Call:
            weights = Weight(f"encoder.{name}.weight", FLOAT), self.weight(f"encoder.{name}.bias")
            return calls.Convolve(weight=weights[0], bias=weights[1], frames=frames, outputs=width, **fields)

        inner, table = self.buffer("inner", 2 * width, FLOAT), self.weight("encoder.positions")
        self.calls[:1] = [
            convolve("conv1", input=features, channels=mels, stride=1, position_table=None, result=inner),
            convolve("conv2", input=inner, channels=width, stride=2, position_table=table, result=self.hidden),
        ]

    def encoder_attention(self, layer: int, lengths: Tensor | None) -> None:
        own = [self.buffer(name, self.attention_width) for name in ("keys", "values")]
        shared = self._project_self(layer, own, self.length, None)
        self._attend(f"{self.side}.{layer}.self", calls.EncoderAttention(**shared, counts=lengths))

    def self_attention(self, layer: int, cache: Sequence[Tensor], starts: Tensor, mask: calls.AttentionMask) -> None:
        shared = self._project_self(layer, cache, cache[0].shape[2], starts)
        ahead = self.network.drafter.block if self.network.drafter else 0
        call = calls.SelfAttention(
            **shared, attention_mask=mask.values, places=mask.keys, ahead=ahead, longest=self.network.longest
        )
        self._attend(f"{self.side}.{layer}.self", call)

    def cross_attention(self, layer: int, cache: Sequence[Tensor], lengths: Tensor, **scales: Any) -> None:
        name = f"{self.side}.{layer}.cross"
        self.linear(self._branch_input(name), f"{name}.q", "split", result=self._queries)
        self._attend(name, calls.CrossAttention(**self._attention(cache, cache[0].shape[2]), counts=lengths, **scales))

    def feed_forward(self, layer: int) -> None:
        name, architecture = f"{self.side}.{layer}.ffn", self.architecture
        inner = self.buffer("inner", self.network.weights.shape(f"{name}.out.weight")[1])
        overflows = architecture.gated and architecture.wide_activations and self.network.dtype == np.float16
        headroom, epilogue = GATE_HEADROOM if overflows else 1.0, "gate" if architecture.gated else "activate"
        self.linear(self._branch_input(name), f"{name}.in", epilogue, result=inner, scale=1 / headroom)
        sums = {"result": self.hidden, "residual": self._residual, "scale": headroom}
        self.linear(
            inner, f"{name}.out", "add", after_relu=epilogue == "activate" and architecture.activation == "relu", **sums
        )

    def _apply_pending(self) -> None:
        if self._pending:
            self.calls.append(self.norm(self._pending, fp32_output=self.hidden))
        self._pending = None

    def _branch_input(self, name: str) -> Norm:
        if self.architecture.norm_first:
            return self.norm(f"{name}.norm")
        earlier, self._pending = self._pending, f"{name}.norm"
        self._residual = self.buffer("normalised", self.architecture.width, FLOAT) if earlier else self.hidden
        return self.norm(earlier, fp32_output=self._residual if earlier else None)

    def _project_self(
        self, layer: int, cache: Sequence[Operand], capacity: int, starts: Tensor | None
    ) -> dict[str, Any]:
        """-> the fields of the attention that follows"""
        name = f"{self.side}.{layer}.self"
        places: dict[str, Any] = {"keys": cache[0], "values": cache[1], "capacity": capacity}
        places |= {"key_width": self.attention_width, "head_dim": self.stack.head_dim}
        self.linear(self._branch_input(name), f"{name}.qkv", "split", result=self._queries, starts=starts, **places)
        bias = self.weight(f"{self.side}.{layer}.position_bias") or self.weight(f"{self.side}.position_bias")
        reach = self.network.weights.shape(bias.name)[1] // 2 if bias else 0
        return self._attention(cache, capacity) | {"bias": bias, "reach": reach}

    def _attention(self, cache: Sequence[Operand], capacity: int) -> dict[str, Any]:
        architecture, stack = self.architecture, self.stack
        scale = architecture.attention_scale or (1 / math.sqrt(stack.head_dim) if architecture.scale_attention else 1.0)
        operands = {"queries": self._queries, "keys": cache[0], "values": cache[1], "result": self._attended}
        sizes = {"batch": self.batch, "length": self.length, "heads": stack.heads, "head_dim": stack.head_dim}
        return operands | sizes | {"capacity": capacity, "scale": scale}

    def _attend(self, name: str, call: Call) -> None:
        self.calls.append(call)
        self.linear(self._attended, f"{name}.out", "add", result=self.hidden, residual=self._residual)
