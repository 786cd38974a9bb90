"""Seeded random calls of pytk.linear's fused steps and of the norm, each checked against the oracle."""

import itertools

import numpy as np
import oracle
import torch
from inputs import E4M3, E5M2, Guarded, bits
from layer_oracle import ALL_SCHEMES, seen_input
from moe_oracle import GATED, UNGATED
from random_calls import launch, restride, size

import pytk

HALVES = [torch.bfloat16, torch.float16]


def finished(x, w, bias=None, activation=None, residual=None):
    """pytk.linear's exact result, and how far the tensor cores' sums may move it."""
    scheme = getattr(w, "scheme", "nvfp4")
    left = seen_input(x, scheme)
    right = oracle.values(w.dequantize(torch.float64) if hasattr(w, "scheme") else w)
    offset = 0 if bias is None else oracle.values(bias)
    product = left @ right.T + offset
    slack = (np.abs(left) @ np.abs(right).T + np.abs(offset)) * (2.0**-9 if "fp8" in scheme else 2.0**-18)
    if activation in GATED:
        function, centres, slacks = GATED[activation], np.split(product, 2, -1), np.split(slack, 2, -1)
    else:
        function, centres, slacks = UNGATED.get(activation, np.positive), [product], [slack]
    exact = function(*centres)
    moved = [
        np.abs(function(*(c + sign * s for c, s, sign in zip(centres, slacks, signs, strict=True))) - exact)
        for signs in itertools.product((-1, 1), repeat=len(centres))
    ]
    bound = np.max(moved, 0) + 1e-5 * (np.abs(exact) + np.abs(centres[-1])) + 1e-7
    return exact if residual is None else exact + oracle.values(residual), bound


def assert_rounded(out, exact, bound):
    assert out.shape == exact.shape
    np.testing.assert_array_less(
        np.abs(oracle.values(out) - exact),
        bound + oracle.spacing(np.abs(exact) + bound, out.dtype) / 2 + 1e-30,
    )


def assert_quantized(pair, granularity, exact, bound):
    """The scales are those of the exact values, and each code is the nearest, both to within the bound."""
    data, scale = pair
    wanted, least, most = (
        oracle.scale_of(
            torch.from_numpy(np.maximum(np.abs(exact) + sign * bound, 0)), data.dtype, granularity
        )
        for sign in (0, -1, 1)
    )
    assert (data.shape, scale.shape, scale.dtype) == (exact.shape, np.shape(wanted), torch.float32)
    assert np.all((least * (1 - 1e-6) <= oracle.values(scale)) & (oracle.values(scale) <= most * (1 + 1e-6)))
    factor = oracle.full_scale(scale, data)
    step = 1 if data.dtype == torch.int8 else oracle.spacing((np.abs(exact) + bound) / factor, data.dtype)
    np.testing.assert_array_less(
        np.abs(oracle.values(data) * factor - exact), bound + 0.5001 * step * factor + 1e-30
    )


def normed(x, weight, eps):
    """The exact norm, and how far its two roundings to x's type may move it."""
    values, weights = oracle.values(x), oracle.values(weight)
    unit = values / np.sqrt((values**2).mean(-1, keepdims=True) + eps)
    first = oracle.spacing(np.abs(unit) * 1.00001, x.dtype) / 2 * np.abs(weights) + 1e-5 * np.abs(
        unit * weights
    )
    return unit * weights, first + oracle.spacing(np.abs(unit * weights) + first, x.dtype) / 2


def check_linear_steps(rng, device, limit):
    scheme, dtype = rng.choice([None, *ALL_SCHEMES]), rng.choice(HALVES)
    activation = rng.choice([None, None, *GATED, *UNGATED])
    halves, step = 1 + (activation in GATED), rng.choice([1, 16, 128])
    m, width, k = size(rng, limit), -(-size(rng, 4 * limit) // step) * step, size(rng, 400)
    k += -k % rng.choice([1, 16, 16])
    x = restride(rng, torch.randn(*rng.choice([(), (), (2,)]), m, k).to(device, dtype))
    w = (torch.randn(halves * width, k) * k**-0.5).to(device, dtype)
    w = pytk.quantize_weight(w, scheme) if scheme else w
    bias = rng.choice([None, torch.randn(halves * width, device=device)])
    residual = rng.choice([None, restride(rng, torch.randn(*x.shape[:-1], width).to(x))])
    options = {"activation": activation, "residual": residual}
    exact, bound = finished(x, w, bias, **options)
    if granularity := rng.choice([None, None, "row", "group"]):
        options |= {"out_granularity": granularity, "out_dtype": rng.choice([E4M3, E4M3, E5M2, torch.int8])}
        pair = launch(rng, device, lambda: pytk.linear(x, w, bias, **options))
        return assert_quantized(
            pair, granularity, exact, bound + oracle.spacing(np.abs(exact) + bound, dtype) / 2
        )
    guarded = Guarded(*exact.shape, device=device, dtype=dtype, offset=rng.choice([0, 0, 1]))
    launch(rng, device, lambda: pytk.linear(x, w, bias, out=guarded.out, **options), guarded.out)
    assert_rounded(guarded.out, exact, bound)
    guarded.assert_untouched_outside()
    assert torch.equal(bits(pytk.linear(x, w, bias, **options)), bits(guarded.out))


def check_rms_norm(rng, device, limit):
    dtype, granularity = (
        rng.choice([*HALVES, torch.float32]),
        rng.choice(["row", "group"] * 2 + ["tensor", "block"]),
    )
    shape = *rng.choice([(), (3,)]), size(rng, 40), rng.choice([size(rng, limit), rng.randint(1, 20 * limit)])
    x, residual = (
        restride(rng, (torch.randn(shape) * 10 ** rng.uniform(-2, 2)).to(device, dtype)) for _ in "xr"
    )
    weight = restride(
        rng, torch.randn(shape[-1]).to(device, rng.choice([dtype, dtype, *HALVES, torch.float32]))
    )
    residual, eps, narrow = (
        rng.choice([None, residual]),
        rng.choice([1e-6, 0.5]),
        rng.choice([E4M3, E5M2, torch.int8]),
    )
    data, scale, *total = launch(
        rng, device, lambda: pytk.rms_norm_quantize(x, weight, eps, narrow, granularity, residual=residual)
    )
    if residual is not None:
        exact = oracle.rounded(
            oracle.rounded(oracle.values(x) + oracle.values(residual), torch.float32), dtype
        )
        np.testing.assert_array_equal(oracle.values(x := total[0]), exact, strict=True)
    assert_quantized((data, scale), granularity, *normed(x, weight, eps))
