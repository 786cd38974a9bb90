"""A layer's product and its gradients. It takes the weight's inner tensors, so no subclass is dispatched."""

from typing import Any

import torch

from pytk._formats import FORMATS, Parts
from pytk._tensor import QuantizedTensor


class _Multiply(torch.autograd.Function):
    """The gradient passes straight through the rounding of x."""

    @staticmethod
    def forward(x: torch.Tensor, bias: torch.Tensor | None, scheme: str, n: int, *parts: Any) -> torch.Tensor:
        return FORMATS[scheme].multiply(x, Parts(*parts), bias, n)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.scheme, ctx.shape = inputs[2], (inputs[3], inputs[0].shape[-1])
        ctx.save_for_backward(*inputs[4:])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        of_x = of_bias = None
        if ctx.needs_input_grad[0]:
            of_x = gradient @ torch.ops.pytk.weight_values(
                *ctx.saved_tensors, ctx.scheme, ctx.shape, gradient.dtype
            )
        if ctx.needs_input_grad[1]:
            of_bias = gradient.sum(0, dtype=torch.float32)
        return of_x, of_bias, None, None, None, None, None


def multiply(rows: torch.Tensor, weight: QuantizedTensor, bias: torch.Tensor | None) -> torch.Tensor:
    format, n = weight._store.format, weight._store.shape[0]
    # torch.export follows inner tensors only through the attributes that the subclass declares.
    parts = (
        Parts(weight._data, weight._scale, weight._global_scale)
        if torch.compiler.is_compiling()
        else weight._store.parts
    )
    if torch.is_grad_enabled() and (rows.requires_grad or (bias is not None and bias.requires_grad)):
        return _Multiply.apply(rows, bias, format.scheme, n, *parts)
    return format.multiply(rows, parts, bias, n)
