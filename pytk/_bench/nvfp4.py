"""NVFP4 against Humming, against bf16 on operands dequantised beforehand, and against the read floor."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

import pytk
from pytk._bench import peers
from pytk._bench.contest import OURS, Contest, Shape, relative_error, rotated
from pytk._bench.dense import ALLOWED_ERROR, bf16_calls, random_matrices, sample_rows
from pytk._ops.nvfp4.plain import decode
from pytk._timing import timer

Calls = Sequence[Callable[[], torch.Tensor]]


class Operand(NamedTuple):
    codes: torch.Tensor
    scale: torch.Tensor
    global_scale: torch.Tensor

    @classmethod
    def random(cls, *shape: int) -> "Operand":
        return cls(*pytk.quantize_nvfp4(torch.randn(shape, device="cuda", dtype=torch.bfloat16)))

    def values(self) -> torch.Tensor:
        return decode(self.codes, self.scale, torch.float32) * self.global_scale


def nvfp4_bytes(values: int) -> int:
    return values * 9 // 16


def _read_floor(weights: Sequence[Operand]) -> list[Callable[[], None]]:
    from pytk._bench.floor import read

    return rotated(read, [w[:2] for w in weights])


def _humming_call(x: torch.Tensor, w: Operand) -> Callable[[], torch.Tensor]:
    config = {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"}
    layer = (
        peers.humming()
        .layer.HummingLayer(len(w.codes), x.shape[1], config, pad_n_to_multiple=128, torch_dtype=x.dtype)
        .cuda()
    )
    layer.load_from_tensors(
        {"weight": w.codes.view(torch.int32), "weight_scale": w.scale, "weight_scale_2": w.global_scale[None]}
    )
    layer.transform()
    return partial(
        layer, x, x.new_empty(len(x), len(w.codes)), tuning_config=peers.humming_choice(layer, len(x))
    )


def _contest(contestants: dict[str, Calls], x: torch.Tensor, weights: Sequence[Operand]) -> Contest:
    (m, k), rows, w = x.shape, sample_rows(len(x)), weights[0].values()
    exact = x[rows].double() @ w.double().T
    return Contest(
        contestants,
        error=lambda out: relative_error(out[rows], exact),
        allowed_error=ALLOWED_ERROR,
        flops=2 * m * len(w) * k,
        input_bytes=nvfp4_bytes(w.numel()),
        floor=_read_floor(weights),
    )


def both_packed(shape: Shape) -> Contest:
    m, n, k = shape
    count = timer.sets_to_rotate(nvfp4_bytes((m + n) * k))
    xs, weights = ([Operand.random(rows, k) for _ in range(count)] for rows in (m, n))
    ours: Calls = [
        partial(
            pytk.nvfp4_gemm,
            x.codes,
            w.codes,
            x.codes.new_empty(m, n, dtype=torch.bfloat16),
            x_scale=x.scale,
            w_scale=w.scale,
            global_scale=x.global_scale * w.global_scale,
        )
        for x, w in zip(xs, weights, strict=True)
    ]
    x = xs[0].values()
    return _contest({OURS: ours, "bf16 mm": bf16_calls(x, weights[0].values())}, x, weights)


def weights_only(
    shape: Shape, against_humming: bool = False, prepacked: bool = True, against_bf16: bool = False
) -> Contest:
    m, n, k = shape
    count = timer.sets_to_rotate(2 * m * k + nvfp4_bytes(n * k))
    xs, weights = random_matrices(count, m, k, torch.bfloat16), [Operand.random(n, k) for _ in range(count)]

    def ours(x: torch.Tensor, w: Operand) -> Callable[[], torch.Tensor]:
        given, scale = (pytk.pack_nvfp4(w.codes, w.scale), None) if prepacked else (w.codes, w.scale)
        return partial(
            pytk.nvfp4_gemm, x, given, x.new_empty(m, n), w_scale=scale, global_scale=w.global_scale
        )

    contestants: dict[str, Calls] = {OURS: list(map(ours, xs, weights))}
    if against_humming and peers.humming():
        contestants["Humming"] = list(map(_humming_call, xs, weights))
    if against_bf16 or len(contestants) == 1:
        contestants["bf16 mm"] = bf16_calls(xs[0], weights[0].values())
    return _contest(contestants, xs[0], weights)


def gemv(shape: Shape) -> Contest:
    m, k, batches = shape
    input_bytes = nvfp4_bytes(batches * m * k)
    matrices = [Operand.random(batches, m, k) for _ in range(timer.sets_to_rotate(input_bytes))]
    b = Operand.random(batches, k)
    exact = (matrices[0].values().double() @ b.values().double()[..., None])[..., 0]
    ours = [
        partial(
            pytk.nvfp4_gemv,
            a.codes,
            b.codes,
            b.codes.new_empty(batches, m, dtype=torch.float16),
            a_scale=a.scale,
            b_scale=b.scale,
            global_scale=a.global_scale * b.global_scale,
        )
        for a in matrices
    ]
    error = partial(relative_error, exact=exact)
    return Contest(
        {OURS: ours}, error, ALLOWED_ERROR, 2 * batches * m * k, input_bytes, _read_floor(matrices)
    )
