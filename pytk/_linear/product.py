"""`x @ w.T + bias` and its gradients. It takes a weight's inner tensors, so no subclass is dispatched."""

from typing import Any, NamedTuple

import torch

from pytk._formats import VARIANTS, Parts
from pytk._ops.call import Call, Scale
from pytk._ops.checks import needs_gradient
from pytk._ops.gemm import run_call
from pytk._tensor import QuantizedTensor
from pytk._tensor.store import values_of_parts


class Product(NamedTuple):
    x: torch.Tensor
    x_scale: Scale  # None for an x in floats
    bias: torch.Tensor | None
    key: str | None  # of the weight's format. Plain values have none, and are `parts.data` alone.
    n: int
    parts: Parts

    def keywords(self) -> Call:
        if self.key is None:
            return {"x": self.x, "w": self.parts.data, "bias": self.bias}
        return VARIANTS[self.key].keywords(self.x, self.x_scale, self.parts, self.n) | {"bias": self.bias}

    def run(self, dtype: torch.dtype) -> torch.Tensor:
        # The GEMM's own backward pass raises, as it should for codes that require a gradient.
        is_refused = self.x_scale is not None and needs_gradient(self.x, self.x_scale)
        if is_refused or not needs_gradient(self.x, self.bias, self.parts.data):
            return run_call(self.keywords() | {"out_dtype": dtype})
        return _WithGradients.apply(dtype, *self[:5], *self.parts)


class _WithGradients(torch.autograd.Function):
    """The gradient passes straight through the rounding of x."""

    @staticmethod
    def forward(
        dtype: torch.dtype, x: torch.Tensor, x_scale: Scale, bias: Any, key: str | None, n: int, *parts: Any
    ) -> torch.Tensor:
        return run_call(Product(x, x_scale, bias, key, n, Parts(*parts)).keywords() | {"out_dtype": dtype})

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


def layer_product(rows: torch.Tensor, weight: QuantizedTensor, bias: torch.Tensor | None) -> torch.Tensor:
    """For a whole weight and arguments that the layer has checked."""
    format, n, parts = weight._store.format, weight._store.shape[0], weight._stored_parts()
    if torch.is_grad_enabled() and (rows.requires_grad or (bias is not None and bias.requires_grad)):
        return _WithGradients.apply(rows.dtype, rows, None, bias, format.key, n, *parts)
    return format.multiply(rows, parts, bias, n)
