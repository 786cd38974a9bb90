"""One layer: its host time, its fused epilogues, and the norm before it."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import pytk
from pytk._bench.block import quantizer
from pytk._bench.contest import OURS, Contest, Shape, relative_error, rotated
from pytk._bench.dense import E4M3, random_matrices, sample_rows
from pytk._timing import timer

# Quantising x to e4m3 leaves 2.7%, and a gate makes that half as large again.
_ALLOWED_ERROR = 0.05


def host_time(shape: Shape, scheme: str) -> Contest:
    m, n, k = shape
    layer = torch.nn.Linear(k, n, False, "cuda", torch.bfloat16).requires_grad_(False)
    ours, x = pytk.nn.Linear.from_linear(layer, scheme), random_matrices(1, m, k, torch.bfloat16)[0]
    layer.weight.copy_(ours.weight)
    exact = x.double() @ layer.weight.double().T
    contestants = {OURS: [partial(ours, x)], "nn.Linear": [partial(layer, x)]}
    return Contest(contestants, partial(relative_error, exact=exact), _ALLOWED_ERROR, 0, n * k)


def _finished(product: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
    if residual is not None:
        return product + residual
    gate, up = product.chunk(2, -1)
    return functional.silu(gate) * up


def epilogue(shape: Shape, scheme: str) -> Contest:
    """A layer that widens gets SwiGLU, and another a residual. The peer does that in torch afterwards."""
    m, n, k = shape
    count = timer.sets_to_rotate(n * k // 2 + 2 * m * k)
    weights = [
        pytk.quantize_weight(w * k**-0.5, scheme) for w in random_matrices(count, n, k, torch.bfloat16)
    ]
    residuals: Any = [None] * count if n > k else random_matrices(count, m, n, torch.bfloat16)
    sets = list(zip(random_matrices(count, m, k, torch.bfloat16), weights, residuals, strict=True))
    (x, w, residual), rows = sets[0], sample_rows(m)
    exact = _finished(x[rows].double() @ w.dequantize(torch.float64).T, None if n > k else residual[rows])
    activation = "swiglu" if n > k else None
    return Contest(
        contestants={
            OURS: rotated(lambda x, w, added: pytk.linear(x, w, activation=activation, residual=added), sets),
            "unfused": rotated(lambda x, w, added: _finished(pytk.linear(x, w), added), sets),
        },
        error=lambda result: relative_error(result[rows], exact),
        allowed_error=_ALLOWED_ERROR,
        flops=2 * m * n * k,
        input_bytes=n * k // 2,
    )


def norm(shape: Shape, granularity: str) -> Contest:
    """On the quantiser's inputs and against its copy, which moves as many bytes."""
    plain = quantizer(shape, granularity)
    inputs = [call.args[0] for call in plain.contestants[OURS]]  # type: ignore[attr-defined]
    weight = torch.rand_like(inputs[0][0]) + 0.5
    exact = functional.rms_norm(inputs[0].double(), shape[1:], weight.double(), 1e-6)
    calls = rotated(pytk.rms_norm_quantize, [(x, weight, 1e-6, E4M3, granularity) for x in inputs])

    def error(result: Any) -> float:
        is_copy = isinstance(result, torch.Tensor)
        return plain.error(result) if is_copy else relative_error(pytk.dequantize(*result), exact)

    return replace(plain, contestants={**plain.contestants, OURS: calls}, error=error)
