"""Runs a call that the binding cannot launch as it stands: repacks for Hopper, or takes the plain path."""

import torch

import pytk._C as _C
from pytk._ops.call import GemmCall
from pytk._ops.nvfp4.plain import as_16_bit_call
from pytk._ops.plain import plain_gemm, warn_if_accelerator
from pytk._ops.repack import ROW_ALIGNMENT, with_aligned_rows


def _repack(call: GemmCall, checked: _C._CheckedGemm) -> GemmCall:
    """Replaces each tensor that the kernels cannot address. A new `out` is the caller's to copy back."""
    for name, _ in checked.copies():
        field = call.field_named(name)
        given = getattr(call, field)
        if given.dtype == torch.float4_e2m1fn_x2:
            given = given.view(torch.uint8)  # torch cannot copy that type
        is_operand = field in ("x", "w", "x_blocks", "w_blocks")
        packed = with_aligned_rows(given) if is_operand else given.new_empty(given.shape).copy_(given)
        call = GemmCall(**{**call._asdict(), field: packed})
    return call


def _with_a_k_of_zeros(call: GemmCall) -> GemmCall:
    """The copy engine cannot describe K = 0. Zeros give the same sums, and need no scales along K."""
    x, w = (operand.new_zeros(*operand.shape[:-1], ROW_ALIGNMENT) for operand in (call.x, call.w))
    x_scale, w_scale = (
        None if isinstance(scale, torch.Tensor) and scale.numel() == 0 else scale
        for scale in (call.x_scale, call.w_scale)
    )
    return call._replace(x=x, w=w, x_scale=x_scale, w_scale=w_scale)


@torch.no_grad()
def run_gemm(call: GemmCall) -> torch.Tensor:
    checked = _C._CheckedGemm(call)
    allocate = call.x.new_empty if call.offsets is None else call.x.new_zeros
    out = allocate(call.out_shape(), dtype=checked.out_dtype) if call.out is None else call.out
    if out.is_meta or out.numel() == 0 or len(call.w) == 0:
        return out
    if call.w_blocks is not None and not (checked.on_hopper and call.x.shape[-1]):
        run_gemm(as_16_bit_call(call, checked, out))
        return out
    if not checked.on_hopper:
        warn_if_accelerator(out.device)
        plain_gemm(call, checked, out)
        return out
    call = call._replace(out=out) if call.x.shape[-1] else _with_a_k_of_zeros(call._replace(out=out))
    result = _C._launch_gemm(_repack(call, _C._CheckedGemm(call)))
    assert result is not None
    return out if result is out else out.copy_(result)
