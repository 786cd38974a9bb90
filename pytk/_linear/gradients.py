"""A layer's product where autograd may record it."""

from typing import Any

import torch

from pytk._formats import Parts
from pytk._linear.product import Product
from pytk._linear.steps import multiply
from pytk._ops.call import Scale
from pytk._ops.checks import needs_gradient
from pytk._tensor.store import values_of_parts


class _WithGradients(torch.autograd.Function):
    """The gradient passes straight through the rounding of x."""

    @staticmethod
    def forward(
        dtype: torch.dtype, x: torch.Tensor, x_scale: Scale, bias: Any, key: str | None, n: int, *parts: Any
    ) -> torch.Tensor:
        return multiply(Product(x, x_scale, bias, key, n, Parts(*parts)), dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        _, x, _, _, ctx.key, n, *parts = inputs
        ctx.shape, ctx.x_dtype = (n, x.shape[-1]), x.dtype
        ctx.save_for_backward(x if parts[0].requires_grad else None, *parts)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, *parts), (n, k) = ctx.saved_tensors, ctx.shape
        rows = gradient.reshape(gradient.shape[:-1].numel(), n)
        of_x = of_bias = of_w = None
        if ctx.needs_input_grad[1]:
            w = parts[0] if ctx.key is None else values_of_parts(Parts(*parts), ctx.key, (n, k), ctx.x_dtype)
            of_x = gradient.to(ctx.x_dtype) @ w
        if ctx.needs_input_grad[3]:
            of_bias = rows.sum(0, dtype=torch.float32)
        if x is not None:
            of_w = rows.to(x.dtype).T @ x.reshape(rows.shape[0], k)
        return None, of_x, None, of_bias, None, None, of_w, *[None] * (len(parts) - 1)


def run_product(product: Product, dtype: torch.dtype) -> torch.Tensor:
    # A quantised x has no gradient, and the GEMM's own backward pass says so.
    is_refused = product.x_scale is not None and needs_gradient(product.x, product.x_scale)
    if is_refused or not needs_gradient(product.x, product.bias, product.parts.data):
        return multiply(product, dtype)
    return _WithGradients.apply(dtype, *product[:5], *product.parts)
