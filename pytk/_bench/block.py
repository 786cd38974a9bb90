"""FP8 with 1 x 128 scales on x and 128 x 128 scales on w, and the quantisers that make them."""

from functools import partial

import torch
from torch.nn import functional

import pytk
from pytk._bench import peers
from pytk._bench.contest import OURS, Contest, Shape, relative_error, rotated
from pytk._bench.dense import E4M3, Entrant, called, dense_contest, random_matrices
from pytk._ops.plain import GROUP, spread
from pytk._timing import timer


def block_scaled(shape: Shape, with_floor: bool = False) -> Contest:
    m, n, k = shape
    x_scale = (torch.rand(k // GROUP, m, device="cuda") + 0.5).T
    w_scale = torch.rand(-(-n // GROUP), k // GROUP, device="cuda") + 0.5
    aligned_x_scale = peers.rows_side_by_side(x_scale)
    # cuBLASLt reads w's scales as if each row had a multiple of four.
    padded_w_scale = functional.pad(w_scale, (0, -w_scale.shape[1] % 4)).T

    def torch_gemm(x: torch.Tensor, w: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        kinds = functional.ScalingType
        return functional.scaled_mm(
            x, w.T, x_scale, kinds.BlockWise1x128, padded_w_scale, kinds.BlockWise128x128
        )

    def deep_gemm(x: torch.Tensor, w: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        peers.deep_gemm().fp8_gemm_nt((x, aligned_x_scale), (w, w_scale), out, compiled_dims="nk")
        return out

    contestants: dict[str, Entrant] = {OURS: called(partial(pytk.fp8_gemm, x_scale=x_scale, w_scale=w_scale))}
    if m % 4 == 0:  # cuBLASLt takes no other M
        contestants["scaled_mm"] = called(torch_gemm)
    if peers.deep_gemm():
        contestants["DeepGEMM"] = called(deep_gemm)
    scales = spread(x_scale, m, k), spread(w_scale, n, k)
    return dense_contest(
        shape, (E4M3, torch.bfloat16), contestants, *scales, with_floor or len(contestants) == 1
    )


def quantizer(shape: Shape, granularity: str) -> Contest:
    """Against a device copy that moves as many bytes: two read and one written for each element."""
    rows, cols = shape
    inputs = random_matrices(timer.sets_to_rotate(2 * rows * cols), rows, cols, torch.bfloat16)
    moved = 3 * rows * cols // 4
    copies = [(torch.empty_like(t.view(-1)[:moved]), t.view(-1)[:moved]) for t in inputs]

    def error(result: torch.Tensor | tuple[torch.Tensor, torch.Tensor]) -> float:
        if isinstance(result, torch.Tensor):
            return relative_error(result, copies[0][1].double())
        return relative_error(
            result[0].float() * spread(torch.atleast_2d(result[1]), rows, cols), inputs[0].double()
        )

    contestants = {
        OURS: rotated(pytk.quantize, [(t, E4M3, granularity) for t in inputs]),
        "copy": rotated(torch.Tensor.copy_, copies),
    }
    # Three mantissa bits leave an error of 2.7%.
    return Contest(contestants, error, allowed_error=0.03, flops=0, input_bytes=2 * rows * cols)
