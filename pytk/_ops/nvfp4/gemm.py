"""pytk.nvfp4_gemm and pytk.nvfp4_gemv."""

import torch
from torch.compiler import is_dynamo_compiling

import pytk._C as _C
from pytk._ops.call import Scale, gemm_function
from pytk._ops.coded import CodedTensor, as_codes
from pytk._ops.library import dispatch_gemm
from pytk._ops.nvfp4.packed import PackedNvfp4
from pytk._ops.nvfp4.plain import as_16_bit_call
from pytk._ops.run import PLAIN_PATHS, run_gemm

PLAIN_PATHS["nvfp4"] = lambda call, checked: run_gemm(as_16_bit_call(call, checked))


@gemm_function
def nvfp4_gemm(
    x: torch.Tensor,
    w: torch.Tensor | PackedNvfp4,
    out: torch.Tensor | None = None,
    *,
    w_scale: torch.Tensor | None = None,
    x_scale: torch.Tensor | None = None,
    global_scale: Scale = None,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> torch.Tensor:
    """Computes `(x * x_scale) @ (w * w_scale).mT * global_scale + bias` with NVFP4 weights, rounded once.

    Args:
        x: fp16 or bf16 `[..., K]`, or packed e2m1 `[..., K/2]`. With a batched `w` it is `[L, M, ...]`.
        w: packed e2m1 (uint8 or float4_e2m1fn_x2), `[N, K/2]` or `[L, N, K/2]`, or a result of
            `pack_nvfp4`. K is a multiple of 16.
        out: `[..., N]`. It is allocated if absent, and returned.
        w_scale: e4m3, `[..., N, K/16]` or flat in the 128 x 4 blocked layout.
        x_scale: the same, for a packed `x`.
        global_scale: a number, one element or `[N]`. With a packed `x`, it is the product of both operands'.
        bias: `[N]`.
        out_dtype: the type of an allocated `out`; by default x's, or fp16 if `x` is packed.
        batch_invariant: make each row's bits independent of M.
        max_sms: use at most this many SMs.
    """
    w_shape: tuple[int, ...] | None = None
    if isinstance(w, PackedNvfp4):
        if w_scale is not None:
            raise TypeError("w_scale must be None, since a w from pack_nvfp4 holds its own scales")
        w_scale, w_shape, w = w._scales, w._matrix_shape, w._codes
    elif isinstance(w, CodedTensor):
        w, w_shape = as_codes("w", w, w_scale), tuple(w.shape[-2:])
    return (dispatch_gemm if is_dynamo_compiling() else _C._gemm)(
        x=x, w=w, x_scale=x_scale, w_scale=w_scale, w_format="nvfp4", w_shape=w_shape,
        global_scale=global_scale, bias=bias, out_dtype=out_dtype, batch_invariant=batch_invariant,
        max_sms=max_sms, out=out,
    )  # fmt: skip


@gemm_function
def nvfp4_gemv(
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor | None = None,
    *,
    a_scale: torch.Tensor,
    b_scale: torch.Tensor | None = None,
    global_scale: Scale = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """Computes `(a * a_scale) @ (b * b_scale) * global_scale` for a whole batch in one launch.

    Args:
        a: packed e2m1, `[M, K/2]` or `[L, M, K/2]`. K is a multiple of 16.
        b: one vector for each batch: packed `[K/2]` or `[L, K/2]`, or fp16 or bf16 `[K]` or `[L, K]`.
        out: `[M]` or `[L, M]`. It is allocated if absent, and returned.
        a_scale: e4m3, `[..., M, K/16]` or flat in the 128 x 4 blocked layout.
        b_scale: the same, for a packed `b`.
        global_scale: a number, one element or `[M]`.
        out_dtype: the type of an allocated `out`; by default b's, or fp16 if `b` is packed.
    """
    if isinstance(a, PackedNvfp4):
        raise TypeError("a must be in the standard layout; a result of pack_nvfp4 goes to nvfp4_gemm")
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and b.dim() == a.dim() > 1:
        b = b.squeeze(-2)  # a vector may come as a matrix of one row
    return (dispatch_gemm if is_dynamo_compiling() else _C._gemm)(
        x=b, w=a, x_scale=b_scale, w_scale=a_scale, w_format="nvfp4", x_name="b", w_name="a",
        global_scale=global_scale, out_dtype=out_dtype, x_is_vector=True, out=out,
    )  # fmt: skip
