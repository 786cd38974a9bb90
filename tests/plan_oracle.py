"""Plans' right answers in float64 NumPy, and random plans."""

import math
import random

import numpy as np
import oracle
import torch
from inputs import E4M3, E5M2, Guarded, ternary

import pytk

INPUTS = [
    (E4M3, E4M3),
    (E4M3, E5M2),
    (E5M2, E4M3),
    *((t, t) for t in (torch.float16, torch.bfloat16, torch.int8)),
]
STORED = [E4M3, E5M2, torch.int8, torch.float16, torch.bfloat16, torch.float32, torch.int32]
# These keep whole numbers whole.
EXACT_EPILOGUES = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "x * 2 if x > 3 else -abs(x)": lambda x: np.where(x > 3, 2 * x, -abs(x)),
    "max(gate, 0) - 2 * up": lambda x: np.maximum(np.split(x, 2, -1)[0], 0) - 2 * np.split(x, 2, -1)[1],
}


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def silu(x):
    return x * (1 + np.tanh(x / 2)) / 2


def before_epilogue(a, b, c=0.0, alpha=1.0, beta=0.0, a_scale=1.0, b_scale=1.0):
    a, b, c, alpha, beta, a_scale, b_scale = map(oracle.values, (a, b, c, alpha, beta, a_scale, b_scale))
    return alpha * (a * a_scale) @ (b * b_scale) + beta * c


def assert_exact(out, expected):
    if not out.is_floating_point():
        expected = np.clip(np.round(expected), torch.iinfo(out.dtype).min, torch.iinfo(out.dtype).max)
    np.testing.assert_array_equal(oracle.values(out), oracle.rounded(expected, out.dtype), strict=True)


def laid_out(layout, *shape, device, dtype):
    if layout == "row":
        return ternary(*shape, device=device, dtype=dtype)
    return ternary(*shape[:-2], shape[-1], shape[-2], device=device, dtype=dtype).mT


def check_on_ternary(plan, module, m, n, k, device, batch=()):
    a = laid_out(plan.a_layout, *batch, m, k, device=device, dtype=plan.a_dtype)
    b = laid_out(plan.b_layout, *batch, k, n, device=device, dtype=plan.b_dtype)
    c = laid_out(plan.c_layout, *batch, m, n, device=device, dtype=plan.c_dtype)
    epilogue = EXACT_EPILOGUES[plan.epilogue]
    plain = module.run(a, b)
    assert plain.dtype == plan.d_dtype and (plain if plan.d_layout == "row" else plain.mT).is_contiguous()
    assert_exact(plain, epilogue(before_epilogue(a, b)))

    scales = {}
    if plan.d_dtype != torch.int32:
        scales = {
            name: 2.0 ** torch.randint(0, 3, shape).to(device)
            for name, shape in (("A_scale", (m, 1)), ("B_scale", (1, n)))
        }
    turn = (lambda t: t) if plan.d_layout == "row" else (lambda t: t.mT)
    guarded = Guarded(*turn(plain).shape, device=device, dtype=plan.d_dtype)
    module.run(a, b, c, 2, -3, out=turn(guarded.out), **scales)
    assert_exact(turn(guarded.out), epilogue(before_epilogue(a, b, c, 2, -3, *scales.values())))
    guarded.assert_untouched_outside()


def random_plan(seed):
    """The first of a seeded stream of settings that is accepted."""
    rng = random.Random(seed)
    fixed = {"epilogue": list(EXACT_EPILOGUES)[seed % 4]}
    while True:
        tile = [rng.choice([64, 128, 192]), 16 * rng.randint(1, 16)]
        rng.shuffle(tile)
        try:
            return pytk.GemmPlan(
                *INPUTS[seed // 4 % len(INPUTS)],
                accumulator_dtype=rng.choice([None, None, torch.float16]),
                c_dtype=rng.choice(STORED),
                d_dtype=rng.choice(STORED),
                **{f"{operand}_layout": rng.choice(["row", "column"]) for operand in "abcd"},
                fast_accum=rng.random() < 0.3,
                tile=[*tile, *rng.choice([[], [], [128], [256], [512]])],
                cluster=rng.choice([None, (1, 1), (2, 1), (1, 2), (1, 1, rng.randint(2, 8))]),
                stages=rng.choice([None, rng.randint(2, 16)]),
                **fixed,
            )
        except (TypeError, ValueError):
            continue
