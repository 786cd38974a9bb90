"""INT4 and MXFP4 against Humming with the same types, or against bf16. Quantising x is timed too."""

from functools import partial

import torch

import pytk
from pytk._bench import peers
from pytk._bench.contest import OURS, Contest, Shape, relative_error, rotated
from pytk._bench.dense import ALLOWED_ERROR, bf16_calls, random_matrices, sample_rows
from pytk._bench.weights import Weight
from pytk._timing import timer

# Rounding x to e4m3 leaves 2.7%.
_ALLOWED_WITH_FP8 = 0.03


def four_bit(shape: Shape, scheme: str, against_humming: bool = True) -> Contest:
    from pytk._bench.floor import read

    m, n, k = shape
    count = timer.sets_to_rotate(2 * m * k + n * k // 2)
    xs, weights = (
        random_matrices(count, m, k, torch.bfloat16),
        [Weight.random(scheme, n, k) for _ in range(count)],
    )
    rows, values = sample_rows(m), weights[0].values()
    exact = xs[0][rows].double() @ values.T
    sets = [(x, w, x.new_empty(m, n)) for x, w in zip(xs, weights, strict=True)]
    contestants = {OURS: [partial(pytk.linear, x, w.for_pytk(), out=out) for x, w, out in sets]}
    if against_humming and peers.humming():
        contestants["Humming"] = [
            partial(layer := w.for_humming(), x, out, tuning_config=peers.humming_choice(layer, m))
            for x, w, out in sets
        ]
    else:
        contestants["bf16 mm"] = bf16_calls(xs[0], values)
    return Contest(
        contestants,
        error=lambda out: relative_error(out[rows], exact),
        allowed_error=_ALLOWED_WITH_FP8 if scheme.endswith("fp8") else ALLOWED_ERROR,
        flops=2 * m * n * k,
        input_bytes=n * k // 2,
        floor=rotated(read, [w[:2] for w in weights]),
    )
