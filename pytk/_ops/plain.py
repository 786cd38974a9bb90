"""The plain-torch path, for CPUs and for GPUs other than Hopper.

It sums in float64, which is exact for int8 and which neither autocast nor torch's precision settings touch.
"""

import functools
import warnings
from typing import NamedTuple

import torch

import pytk._C as _C
from pytk._ops.call import Call, Scale

GROUP = _C._scale_group
# Each float64 temporary holds about this many.
_TEMPORARY_ELEMENTS = 1 << 24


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


def spread(scale: torch.Tensor, rows: int, cols: int) -> torch.Tensor:
    """Repeats group and block scales `[..., r, c]` until they broadcast against `[..., rows, cols]`."""
    for dim, extent in ((-2, rows), (-1, cols)):
        if scale.shape[dim] not in (1, extent):
            scale = scale.repeat_interleave(GROUP, dim).narrow(dim, 0, extent)
    return scale


def _factors(given: Scale, extents: tuple[int, ...], device: torch.device, absent: float = 1) -> torch.Tensor:
    if isinstance(given, torch.Tensor):
        return given.double().reshape(extents)
    value = absent if given is None else float(given)
    return torch.full((1, 1, 1), value, dtype=torch.float32, device=device).double()


class _Operand(NamedTuple):
    values: torch.Tensor  # [batches, rows, K]
    scale: torch.Tensor  # [batches, rows, 1 or groups of K]

    def part(self, batches: slice, rows: slice) -> "_Operand":
        return _Operand(self.values[batches, rows], self.scale[batches, rows])

    def widen(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The values with any scales along K applied, and the row scales that are left for the sums."""
        values = self.values.double()
        if self.scale.shape[-1] == 1:
            return values, self.scale
        return values * spread(self.scale, *values.shape[1:]), values.new_ones(*values.shape[:2], 1)


def _operand(values: torch.Tensor, scale: Scale, extents: tuple[int, ...]) -> _Operand:
    batches, rows, _ = values.shape
    return _Operand(
        values, spread(_factors(scale, extents, values.device), rows, extents[2]).expand(batches, rows, -1)
    )


def _slices(count: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, count, step)]


def _multiply(
    x: _Operand, w: _Operand, bias: torch.Tensor, out_scale: torch.Tensor, out: torch.Tensor, row_by_row: bool
) -> None:
    (batches, m, k), n = x.values.shape, out.shape[2]
    step = max(1, min(4096, _TEMPORARY_ELEMENTS // max(k, 1)))
    # BLAS picks its order of summation by shape, so invariance needs one row at a time.
    row_step, batch_step = (
        (1, 1) if row_by_row else (step, max(1, _TEMPORARY_ELEMENTS // ((m + n) * k + m * n)))
    )
    for some in _slices(batches, batch_step):
        for cols in _slices(n, step):
            right, w_scale = w.part(some, cols).widen()
            for rows in _slices(m, row_step):
                left, x_scale = x.part(some, rows).widen()
                sums = left @ right.mT * x_scale * w_scale.mT + bias[some, cols].mT
                out[some, rows, cols] = round_to(sums * out_scale, out.dtype)


def plain_gemm(call: Call, checked: _C._CheckedGemm) -> None:
    out, offsets, row_by_row = call["out"], call.get("offsets"), call.get("batch_invariant", False)
    batches, m, n, k = checked.sizes
    matrices = batches if offsets is None else len(call["w"])
    x = _operand(call["x"].reshape(batches, m, k), call.get("x_scale"), checked.x_scale_extents)
    w = _operand(call["w"].reshape(matrices, n, k), call.get("w_scale"), checked.w_scale_extents)
    bias = _factors(call.get("bias"), checked.bias_extents, out.device, absent=-0.0).expand(matrices, n, 1)
    out_scale = _factors(call.get("out_scale"), (1, 1, 1), out.device)
    if offsets is None:
        result = out.contiguous()
        _multiply(x, w, bias, out_scale, result.view(batches, m, n), row_by_row)
        out.copy_(result)
        return
    start = 0
    for group, offset in enumerate(offsets.tolist()):
        if (end := min(offset, m)) > start:
            one, rows, everything = slice(group, group + 1), slice(start, end), slice(None)
            operands = x.part(everything, rows), w.part(one, everything)
            _multiply(*operands, bias[one], out_scale, out[None, rows], row_by_row)
            start = end
