"""Runs checked quantise and dequantise calls, on the kernels or in plain torch."""

from collections.abc import Sequence

import torch
from einops import reduce

import pytk._C as _C
from pytk._ops.plain import GROUP, round_to, spread, warn_if_accelerator

# The fewest dimensions that each needs.
GRANULARITIES = {"tensor": 0, "row": 1, "group": 1, "block": 2}
# Those that a layer's kernels apply to rows, as the binding's Quantizing numbers them.
QUANTIZING = {None: 0, "row": 1, "group": 2}
LARGEST = {torch.float8_e4m3fn: 448.0, torch.float8_e5m2: 57344.0, torch.int8: 127.0}
SMALLEST_SCALE = 2.0**-126


def _groups(extent: int) -> int:
    return (extent + GROUP - 1) // GROUP


def scale_shape(shape: Sequence[int], granularity: str) -> tuple[int, ...]:
    if granularity == "tensor":
        return ()
    if granularity == "block":
        return (*shape[:-2], _groups(shape[-2]), _groups(shape[-1]))
    return (*shape[:-1], 1 if granularity == "row" else _groups(shape[-1]))


def empty_results(t: torch.Tensor, dtype: torch.dtype, granularity: str) -> tuple[torch.Tensor, torch.Tensor]:
    shape = scale_shape(t.shape, granularity)
    if granularity == "group":
        # A tile's rows lie side by side, so the GEMM reads one line of scales for each step of K.
        scale = t.new_empty((shape[-1], *shape[:-1]), dtype=torch.float32).movedim(0, -1)
    else:
        scale = t.new_empty(shape, dtype=torch.float32)
    return t.new_empty(t.shape, dtype=dtype), scale


def _as_matrices(
    wide: torch.Tensor, narrow: torch.Tensor, scale: torch.Tensor, granularity: str
) -> list[torch.Tensor]:
    """All three as [batches, rows, columns]. Results are always viewed; only an input may be copied."""
    cols = wide.shape[-1] if wide.dim() else 1
    if (
        granularity == "tensor"
        and wide.numel() % 512 == 0
        and wide.is_contiguous()
        and narrow.is_contiguous()
    ):
        cols = 512  # a kernel's whole patch, however the tensor is shaped
    if (wide.dim() == 3 and cols == wide.shape[-1]) or granularity == "block":
        shape = (wide.numel() // (wide.shape[-2] * cols), wide.shape[-2], cols)
    else:
        shape = (1, wide.numel() // cols, cols)
    scale = (
        scale.reshape(1, 1, 1) if granularity == "tensor" else scale.reshape(shape[0], -1, scale.shape[-1])
    )
    return [wide.reshape(shape).resolve_neg(), narrow.reshape(shape).resolve_neg(), scale.resolve_neg()]


def _plain_quantize(wide: torch.Tensor, narrow: torch.Tensor, scale: torch.Tensor, granularity: str) -> None:
    values = wide.float()
    sizes = values.abs()
    if granularity in ("tensor", "row"):
        largest = sizes.amax((0, 1, 2) if granularity == "tensor" else 2, keepdim=True)
    else:
        height = GROUP if granularity == "block" else 1
        padded = torch.nn.functional.pad(sizes, (0, -sizes.shape[2] % GROUP, 0, -sizes.shape[1] % height))
        largest = reduce(padded, "b (r height) (c width) -> b r c", "max", height=height, width=GROUP)
    # A tensor, since on a GPU torch divides by a number through its reciprocal.
    top = torch.full_like(largest, LARGEST[narrow.dtype])
    scale.copy_(torch.where(largest.isfinite(), (largest / top).clamp(min=SMALLEST_SCALE), torch.nan))
    divisor = spread(scale, *wide.shape[1:])
    quotient = torch.where(divisor.isnan(), 0, values / divisor)
    narrow.copy_(round_to(quotient.round() if narrow.dtype == torch.int8 else quotient, narrow.dtype))


def empty_maxima(t: torch.Tensor) -> torch.Tensor:
    """One for each block that looks for a whole tensor's maximum: enough to fill the card."""
    return t.new_empty(1024, dtype=torch.int32)


def on_hopper(name: str, tensor: torch.Tensor) -> bool:
    if not (found := _C._is_on_hopper(tensor, name)):
        warn_if_accelerator(tensor.device)
    return found


def quantize(t: torch.Tensor, dtype: torch.dtype, granularity: str) -> tuple[torch.Tensor, torch.Tensor]:
    data, scale = empty_results(t, dtype, granularity)
    if t.numel() == 0:
        return data, scale.fill_(SMALLEST_SCALE)
    runs_kernel = on_hopper("t", t)
    if runs_kernel and t.dim() == 2 and granularity != "tensor" and not t.is_neg():
        # Layers do this on every call, and reshaping would double their host time.
        _C._quantize(t, data, scale, granularity, None)
        return data, scale
    wide, narrow, scales = _as_matrices(t.detach(), data, scale, granularity)
    if runs_kernel:
        maxima = empty_maxima(t) if granularity == "tensor" else None
        _C._quantize(wide, narrow, scales, granularity, maxima)
    else:
        _plain_quantize(wide, narrow, scales, granularity)
    return data, scale


def quantize_static(
    t: torch.Tensor, granularity: str, scale: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    data = t.new_empty(t.shape, dtype=dtype)
    if t.numel() == 0:
        return data
    runs_kernel = on_hopper("t", t) & on_hopper("scale", scale)
    wide, narrow, scales = _as_matrices(t.detach(), data, scale.detach(), granularity)
    if runs_kernel:
        _C._quantize_static(wide, narrow, scales, granularity)
    else:
        quotient = (wide.float() / spread(scales.float(), *wide.shape[1:])).clamp(
            -LARGEST[dtype], LARGEST[dtype]
        )
        narrow.copy_(round_to(quotient.nan_to_num().round() if dtype == torch.int8 else quotient, dtype))
    return data


def dequantize(data: torch.Tensor, granularity: str, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    out = data.new_empty(data.shape, dtype=dtype)
    if out.numel() == 0:
        return out
    runs_kernel = on_hopper("data", data) & on_hopper("scale", scale)
    wide, narrow, scales = _as_matrices(out, data.detach(), scale.detach(), granularity)
    if runs_kernel:
        _C._dequantize(wide, narrow, scales, granularity)
    else:
        wide.copy_(narrow.float() * spread(scales.float(), *wide.shape[1:]))
    return out
