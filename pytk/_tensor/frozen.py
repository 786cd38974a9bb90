"""A quantised weight cannot be trained, and says so in the backward pass."""

from typing import Any

import torch

from pytk._tensor.dispatch import cannot_train


class RefuseTraining(torch.autograd.Function):
    """Ties an output to a weight that requires a gradient, so that a backward pass raises and names it."""

    @staticmethod
    def forward(ctx: Any, out: torch.Tensor, weight: torch.Tensor, name: str) -> torch.Tensor:
        ctx.name = name
        return out.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> None:
        raise RuntimeError(cannot_train(ctx.name))
