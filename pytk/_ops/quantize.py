"""pytk.quantize and pytk.dequantize: the checks, the shapes of scales and the torch.library ops."""

import torch

from pytk._ops import quantize_run
from pytk._ops.checks import WIDE_TYPES, check_tensor, check_type, needs_dispatcher, scale_as_tensor
from pytk._ops.no_gradient import refuse_backward
from pytk._ops.quantize_run import GRANULARITIES, LARGEST, empty_results, scale_shape


def _read_granularity(data: torch.Tensor, scale: torch.Tensor) -> tuple[str, torch.Tensor]:
    """What a scale's shape means, and the scale in the shape that `quantize` gives that granularity."""
    if scale.numel() == 1:
        return "tensor", scale.reshape(())
    given, leading = tuple(scale.shape), tuple(data.shape[:-1])
    forms = {
        name: [scale_shape(data.shape, name)]
        for name, dims in GRANULARITIES.items()
        if 0 < dims <= data.dim()
    }
    if "row" in forms:
        rows = data.shape[:-1].numel()
        forms["row"] += [leading, (*leading[:-1], 1, *leading[-1:]), (rows,), (rows, 1)]
        forms["group"].append((rows, forms["group"][0][-1]))
    matches = [name for name, shapes in forms.items() if given in shapes]
    # Forms of one shape agree wherever they differ only in dimensions of size 1.
    if matches and (forms[matches[0]][0] == forms[matches[-1]][0] or scale.numel() == 0):
        return matches[0], scale.reshape(forms[matches[0]][0])
    if matches:
        raise ValueError(f"scale has shape {list(given)}, which could mean {' or '.join(matches)} scales")
    if data.dim() == 3 and given in [(len(data),), (len(data), 1), (len(data), 1, 1)]:
        return "row", scale.reshape(-1, 1, 1).expand(forms["row"][0])
    allowed = "".join(f", {name} {list(shapes[0])}" for name, shapes in forms.items())
    raise ValueError(
        f"scale has shape {list(given)}; for data of shape {list(data.shape)} it must be one of: "
        f"one element{allowed}"
    )


@torch.library.custom_op("pytk::quantize", mutates_args=())
def _quantize(t: torch.Tensor, dtype: torch.dtype, granularity: str) -> tuple[torch.Tensor, torch.Tensor]:
    return quantize_run.quantize(t, dtype, granularity)


@torch.library.custom_op("pytk::dequantize", mutates_args=())
def _dequantize(data: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return quantize_run.dequantize(data, *_read_granularity(data, scale), dtype)


_quantize.register_fake(empty_results)
_dequantize.register_fake(lambda data, scale, dtype: data.new_empty(data.shape, dtype=dtype))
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
    if not isinstance(granularity, str) or granularity not in GRANULARITIES:
        raise ValueError(f"granularity must be one of {', '.join(GRANULARITIES)}; got {granularity!r}")
    if t.dim() < GRANULARITIES[granularity]:
        raise ValueError(
            f"t has shape {list(t.shape)}; {granularity} scales need {GRANULARITIES[granularity]} dimensions"
        )
    if needs_dispatcher("pytk.quantize", t):
        return torch.ops.pytk.quantize(t, dtype, granularity)
    return quantize_run.quantize(t, dtype, granularity)


def dequantize(
    data: torch.Tensor, scale: torch.Tensor | float, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """Returns `data * scale`, multiplied in fp32. The scale's shape says its kind, as in `fp8_gemm`."""
    check_tensor("data", data, tuple(LARGEST))
    check_type("dtype", dtype, WIDE_TYPES)
    scale = scale_as_tensor("scale", scale, data)
    if needs_dispatcher("pytk.dequantize", data, scale):
        return torch.ops.pytk.dequantize(data, scale, dtype)
    return quantize_run.dequantize(data, *_read_granularity(data, scale), dtype)
