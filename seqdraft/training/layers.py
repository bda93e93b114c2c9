"""The layers of export/graphs/layers.py in torch, with its weight names. Activations are [batch, length, width]."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from seqdraft.bundle.manifest import Architecture, Stack


@dataclass(frozen=True)
class TorchLayers:
    weights: Mapping[str, Tensor]
    architecture: Architecture
    stack: Stack
    side: str

    def linear(self, x: Tensor, name: str) -> Tensor:
        return functional.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def norm(self, x: Tensor, name: str) -> Tensor:
        if (scale := self.weights.get(f"{name}.weight")) is None:
            return x
        if self.architecture.norm == "rms":
            return functional.rms_norm(x, scale.shape, scale, self.architecture.epsilon)
        return functional.layer_norm(x, scale.shape, scale, self.weights[f"{name}.bias"], self.architecture.epsilon)

    def placed(self, x: Tensor, positions: Tensor) -> Tensor:
        """Add the position table, if there is one, to embedded tokens."""
        if most := self.architecture.max_positions:
            x = x + functional.embedding(positions.clamp(max=most - 1), self.weights[f"{self.side}.positions"])
        return self.norm(x, f"{self.side}.embedding_norm")

    def mask(self, visible: Tensor, positions: Tensor, layer: int = 0) -> Tensor:
        """Booleans [batch or 1, length, length] -> an additive mask [batch or 1, 1 or heads, length, length]."""
        mask = torch.where(visible, 0.0, -1e30)[:, None]
        bias = self.weights.get(f"{self.side}.{layer}.position_bias", self.weights.get(f"{self.side}.position_bias"))
        if bias is None:
            return mask
        reach = bias.shape[1] // 2
        offsets = (positions[:, None, :] - positions[:, :, None]).clamp(-reach, reach) + reach
        return mask + bias.index_select(1, offsets.flatten()).unflatten(1, offsets.shape).transpose(0, 1)

    def heads(self, x: Tensor, count: int) -> tuple[Tensor, ...]:
        """Cut `count` fused projections into [batch, heads, length, head_dim] each."""
        return x.unflatten(2, (count, self.stack.heads, -1)).permute(2, 0, 3, 1, 4).unbind()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, name: str) -> Tensor:
        scale = self.stack.head_dim**-0.5 if self.architecture.scale_attention else 1.0
        x = torch.softmax(torch.add(mask, query @ key.mT, alpha=scale), -1) @ value
        return self.linear(x.transpose(1, 2).flatten(2), f"{name}.out")

    def residual(self, x: Tensor, name: str, branch: Callable[[Tensor], Tensor]) -> Tensor:
        if self.architecture.norm_first:
            return x + branch(self.norm(x, f"{name}.norm"))
        return self.norm(x + branch(x), f"{name}.norm")

    def self_attention(self, x: Tensor, layer: int, mask: Tensor) -> Tensor:
        name = f"{self.side}.{layer}.self"

        def branch(x: Tensor) -> Tensor:
            query, key, value = self.heads(self.linear(x, f"{name}.qkv"), 3)
            return self.attend(query, key, value, mask, name)

        return self.residual(x, name, branch)

    def cross_attention(self, x: Tensor, layer: int, mask: Tensor, projected: Tensor) -> Tensor:
        """`projected` is the source after this layer's `cross.kv`."""
        name, (key, value) = f"{self.side}.{layer}.cross", self.heads(projected, 2)
        return self.residual(
            x, name, lambda x: self.attend(self.heads(self.linear(x, f"{name}.q"), 1)[0], key, value, mask, name)
        )

    def feed_forward(self, x: Tensor, layer: int) -> Tensor:
        name = f"{self.side}.{layer}.ffn"
        return self.residual(x, name, lambda x: self.linear(self.activate(self.linear(x, f"{name}.in")), f"{name}.out"))

    def activate(self, x: Tensor) -> Tensor:
        """The activation, with its gate where the architecture has one."""
        x, *gated = x.chunk(2 if self.architecture.gated else 1, -1)
        match self.architecture.activation:
            case "relu":
                x = functional.relu(x)
            case "silu":
                x = functional.silu(x)
            case kind:
                x = functional.gelu(x, approximate="tanh" if kind == "gelu_tanh" else "none")
        return x * gated[0] if gated else x

    def encode(self, source: Tensor, inside: Tensor) -> Tensor:
        """This stack as an encoder of ids [batch, source], of which those `inside` are not padding."""
        positions = torch.arange(source.shape[1], device=source.device)[None]
        x = self.placed(self.weights[f"{self.side}.embedding"][source] * self.architecture.embedding_scale, positions)
        for layer in range(self.stack.layers):
            x = self.feed_forward(self.self_attention(x, layer, self.mask(inside[:, None], positions, layer)), layer)
        return self.norm(x, f"{self.side}.final_norm")
