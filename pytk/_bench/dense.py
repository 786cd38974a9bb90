"""Dense GEMM against torch's own calls."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import pytk
from pytk._bench.contest import OURS, Contest, Shape, relative_error, rotated
from pytk._timing import timer

E4M3 = torch.float8_e4m3fn
# Takes x, w and out, makes any views it needs, and returns the call to time.
Entrant = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], Callable[[], torch.Tensor]]
# Rounding to bf16 alone gives 1.7e-3, and fast accumulation up to 3e-3 more.
ALLOWED_ERROR = 6e-3


def called(gemm: Callable[..., torch.Tensor]) -> Entrant:
    return lambda x, w, out: partial(gemm, x, w, out)


def random_matrices(count: int, rows: int, cols: int, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    drawn = torch.randn(count, rows, cols, device="cuda", dtype=torch.float16)
    return ((drawn * 32).clamp_(-127, 127) if dtype == torch.int8 else drawn).to(dtype).unbind()


def input_sets(shape: Shape, dtype: torch.dtype, out_dtype: torch.dtype) -> list[tuple[torch.Tensor, ...]]:
    m, n, k = shape
    count = timer.sets_to_rotate((m + n) * k * dtype.itemsize)
    outs = [torch.empty(m, n, device="cuda", dtype=out_dtype) for _ in range(count)]
    return list(
        zip(random_matrices(count, m, k, dtype), random_matrices(count, n, k, dtype), outs, strict=True)
    )


def sample_rows(m: int) -> torch.Tensor:
    """Enough rows to touch every tile, first and last included."""
    return torch.linspace(0, m - 1, min(m, 512), device="cuda").round().long()


def bf16_calls(x: torch.Tensor, w: torch.Tensor) -> list[partial[torch.Tensor]]:
    """torch's product of these values, over enough copies of them."""
    x, w = x.bfloat16(), w.bfloat16()
    count = timer.sets_to_rotate(x.nbytes + w.nbytes)
    return [
        partial(torch.mm, x.clone(), w.clone().t(), out=x.new_empty(len(x), len(w))) for _ in range(count)
    ]


def dense_contest(
    shape: Shape,
    dtypes: tuple[torch.dtype, torch.dtype],
    contestants: dict[str, Entrant],
    x_scale: torch.Tensor | float = 1.0,
    w_scale: torch.Tensor | float = 1.0,
    with_floor: bool = False,
) -> Contest:
    """The scales are those that the contestants apply, in a form that broadcasts against x and w."""
    m, n, k = shape
    sets, rows = input_sets(shape, *dtypes), sample_rows(m)
    x, w, _ = sets[0]
    exact = (x.double() * x_scale)[rows] @ (w.double() * w_scale).T
    floor = []
    if with_floor:
        from pytk._bench.floor import read

        floor = rotated(read, [tensors[:2] for tensors in sets])
    return Contest(
        contestants={name: [entrant(*tensors) for tensors in sets] for name, entrant in contestants.items()},
        error=lambda out: relative_error(out[rows], exact),
        allowed_error=0 if dtypes[1] == torch.int32 else ALLOWED_ERROR,
        flops=2 * m * n * k,
        input_bytes=x.nbytes + w.nbytes,
        floor=floor,
    )


def fp8(
    shape: Shape, row_scales: bool = False, fast_accum: bool = False, with_floor: bool = False
) -> Contest:
    x_scale, w_scale = (
        torch.rand((rows, 1) if row_scales else (), device="cuda") + 0.5 for rows in shape[:2]
    )
    peer_options: dict[str, Any] = {"out_dtype": torch.bfloat16, "use_fast_accum": fast_accum}
    contestants: dict[str, Entrant] = {
        OURS: called(partial(pytk.fp8_gemm, x_scale=x_scale, w_scale=w_scale, fast_accum=fast_accum)),
        "_scaled_mm": lambda x, w, out: partial(
            torch._scaled_mm, x, w.t(), x_scale, w_scale.t(), out=out, **peer_options
        ),
    }
    return dense_contest(shape, (E4M3, torch.bfloat16), contestants, x_scale, w_scale, with_floor)


def half(shape: Shape, dtype: torch.dtype, with_floor: bool = False) -> Contest:
    contestants: dict[str, Entrant] = {
        OURS: called(pytk.gemm),
        "mm": lambda x, w, out: partial(torch.mm, x, w.t(), out=out),
    }
    return dense_contest(shape, (dtype, dtype), contestants, with_floor=with_floor)


def int8(shape: Shape, with_floor: bool = False) -> Contest:
    def int_mm(x: torch.Tensor, w: torch.Tensor, out: torch.Tensor) -> Callable[[], torch.Tensor]:
        if len(x) > 16:
            return partial(torch._int_mm, x, w.t(), out=out)
        # It takes no fewer than 17 rows. The padding is not counted against it.
        padded_x, padded_out = (torch.cat([t, t.new_zeros(32 - len(t), t.shape[1])]) for t in (x, out))
        return lambda: torch._int_mm(padded_x, w.t(), out=padded_out)[: len(x)]

    contestants: dict[str, Entrant] = {
        OURS: called(pytk.gemm),
        "_int_mm": int_mm,
    }
    return dense_contest(shape, (torch.int8, torch.int32), contestants, with_floor=with_floor)
