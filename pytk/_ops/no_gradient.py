"""Lets a forward pass run on tensors that require gradients, and makes the backward pass raise."""

from typing import Any

import torch
from torch.autograd import forward_ad


# An op rather than a plain `raise`: torch.compile traces the backward pass even if it never runs.
@torch.library.custom_op("pytk::no_gradient", mutates_args=())
def _no_gradient(gradient: torch.Tensor, shape: list[int], dtype: torch.dtype, name: str) -> torch.Tensor:
    raise RuntimeError(f"{name} has no gradient. Detach its inputs, or call it under torch.no_grad().")


@_no_gradient.register_fake
def _(gradient: torch.Tensor, shape: list[int], dtype: torch.dtype, name: str) -> torch.Tensor:
    return gradient.new_empty(shape, dtype=dtype)


def refuse_backward(op: torch.library.CustomOpDef, name: str) -> None:
    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.inputs = [(list(i.shape), i.dtype) if isinstance(i, torch.Tensor) else None for i in inputs]

    def backward(ctx: Any, gradient: torch.Tensor, *others: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return tuple(
            _no_gradient(gradient, *described, name) if needed else None
            for described, needed in zip(ctx.inputs, ctx.needs_input_grad, strict=False)
        )

    op.register_autograd(backward, setup_context=remember)


def refuse_tangents(tensors: list[torch.Tensor], name: str) -> None:
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise RuntimeError(f"{name} has no gradient, in forward mode either. Detach its inputs.")
