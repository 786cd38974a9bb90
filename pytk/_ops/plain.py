"""The plain-torch path, for CPUs and for GPUs other than Hopper.

It sums in float64, which is exact for int8 and which neither autocast nor torch's precision settings touch.
"""

import functools
import warnings

import torch

import pytk._C as _C
from pytk._ops.call import GemmCall, Scale

# Each float64 temporary holds about this many elements.
_PIECE = 1 << 24


def round_to(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Rounds as the kernels do. torch's own FP8 casts saturate only in some versions."""
    if not dtype.is_floating_point:
        return values.to(dtype)
    if dtype.itemsize == 1:
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return values.float().to(dtype)


@functools.cache
def warn_if_accelerator(device: torch.device) -> None:
    if device.type not in ("cpu", "meta"):
        warnings.warn(
            f"pytk's kernels need a Hopper GPU (H100, H200). {device} is not one, "
            "so pytk runs a slow plain-torch path on it.",
            stacklevel=2,
        )


def _factors(given: Scale, extents: tuple[int, ...], device: torch.device, absent: float = 1) -> torch.Tensor:
    if isinstance(given, torch.Tensor):
        return given.double().reshape(extents)
    value = absent if given is None else float(given)
    return torch.full((1, 1, 1), value, dtype=torch.float32, device=device).double()


def plain_gemm(call: GemmCall, checked: _C._CheckedGemm, out: torch.Tensor) -> None:
    batches, m, n, k = checked.sizes
    device = out.device
    x, w = call.x.reshape(batches, m, k), call.w.reshape(batches, n, k)
    x_scale = _factors(call.x_scale, checked.x_scale_extents, device).expand(batches, m, 1)
    w_scale = _factors(call.w_scale, checked.w_scale_extents, device).expand(batches, n, 1)
    bias = _factors(call.bias, checked.bias_extents, device, absent=-0.0).expand(batches, n, 1)
    out_scale = _factors(call.out_scale, (1, 1, 1), device)

    result = out if out.is_contiguous() else torch.empty_like(out, memory_format=torch.contiguous_format)
    step = max(1, min(4096, _PIECE // max(k, 1)))
    batch_step = max(1, _PIECE // max(1, (m + n) * k + m * n))
    # BLAS picks its order of summation by shape, so invariance needs one row at a time.
    row_step, batch_step = (1, 1) if call.batch_invariant else (step, batch_step)
    for some in _slices(batches, batch_step):
        for cols in _slices(n, step):
            w_part = w[some, cols].double().mT
            for rows in _slices(m, row_step):
                sums = x[some, rows].double() @ w_part
                sums = sums * x_scale[some, rows] * w_scale[some, cols].mT + bias[some, cols].mT
                result.view(batches, m, n)[some, rows, cols] = round_to(sums * out_scale, out.dtype)
    if result is not out:
        out.copy_(result)


def _slices(count: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, count, step)]
