"""pytk.quantize_nvfp4 and pytk.dequantize_nvfp4."""

import torch

import pytk._C as _C
from pytk._ops.checks import WIDE_TYPES, check_tensor, check_type, needs_dispatcher, scale_as_tensor
from pytk._ops.no_gradient import refuse_backward
from pytk._ops.nvfp4 import plain
from pytk._ops.nvfp4.layouts import BLOCK, SCALE_TYPE, check_k, linear_scales
from pytk._ops.quantize_run import empty_maxima, on_hopper

_Results = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def _empty_results(t: torch.Tensor) -> _Results:
    *leading, k = t.shape
    return (
        t.new_empty((*leading, k // 2), dtype=torch.uint8),
        t.new_empty((*leading, k // BLOCK), dtype=SCALE_TYPE),
        t.new_empty((), dtype=torch.float32),
    )


def _one_matrix(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(1, -1, tensor.shape[-1]).resolve_neg()


def _run_quantize(t: torch.Tensor) -> _Results:
    data, scale, global_scale = _empty_results(t)
    if t.numel() == 0:
        global_scale.fill_(plain.SMALLEST_GLOBAL_SCALE)
    elif on_hopper("t", t):
        _C._quantize_two_level(
            "nvfp4", _one_matrix(t), _one_matrix(data), _one_matrix(scale), global_scale, empty_maxima(t)
        )
    else:
        for result, value in zip((data, scale, global_scale), plain.encode(t.detach()), strict=True):
            result.copy_(value)
    return data, scale, global_scale


def _empty_values(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return data.new_empty((*data.shape[:-1], 2 * data.shape[-1]), dtype=dtype)


def _run_dequantize(
    data: torch.Tensor, scale: torch.Tensor, row_scale: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    out = _empty_values(data, dtype)
    if out.numel() == 0:
        return out
    row_scale = row_scale.detach().resolve_neg().expand(*data.shape[:-1], 1)
    if on_hopper("data", data) & on_hopper("scale", scale) & on_hopper("global_scale", row_scale):
        codes = _one_matrix(data.view(torch.uint8))
        # The kernel loads whole words.
        if codes.stride(2) != 1 or codes.stride(1) % 4 or codes.data_ptr() % 4:
            codes = codes.clone(memory_format=torch.contiguous_format)
        _C._dequantize_two_level(
            "nvfp4", _one_matrix(out), codes, _one_matrix(scale), row_scale.reshape(1, -1)
        )
    else:
        out.copy_(plain.decode(data, scale.detach(), torch.float32) * row_scale.float())
    return out


_quantize = torch.library.custom_op("pytk::quantize_nvfp4", _run_quantize, mutates_args=())
_dequantize = torch.library.custom_op("pytk::dequantize_nvfp4", _run_dequantize, mutates_args=())
_quantize.register_fake(_empty_results)
_dequantize.register_fake(lambda data, scale, row_scale, dtype: _empty_values(data, dtype))
refuse_backward(_quantize, "pytk.quantize_nvfp4")
refuse_backward(_dequantize, "pytk.dequantize_nvfp4")


def quantize_nvfp4(t: torch.Tensor) -> _Results:
    """Returns `(data, scale, global_scale)`, whose product is close to `t`.

    `t` is fp32, bf16 or fp16, `[..., K]`, with K a multiple of 16. `data` is uint8 `[..., K/2]`, `scale` is
    e4m3 `[..., K/16]`, and `global_scale` is one fp32 value. If `t` holds a NaN or an infinity,
    `global_scale` is NaN and the data are zero.
    """
    check_tensor("t", t, WIDE_TYPES)
    if t.dim() == 0:
        raise ValueError("t must be [..., K]; got a tensor with no dimensions")
    check_k("t", t.shape, t.shape[-1])
    return (
        torch.ops.pytk.quantize_nvfp4(t) if needs_dispatcher("pytk.quantize_nvfp4", t) else _run_quantize(t)
    )


def _as_row_scale(global_scale: torch.Tensor, leading: tuple[int, ...]) -> torch.Tensor:
    """Its shape, read as nvfp4_gemm reads it, in a form that broadcasts against `[*leading, 1]`."""
    if global_scale.numel() == 1:
        return global_scale.reshape(())
    batches, rows = leading[:-1], leading[-1:]
    forms = {(*rows, 1): [rows, (*rows, 1), (1, *rows)]}
    if batches:
        forms[(*leading, 1)] = [leading, (*leading, 1), (*batches, 1, *rows)]
        forms[(*batches, 1, 1)] = [batches, (*batches, 1), (*batches, 1, 1)]
    given = tuple(global_scale.shape)
    matches = [meaning for meaning, shapes in forms.items() if given in shapes]
    if len(matches) > 1 and min(leading) > 1:
        raise ValueError(
            f"global_scale has shape {list(given)}, which could mean one for each row or one for each batch; "
            f"reshape it to {list(matches[-1])} or expand it to {[*leading, 1]}"
        )
    if not matches:
        raise ValueError(f"global_scale has shape {list(given)}; it must have one element or be {list(rows)}")
    return global_scale.reshape(matches[0])


def dequantize_nvfp4(
    data: torch.Tensor,
    scale: torch.Tensor,
    global_scale: torch.Tensor | float | None = None,
    dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    """Returns `data * scale * global_scale` as `[..., K]`, multiplied in fp32.

    `scale` is in the linear or the blocked layout. `global_scale` is one value, or one for each row.
    """
    scale = linear_scales(data, scale, ("data", "scale"))
    check_type("dtype", dtype, WIDE_TYPES)
    factor = scale_as_tensor("global_scale", 1.0 if global_scale is None else global_scale, data)
    arguments = data, scale, _as_row_scale(factor, tuple(data.shape[:-1])), dtype
    if needs_dispatcher("pytk.dequantize_nvfp4", *arguments[:3]):
        return torch.ops.pytk.dequantize_nvfp4(*arguments)
    return _run_dequantize(*arguments)
