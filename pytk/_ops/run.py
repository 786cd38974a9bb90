"""Runs a call that the binding cannot launch as it stands: repacks for Hopper, or takes the plain path."""

from collections.abc import Callable

import torch

import pytk._C as _C
from pytk._ops.call import Call
from pytk._ops.k_groups import plain_calls
from pytk._ops.plain import plain_gemm, warn_if_accelerator
from pytk._ops.repack import ROW_ALIGNMENT, with_aligned_rows

# For each `w_format`, the function that writes a call's `out` without that format's kernels.
PLAIN_PATHS: dict[str, Callable[[Call, _C._CheckedGemm], object]] = {}


def repacked(call: Call) -> Call:
    """Replaces each tensor that the kernels cannot address. A new `out` is the caller's to copy back."""
    return with_copies(call, _C._CheckedGemm(call).copies())


def with_copies(call: Call, needed: list[_C._Copy]) -> Call:
    copies = {}
    for copy in needed:
        given = call[copy.keyword]
        if given.dtype == torch.float4_e2m1fn_x2:
            given = given.view(torch.uint8)  # torch cannot copy that type
        copies[copy.keyword] = (
            with_aligned_rows(given) if copy.needs_aligned_rows else given.new_empty(given.shape).copy_(given)
        )
    return call | copies


def _with_a_k_of_zeros(call: Call) -> Call:
    """TMA cannot describe K = 0. Zeros give the same sums, and need no scales along K."""
    zeros = {name: call[name].new_zeros(*call[name].shape[:-1], ROW_ALIGNMENT) for name in ("x", "w")}
    scales = ((name, call.get(name)) for name in ("x_scale", "w_scale"))
    empty = [name for name, scale in scales if isinstance(scale, torch.Tensor) and scale.numel() == 0]
    return call | zeros | dict.fromkeys(empty)


@torch.no_grad()
def run_gemm(call: Call) -> torch.Tensor:
    checked, x, out = _C._CheckedGemm(call), call["x"], call.get("out")
    if out is None:
        allocate = x.new_empty if call.get("offsets") is None else x.new_zeros
        out = allocate(checked.out_shape, dtype=checked.out_dtype)
    if out.is_meta or out.numel() == 0 or len(call["w"]) == 0:
        return out
    call = call | {"out": out}
    if call.get("w_format") and not (checked.on_hopper and x.shape[-1]):
        PLAIN_PATHS[call["w_format"]](call, checked)
    elif not checked.on_hopper and (call.get("accumulate") or call.get("k_ends") is not None):
        for plain, part in plain_calls(call):
            part.copy_(run_gemm(plain) + part if call.get("accumulate") else run_gemm(plain))
    elif not checked.on_hopper:
        warn_if_accelerator(out.device)
        plain_gemm(call, checked)
    else:
        result = _C._launch_gemm(repacked(call if x.shape[-1] else _with_a_k_of_zeros(call)))
        assert result is not None
        if result is not out:
            out.copy_(result)
    return out


def launch_gemm(call: Call) -> torch.Tensor:
    """Runs any call, below torch's dispatcher."""
    out = _C._launch_gemm(call)
    return run_gemm(call) if out is None else out
