"""Runs a call that the binding cannot launch as it stands: repacks for Hopper, or takes the plain path."""

import torch

import pytk._C as _C
from pytk._ops.call import GemmCall
from pytk._ops.plain import plain_gemm, warn_if_accelerator

_ROW_ALIGNMENT = 16


def _empty_with_aligned_rows(like: torch.Tensor) -> torch.Tensor:
    """The padding is never read, since tensor maps carry the true K."""
    k, step = like.shape[-1], _ROW_ALIGNMENT // like.element_size()
    return like.new_empty(*like.shape[:-1], -(-k // step) * step)[..., :k]


def _repack(call: GemmCall, checked: _C._CheckedGemm) -> GemmCall:
    """Replaces each tensor that the kernels cannot address. A new `out` is the caller's to copy back."""
    for name, _ in checked.copies():
        given = getattr(call, name)
        packed = _empty_with_aligned_rows(given) if name in ("x", "w") else given.new_empty(given.shape)
        call = call._replace(**{name: packed if name == "out" else packed.copy_(given)})
    return call


@torch.no_grad()
def run_gemm(call: GemmCall) -> torch.Tensor:
    checked = _C._CheckedGemm(call)
    out = call.x.new_empty(call.out_shape(), dtype=checked.out_dtype) if call.out is None else call.out
    if out.is_meta or out.numel() == 0:
        return out
    if not checked.on_hopper:
        warn_if_accelerator(out.device)
    # With K = 0 there is nothing to multiply, and only the bias is left.
    if not checked.on_hopper or call.x.shape[-1] == 0:
        plain_gemm(call, checked, out)
        return out
    result = _C._launch_gemm(_repack(call._replace(out=out), checked))
    assert result is not None
    return out if result is out else out.copy_(result)
