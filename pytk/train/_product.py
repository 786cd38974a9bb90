"""`x @ w.T + bias` with its three GEMMs in FP8, for one matrix or for groups of rows that each have one."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.compiler import is_compiling

from pytk._ops.both_ways import Quantized, largest_behind, quantize_both_ways
from pytk._ops.checks import WIDE_TYPES, check_device, check_tensor, needs_gradient
from pytk._ops.gemm import fp8_gemm, grouped_gemm
from pytk._ops.k_groups import slab_count
from pytk._ops.plain import GROUP
from pytk._tensor import QuantizedTensor
from pytk.nn._slot import is_dtensor
from pytk.train._recipes import E4M3, RECIPES
from pytk.train._weight_gradient import weight_gradient


def checked_input(x: torch.Tensor, w: torch.Tensor, x_name: str, w_name: str) -> torch.Tensor:
    """x in the type of the result. Under autocast w needs no cast, since it is quantised anyway."""
    for name, tensor in (x_name, x), (w_name, w):
        check_tensor(name, tensor, WIDE_TYPES)
        if isinstance(tensor, QuantizedTensor):
            raise TypeError(f"{name} is quantised; pytk.train needs floats")
        if is_dtensor(tensor):
            raise TypeError(f"{name} is a DTensor; pytk.train takes DDP and FSDP, but no tensor parallelism")
    check_device(w_name, w, x_name, x)
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if kind != "meta" and torch.is_autocast_enabled(kind) else x


def _multiply(x: Quantized, w: Quantized, ends: Any, recipe: str, **options: Any) -> torch.Tensor:
    granularity = "block" if RECIPES[recipe].of_weights == "block" else None
    options |= {"x_scale": x.scale, "w_scale": w.scale, "w_granularity": granularity}
    return (
        fp8_gemm(x.data, w.data, **options) if ends is None else grouped_gemm(x.data, w.data, ends, **options)
    )


def _saves_columns(x: torch.Tensor, ends: torch.Tensor | None) -> bool:
    """Whether x is saved in FP8 for the weight's gradient, which spares a read, or else as it is.

    Eager layers often share their input with each other or with the step before them. It then costs no memory
    to keep, where a copy would. The compiler merges such copies, and experts' rows are their own.
    """
    if ends is None and not is_compiling():
        return False
    padded_slabs = slab_count(x.shape[0], 0 if ends is None else ends.shape[0])
    return padded_slabs * (GROUP + 4) <= 2 * x.shape[0]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, w: torch.Tensor, bias: Any, ends: Any, recipe: str, trains_w: bool
    ) -> torch.Tensor:
        of_tokens, of_weights, _ = RECIPES[recipe]
        saves_columns = trains_w and _saves_columns(x, ends)
        x_rows, x_columns = quantize_both_ways(x, E4M3, of_tokens, True, saves_columns, ends)
        w_rows, _ = quantize_both_ways(w, E4M3, of_weights, True, False)
        ctx.recipe, ctx.x_type, ctx.w_type = recipe, x.dtype, w.dtype
        of_x = x_columns if saves_columns else (x if trains_w else None, None)
        # A tensor scale serves both orientations of w. The compiler finds that out for itself, and an eager
        # layer that saves x as it is would then hold more than in bf16.
        keeps_largest = recipe == "tensor" and saves_columns and not is_compiling()
        ctx.save_for_backward(w, ends, *of_x, largest_behind(w_rows) if keeps_largest else None)
        return _multiply(x_rows, w_rows, ends, recipe, bias=bias, out_dtype=x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        w, ends, x, x_scale, w_largest = ctx.saved_tensors
        of_tokens, of_weights, gradient_type = RECIPES[ctx.recipe]
        for_x, for_w, for_bias = ctx.needs_input_grad[:3]
        rows, columns = quantize_both_ways(gradient, gradient_type, of_tokens, for_x, for_w, ends)
        of_x = of_w = None
        if for_x:
            w_columns = quantize_both_ways(w, E4M3, of_weights, False, True, None, w_largest)[1]
            of_x = _multiply(rows, w_columns, ends, ctx.recipe, out_dtype=ctx.x_type)
            del rows, w_columns
        if for_w:
            if x_scale is None:
                x, x_scale = quantize_both_ways(x, E4M3, of_tokens, False, True, ends)[1]
            next_node = None if is_compiling() else ctx.next_functions[1][0]
            of_w = weight_gradient(columns, Quantized(x, x_scale), ends, ctx.w_type, next_node)
        return of_x, of_w, gradient.sum(0, dtype=torch.float32) if for_bias else None, None, None, None


def product(
    x: torch.Tensor, w: torch.Tensor, bias: Any, ends: torch.Tensor | None, recipe: str
) -> torch.Tensor:
    """For checked arguments. x is a matrix, and `ends` neither fall nor pass its rows."""
    return _Product.apply(x, w, bias, ends, recipe, needs_gradient(w))
