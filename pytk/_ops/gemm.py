"""The GEMM calls. A warm call is one of these functions and one call into the binding."""

import torch
from torch.compiler import is_dynamo_compiling

import pytk._C as _C
import pytk._ops.exported_v1  # noqa: F401
from pytk._ops.call import Call, Scale, gemm_function
from pytk._ops.coded import GROUPED_KEYWORDS, CodedTensor
from pytk._ops.granularity import unambiguous_scales
from pytk._ops.library import dispatch_gemm, general_path

_C._set_general_path(general_path)


def run_call(call: Call) -> torch.Tensor:
    """For callers that put their keywords together. The functions below spare the dictionary."""
    return (dispatch_gemm if is_dynamo_compiling() else _C._gemm)(**call)


@gemm_function
def fp8_gemm(
    x: torch.Tensor,
    w: torch.Tensor,
    out: torch.Tensor | None = None,
    *,
    x_scale: Scale = None,
    w_scale: Scale = None,
    bias: torch.Tensor | None = None,
    out_scale: Scale = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    max_sms: int | None = None,
    x_granularity: str | None = None,
    w_granularity: str | None = None,
) -> torch.Tensor:
    """Computes `((x * x_scale) @ (w * w_scale).mT + bias) * out_scale`, rounded once.

    Args:
        x: `[..., K]`, e4m3 or e5m2. With a batched `w` it is `[L, M, K]`.
        w: `[N, K]` or `[L, N, K]`, e4m3 or e5m2.
        out: `[..., N]` in e4m3, e5m2, bf16, fp16 or fp32. It is allocated if absent, and returned.
        x_scale: a number, or a tensor whose shape says its kind: one element, one for each row, or
            `[M, ceil(K/128)]` for groups of 128.
        w_scale: the same for `w`, or `[ceil(N/128), ceil(K/128)]` for 128 x 128 blocks.
        bias: `[N]`.
        out_scale: a number or one element.
        out_dtype: the type of an allocated `out`; bf16 by default.
        fast_accum: skip the promotion to fp32. Faster, but badly wrong on long one-signed sums.
        batch_invariant: make each row's bits independent of M.
        max_sms: use at most this many SMs.
        x_granularity, w_granularity: "tensor", "row", "group" or "block", for a scale whose shape could mean
            two of these.
    """
    if x_granularity is not None or w_granularity is not None:
        x_scale, w_scale = unambiguous_scales(x, w, x_scale, w_scale, x_granularity, w_granularity)
    return (dispatch_gemm if is_dynamo_compiling() else _C._gemm)(
        x=x, w=w, x_scale=x_scale, w_scale=w_scale, bias=bias, out_scale=out_scale, out_dtype=out_dtype,
        fast_accum=fast_accum, batch_invariant=batch_invariant, max_sms=max_sms, only_fp8=True, out=out,
    )  # fmt: skip


@gemm_function
def gemm(
    x: torch.Tensor,
    w: torch.Tensor,
    out: torch.Tensor | None = None,
    *,
    x_scale: Scale = None,
    w_scale: Scale = None,
    bias: torch.Tensor | None = None,
    out_scale: Scale = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    max_sms: int | None = None,
    x_granularity: str | None = None,
    w_granularity: str | None = None,
) -> torch.Tensor:
    """`fp8_gemm` for fp16, bf16, int8 and FP8 inputs.

    The default output type is the inputs' own for fp16 and bf16. For int8 it is int32, which is exact, or
    bf16 where a scale or a bias is given. Only FP8 has a less accurate mode for `fast_accum` to choose.
    """
    if x_granularity is not None or w_granularity is not None:
        x_scale, w_scale = unambiguous_scales(x, w, x_scale, w_scale, x_granularity, w_granularity)
    return (dispatch_gemm if is_dynamo_compiling() else _C._gemm)(
        x=x, w=w, x_scale=x_scale, w_scale=w_scale, bias=bias, out_scale=out_scale, out_dtype=out_dtype,
        fast_accum=fast_accum, batch_invariant=batch_invariant, max_sms=max_sms, out=out,
    )  # fmt: skip


@gemm_function
def grouped_gemm(
    x: torch.Tensor,
    w: torch.Tensor,
    offsets: torch.Tensor,
    out: torch.Tensor | None = None,
    *,
    x_scale: Scale = None,
    w_scale: Scale = None,
    bias: torch.Tensor | None = None,
    out_scale: Scale = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    max_sms: int | None = None,
    x_granularity: str | None = None,
    w_granularity: str | None = None,
) -> torch.Tensor:
    """`gemm` of each group of rows of `x` with its own matrix of `w`, in one launch.

    Args:
        x: `[rows, K]`, with the groups one after another and unpadded.
        w: `[G, N, K]`. `w_scale` and `bias` gain a leading G too. A `QuantizedTensor` brings its own scales,
            and takes a float `x`, which is quantised as its scheme says.
        offsets: int32 `[G]` on x's device: the row at which each group ends. An offset below an earlier one
            gives an empty group, and one past the end counts as the end.
        out: `[rows, N]`. Rows after the last group are left alone, or are zero where pytk allocates it.
    """
    if offsets is None:
        raise TypeError("offsets must be a torch.Tensor; got NoneType")
    if x_granularity is not None or w_granularity is not None:
        x_scale, w_scale = unambiguous_scales(x, w, x_scale, w_scale, x_granularity, w_granularity)
    run = dispatch_gemm if is_dynamo_compiling() else _C._gemm
    if w_scale is None and isinstance(w, CodedTensor):
        operands = {"x": x, "x_scale": x_scale} | GROUPED_KEYWORDS[type(w)](w, x, x_scale)
        if out is None and out_dtype is None and isinstance(x, torch.Tensor) and x.element_size() > 1:
            out_dtype = x.dtype
        return run(
            **operands, offsets=offsets, bias=bias, out_scale=out_scale, out_dtype=out_dtype,
            fast_accum=fast_accum, batch_invariant=batch_invariant, max_sms=max_sms, out=out,
        )  # fmt: skip
    return run(
        x=x, w=w, x_scale=x_scale, w_scale=w_scale, offsets=offsets, bias=bias, out_scale=out_scale,
        out_dtype=out_dtype, fast_accum=fast_accum, batch_invariant=batch_invariant, max_sms=max_sms, out=out,
    )  # fmt: skip
