"""Muon (Jordan et al., 2024): updates each matrix along its orthogonalised momentum, which suits short runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.95
MIN_MATRIX_WIDTH = 16  # AdamW updates narrower matrices, such as a first layer or a classifier
ADAMW_UPDATE_RMS = 0.2  # matching AdamW's typical update size lets both use one learning rate


class Muon(torch.optim.AdamW):
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.grad is not None and weight.ndim > 1 and min(weight.shape[-2:]) >= MIN_MATRIX_WIDTH:
                        self._update_matrix(weight, weight.grad, group["lr"], group["weight_decay"])
                        weight.grad = None  # so that AdamW skips it
        super().step()
        return loss

    def _update_matrix(self, weight: Tensor, gradient: Tensor, learning_rate: float, weight_decay: float) -> None:
        state = self.state[weight]
        if not state:
            state |= {"step": torch.zeros(()), "momentum": torch.zeros_like(weight)}
        nesterov_update = gradient.lerp(state["momentum"].lerp_(gradient, 1 - MOMENTUM), MOMENTUM).flatten(0, -2)
        direction = (
            _compute_polar_factor(nesterov_update)
            if len(nesterov_update) >= nesterov_update.shape[1]
            else _compute_polar_factor(nesterov_update.T).T
        )
        weight.mul_(1 - learning_rate * weight_decay).sub_(
            direction.reshape_as(weight), alpha=learning_rate * ADAMW_UPDATE_RMS * max(nesterov_update.shape) ** 0.5
        )


def _compute_polar_factor(tall_matrix: Tensor) -> Tensor:
    """Return `tall_matrix` with every singular value set to 1, except those near zero."""
    eigenvalues, eigenvectors = torch.linalg.eigh(tall_matrix.T @ tall_matrix)
    out: Tensor = tall_matrix @ (
        eigenvectors * (eigenvalues.clamp(min=0) + 1e-5 * eigenvalues[-1] + 1e-30).rsqrt() @ eigenvectors.T
    )
    return out
