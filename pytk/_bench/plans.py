"""Plans against the built-in kernels, and fused epilogues against a GEMM followed by torch's own op."""

import functools
from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

import pytk
from pytk._bench.contest import OURS, Contest, Shape, relative_error
from pytk._bench.dense import ALLOWED_ERROR, E4M3, input_sets, sample_rows

_UNFUSED: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: lambda sums: sums,
    "gelu": functional.gelu,
    "swiglu": lambda sums: functional.silu(sums.chunk(2, -1)[0]).mul_(sums.chunk(2, -1)[1]),
}


@functools.cache
def built(epilogue: str | None) -> pytk.GemmModule:
    return pytk.GemmPlan(E4M3, epilogue=epilogue).build()


def planned(shape: Shape, epilogue: str | None = None) -> Contest:
    m, n, k = shape
    sets, rows, activate = input_sets(shape, E4M3, torch.bfloat16), sample_rows(m), _UNFUSED[epilogue]
    one, scale = torch.ones((), device="cuda"), torch.full((), k**-0.5, device="cuda")
    x, w, _ = sets[0]
    exact = activate(x.double()[rows] @ w.double().T * scale)

    def ours_then_op(x: torch.Tensor, w: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        return activate(pytk.fp8_gemm(x, w, out, x_scale=scale))

    def torch_then_op(x: torch.Tensor, w: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        return activate(torch._scaled_mm(x, w.T, scale, one, out_dtype=out.dtype, out=out))

    unfused = {"fp8_gemm + op": ours_then_op, "_scaled_mm + op": torch_then_op}
    peers = unfused if epilogue else {"fp8_gemm": ours_then_op}
    contestants = {
        OURS: [
            partial(built(epilogue).run, x, w.T, out=out.new_empty(m, exact.shape[1]), A_scale=scale)
            for x, w, out in sets
        ],
        **{name: [partial(peer, *tensors) for tensors in sets] for name, peer in peers.items()},
    }
    return Contest(
        contestants,
        lambda out: relative_error(out[rows], exact),
        ALLOWED_ERROR,
        2 * m * n * k,
        x.nbytes + w.nbytes,
    )
