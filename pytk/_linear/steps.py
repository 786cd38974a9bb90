"""A layer's steps with no gradients: one GEMM for several weights, an activation, a residual and quantising.

The binding takes them in one call where it can. Otherwise they run one at a time.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

import pytk._C as _C
from pytk._formats import VARIANTS, Parts
from pytk._formats.base import plain_launchable
from pytk._linear.product import Product
from pytk._moe.activations import KINDS, activate, is_gated
from pytk._ops.checks import scale_as_tensor
from pytk._ops.quantize import quantize
from pytk._ops.quantize_run import QUANTIZING, empty_results

# Values, or quantised values and their scales.
Result = Any


class Finish(NamedTuple):
    """What follows the GEMM."""

    dtype: torch.dtype  # of the result, before any quantising
    activation: str | None = None
    residual: torch.Tensor | None = None
    narrow: torch.dtype | None = None  # with the next, how the result is quantised
    granularity: str | None = None
    # Each step may round to `dtype`, as it would in separate layers.
    may_round: bool = False

    @property
    def is_idle(self) -> bool:
        return self.activation is None and self.residual is None and self.granularity is None

    @property
    def product_dtype(self) -> torch.dtype:
        is_rounded = self.may_round or (self.activation is None and self.residual is None)
        return self.dtype if is_rounded else torch.float32

    def options(self, out: torch.Tensor | None = None) -> tuple[Any, ...]:
        """The binding's arguments after x's scale."""
        kind, quantizing = KINDS[self.activation], QUANTIZING[self.granularity]
        return kind, self.residual, out, self.dtype, self.narrow, quantizing, self.may_round

    def apply(self, product: torch.Tensor) -> Result:
        if self.activation is not None:
            product = activate(product, self.activation, False)
        if self.residual is not None:
            product = product + self.residual
        result = product.to(self.dtype).contiguous()
        return result if self.narrow is None else quantize(result, self.narrow, self.granularity)


def _one_at_a_time(products: Sequence[Product], finish: Finish) -> Result:
    results = [product.gemm(finish.product_dtype) for product in products]
    return finish.apply(results[0] if len(results) == 1 else torch.cat(results, -1))


def binding_inputs(products: Sequence[Product]) -> tuple[Any, ...]:
    """The binding's arguments up to x's scale. The products have one x."""
    x, x_scale = products[0][:2]
    weights = tuple(
        VARIANTS[p.key].launchable(p.parts, p.n, x.shape[-1]) if p.key else plain_launchable(p.parts.data)
        for p in products
    )
    return x, weights, tuple(product.bias for product in products), x_scale


# The lists have an entry for each weight, or none. Exported programs hold these by position.
_SCHEMA = (
    "(Tensor x, Tensor? x_scale, str? key, SymInt[] rows, Tensor[] data, Tensor[] scales, "
    "Tensor[] global_scales, Tensor[] biases, ScalarType dtype, str? activation, Tensor? residual, "
    "ScalarType? narrow, str? granularity, bool may_round) -> Tensor[]"
)


def _of_op_inputs(x: Any, x_scale: Any, key: Any, rows: Any, *rest: Any) -> tuple[list[Product], Finish]:
    tensors: Any = [some or [None] * len(rows) for some in rest[:4]]
    return [
        Product(x, x_scale, bias, key, n, Parts(*parts))
        for n, *parts, bias in zip(rows, *tensors, strict=True)
    ], Finish(*rest[4:])


@torch.library.custom_op("pytk::linear_steps", mutates_args=(), schema=_SCHEMA)
def _op(*inputs: Any) -> list[torch.Tensor]:
    products, finish = _of_op_inputs(*inputs)
    if (result := _C._linear(*binding_inputs(products), *finish.options())) is None:
        result = _one_at_a_time(products, finish)
    return list(result) if finish.granularity else [result]


@_op.register_fake
def _(*inputs: Any) -> list[torch.Tensor]:
    products, finish = _of_op_inputs(*inputs)
    x, halves = products[0].x, 1 + (finish.activation is not None and is_gated(finish.activation))
    result = x.new_empty(
        (*x.shape[:-1], sum(product.n for product in products) // halves), dtype=finish.dtype
    )
    return list(empty_results(result, finish.narrow, finish.granularity)) if finish.granularity else [result]  # type: ignore[arg-type]


def run_steps(products: Sequence[Product], finish: Finish) -> Result:
    """For a call that the binding has declined, or that is being compiled. No input may need a gradient."""
    first = products[0]
    if not torch.compiler.is_compiling() or first.parts.order is not None:
        return _one_at_a_time(products, finish)
    x_scale = None if first.x_scale is None else scale_as_tensor("x's scale", first.x_scale, first.x)
    lists = [[p.parts[i] for p in products if p.parts[i] is not None] for i in range(3)]
    biases = [product.bias for product in products if product.bias is not None]
    rows = [product.n for product in products]
    results = torch.ops.pytk.linear_steps(first.x, x_scale, first.key, rows, *lists, biases, *finish)
    return tuple(results) if finish.granularity else results[0]


def multiply(product: Product, dtype: torch.dtype) -> torch.Tensor:
    """The product alone, with the bits of a warm eager call.

    A GEMM that quantises x itself sums in another order than the one that a quantised x would get.
    """
    if not product.gemm_may_quantize:
        return product.gemm(dtype)
    finish, result = Finish(dtype), None
    if not torch.compiler.is_compiling():
        result = _C._linear(*binding_inputs([product]), *finish.options())
    return run_steps([product], finish) if result is None else result
