"""`gradient.T @ x` from operands whose K is the tokens, and adding it to a gradient that exists."""

from typing import Any

import torch

import pytk._C as _C
from pytk._ops.both_ways import Quantized, for_tma
from pytk._ops.call import Call
from pytk._ops.checks import WIDE_TYPES, needs_dispatcher
from pytk._ops.gemm import run_call
from pytk._ops.repack import has_aligned_rows
from pytk._ops.run import launch_gemm

# Only the largest tile can add to its output. Fewer elements than this would leave half of the card idle.
_LEAST_TO_ADD = 64 * 128 * 256


def gradient_call(gradient: Quantized, x: Quantized, ends: torch.Tensor | None) -> Call:
    call = {"x": gradient.data, "x_scale": gradient.scale, "w": x.data, "w_scale": x.scale}
    if ends is None:
        return call
    count = ends.shape[0]
    batched = {name: t.expand(count, -1, -1) if t.dim() == 2 else t[:count] for name, t in call.items()}
    return batched | {"k_ends": ends}


@torch.library.custom_op("pytk::grouped_weight_gradient", mutates_args=())
def _grouped(operands: list[torch.Tensor], ends: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    call = gradient_call(for_tma(*operands[:2]), for_tma(*operands[2:]), ends)
    return launch_gemm(call | {"out_dtype": dtype})


@_grouped.register_fake
def _(operands: list[torch.Tensor], ends: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return ends.new_empty((ends.shape[0], operands[0].shape[0], operands[2].shape[0]), dtype=dtype)


def _gradient_to_add_to(weight: torch.Tensor, accumulator: Any) -> torch.Tensor | None:
    """`weight.grad`, if autograd would add the new gradient to it and nothing would see that in between."""
    held = weight.grad
    if held is None or weight._backward_hooks or weight._post_accumulate_grad_hooks:
        return None
    if held.layout != torch.strided or not _C._are_plain_tensors([held]) or held.requires_grad:
        return None
    fits_kernel = held.dtype in WIDE_TYPES and held.shape[-1] % 8 == 0 and has_aligned_rows(held)
    if not (fits_kernel and held.is_contiguous() and held.numel() >= _LEAST_TO_ADD):
        return None
    try:
        return held if torch._C._will_engine_execute_node(accumulator) else None
    except RuntimeError:  # torch.autograd.grad has asked for the gradient itself
        return None


def weight_gradient(
    gradient: Quantized, x: Quantized, ends: torch.Tensor | None, dtype: torch.dtype, next_node: Any
) -> torch.Tensor | None:
    """None once it has been added to the weight's own. `next_node` is where autograd would take it."""
    if isinstance(next_node, torch._C._functions.AccumulateGrad):  # type: ignore[attr-defined]
        weight = next_node.variable
        dtype = weight.grad_dtype if weight.grad_dtype in WIDE_TYPES else dtype
        held = _gradient_to_add_to(weight, next_node)
        if held is not None and not needs_dispatcher("pytk.train", gradient.data):
            launch_gemm(gradient_call(gradient, x, ends) | {"out": held, "accumulate": True})
            return None
    if ends is None:
        return run_call(gradient_call(gradient, x, None) | {"out_dtype": dtype})
    return torch.ops.pytk.grouped_weight_gradient([*gradient, *x], ends, dtype)
