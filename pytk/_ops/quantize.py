"""pytk.quantize and pytk.dequantize: the checks and the torch.library ops."""

import math
from typing import Any

import torch

from pytk._ops import quantize_run
from pytk._ops.checks import WIDE_TYPES, check_tensor, check_type, needs_dispatcher, scale_as_tensor
from pytk._ops.coded import as_codes
from pytk._ops.granularity import check_granularity, read_granularity
from pytk._ops.no_gradient import refuse_backward
from pytk._ops.quantize_run import GRANULARITIES, LARGEST, empty_results


@torch.library.custom_op("pytk::quantize", mutates_args=())
def _quantize(t: torch.Tensor, dtype: torch.dtype, granularity: str) -> tuple[torch.Tensor, torch.Tensor]:
    return quantize_run.quantize(t, dtype, granularity)


@torch.library.custom_op("pytk::quantize_static", mutates_args=())
def _quantize_static(
    t: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype, granularity: str | None
) -> torch.Tensor:
    return quantize_run.quantize_static(t, *read_granularity(t, scale, granularity), dtype)


@torch.library.custom_op("pytk::dequantize", mutates_args=())
def _dequantize(
    data: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype, granularity: str | None = None
) -> torch.Tensor:
    return quantize_run.dequantize(data, *read_granularity(data, scale, granularity), dtype)


_quantize.register_fake(empty_results)
_quantize_static.register_fake(lambda t, scale, dtype, granularity: t.new_empty(t.shape, dtype=dtype))
_dequantize.register_fake(
    lambda data, scale, dtype, granularity=None: data.new_empty(data.shape, dtype=dtype)
)
refuse_backward(_quantize, "pytk.quantize")
refuse_backward(_quantize_static, "pytk.quantize")
refuse_backward(_dequantize, "pytk.dequantize")


def check_quantizing(name: str, t: torch.Tensor, dtype: Any, granularity: Any) -> None:
    check_type("dtype", dtype, tuple(LARGEST))
    check_granularity("granularity", granularity)
    if t.dim() < (least := GRANULARITIES[granularity]):
        raise ValueError(f"{name} has shape {list(t.shape)}; {granularity} scales need {least} dimensions")


def _by_given_scale(
    t: torch.Tensor, dtype: torch.dtype, granularity: str | None, given: torch.Tensor | float
) -> tuple[torch.Tensor, torch.Tensor]:
    check_quantizing("t", t, dtype, "tensor" if granularity is None else granularity)
    scale = scale_as_tensor("scale", given, t)
    if not isinstance(given, torch.Tensor) and not 0 < given < math.inf:
        raise ValueError(f"scale must be positive and finite; got {given!r}")
    if needs_dispatcher("pytk.quantize", t, scale):
        return torch.ops.pytk.quantize_static(t, scale, dtype, granularity), scale
    return quantize_run.quantize_static(t, *read_granularity(t, scale, granularity), dtype), scale


def quantize(
    t: torch.Tensor,
    dtype: torch.dtype,
    granularity: str | None = None,
    *,
    scale: torch.Tensor | float | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns `(data, scale)`, where `data * scale` is close to `t`. The GEMMs take both as they are.

    Args:
        t: fp32, bf16 or fp16, with K last.
        dtype: e4m3, e5m2 or int8.
        granularity: one scale for the "tensor", each "row", each 1 x 128 "group" or each 128 x 128 "block".
        scale: static scales, which are returned as they are. Values beyond their range saturate. Their shape
            says their kind, as in `dequantize`, so `granularity` may be left out.

    A scale that it finds is fp32: its values' largest magnitude over the type's (448, 57344 or 127), and at
    least 2^-126. Where they include a NaN or an infinity, the scale is NaN and the data are zero.
    """
    check_tensor("t", t, WIDE_TYPES)
    if scale is not None:
        return _by_given_scale(t, dtype, granularity, scale)
    check_quantizing("t", t, dtype, granularity)
    assert granularity is not None
    if needs_dispatcher("pytk.quantize", t):
        return torch.ops.pytk.quantize(t, dtype, granularity)
    return quantize_run.quantize(t, dtype, granularity)


def dequantize(
    data: torch.Tensor,
    scale: torch.Tensor | float,
    dtype: torch.dtype = torch.float32,
    *,
    granularity: str | None = None,
) -> torch.Tensor:
    """Returns `data * scale`, multiplied in fp32.

    The scale's shape says its kind, as in `fp8_gemm`. Where a shape could mean two, `granularity` says which.
    """
    data = as_codes("data", data, scale)
    if granularity is not None:
        check_granularity("granularity", granularity)
    check_tensor("data", data, tuple(LARGEST))
    check_type("dtype", dtype, WIDE_TYPES)
    scale = scale_as_tensor("scale", scale, data)
    if needs_dispatcher("pytk.dequantize", data, scale):
        return torch.ops.pytk.dequantize(data, scale, dtype, granularity)
    return quantize_run.dequantize(data, *read_granularity(data, scale, granularity), dtype)
