"""pytk.quantize and pytk.dequantize: the checks and the torch.library ops."""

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


@torch.library.custom_op("pytk::dequantize", mutates_args=())
def _dequantize(
    data: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype, granularity: str | None = None
) -> torch.Tensor:
    return quantize_run.dequantize(data, *read_granularity(data, scale, granularity), dtype)


_quantize.register_fake(empty_results)
_dequantize.register_fake(
    lambda data, scale, dtype, granularity=None: data.new_empty(data.shape, dtype=dtype)
)
refuse_backward(_quantize, "pytk.quantize")
refuse_backward(_dequantize, "pytk.dequantize")


def quantize(t: torch.Tensor, dtype: torch.dtype, granularity: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns `(data, scale)`, where `data * scale` is close to `t`. The GEMMs take both as they are.

    Args:
        t: fp32, bf16 or fp16, with K last.
        dtype: e4m3, e5m2 or int8.
        granularity: one scale for the "tensor", each "row", each 1 x 128 "group" or each 128 x 128 "block".

    A scale is fp32: its values' largest magnitude over the type's (448, 57344 or 127), and at least 2^-126.
    Where they include a NaN or an infinity, the scale is NaN and the data are zero.
    """
    check_tensor("t", t, WIDE_TYPES)
    check_type("dtype", dtype, tuple(LARGEST))
    check_granularity("granularity", granularity)
    if t.dim() < GRANULARITIES[granularity]:
        raise ValueError(
            f"t has shape {list(t.shape)}; {granularity} scales need {GRANULARITIES[granularity]} dimensions"
        )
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
