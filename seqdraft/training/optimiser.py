"""Muon for a drafter's matrices and Adam for the rest: it reaches a given loss in far fewer steps than Adam alone.

torch's own Muon always multiplies in bfloat16, which most CPUs have to emulate.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

MATRIX_RATE = 0.015
MATRIX_DECAY = 0.1
MOMENTUM = 0.9
BAND = 256
TABLE_RATE = 0.01
PRETRAINED_RATE = 2e-4
PRETRAINED = ("encoder.", "verifier.")

# Odd polynomials that, one after another, take every singular value from 0.01 to 1 to about 1.
POLYNOMIALS = ((4.08, -6.89, 2.93), (3.74, -5.59, 2.30), (3.18, -3.97, 1.52), (2.45, -2.42, 0.85))


class Optimiser:
    def __init__(self, weights: Mapping[str, Tensor], pretrained_rate: float = PRETRAINED_RATE) -> None:
        trained = {name: weight for name, weight in weights.items() if weight.requires_grad}
        pretrained = [trained.pop(name) for name in list(trained) if name.startswith(PRETRAINED)]
        self._matrices = [
            trained.pop(name) for name in list(trained) if name.endswith(".weight") and "norm" not in name
        ]
        self._all = [*pretrained, *self._matrices, *trained.values()]
        self._momenta = [torch.zeros_like(matrix) for matrix in self._matrices]
        groups = [
            {"params": list(trained.values()), "peak": TABLE_RATE},
            {"params": pretrained, "peak": pretrained_rate},
        ]
        self._adam = torch.optim.Adam(groups, betas=(0.9, 0.98), fused=True)

    @torch.no_grad()
    def step(self, progress: float) -> None:
        """Apply and clear the gradients. The rate rises briefly, holds, and falls to nothing as `progress` nears 1."""
        rate = max(0.0, min(0.1 + progress / 0.02, 1.0, (1 - progress) / 0.7))
        torch.nn.utils.clip_grad_norm_(self._all, 1.0)
        for group in self._adam.param_groups:
            group["lr"] = rate * group["peak"]
        self._adam.step()
        for matrix, momentum in zip(self._matrices, self._momenta, strict=True):
            if matrix.grad is not None:
                update = matrix.grad.lerp(momentum.lerp_(matrix.grad, 1 - MOMENTUM), MOMENTUM)
                # The cost grows with the shorter side, so a large matrix is taken a band of rows at a time.
                update = torch.cat(
                    [_orthogonalised(band) for band in update.split(BAND if min(update.shape) > BAND else len(update))]
                )
                scale = 1.0 if min(update.shape) > BAND else max(1, len(update) / update.shape[1]) ** 0.5
                matrix.mul_(1 - rate * MATRIX_RATE * MATRIX_DECAY).sub_(update, alpha=rate * MATRIX_RATE * scale)
        for weight in self._all:
            weight.grad = None

    def state(self) -> dict[str, Any]:
        return {"adam": self._adam.state_dict(), "momenta": self._momenta}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._adam.load_state_dict(state["adam"])
        for momentum, saved in zip(self._momenta, state["momenta"], strict=True):
            momentum.copy_(saved)


def _orthogonalised(matrix: Tensor) -> Tensor:
    """The matrix with its singular values moved to about 1, by Newton-Schulz iteration."""
    x = matrix.T if (tall := matrix.shape[0] > matrix.shape[1]) else matrix
    x = x / (x.norm() + 1e-12)
    for index, (a, b, c) in enumerate(POLYNOMIALS):
        gram = x @ x.T
        if not index:  # a tighter bound on the largest singular value, which saves an iteration
            bound = gram.norm() + 1e-12
            x, gram = x / bound.sqrt(), gram / bound
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if tall else x
