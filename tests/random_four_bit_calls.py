"""Seeded random calls with INT4 and MXFP4 weights, each checked against the oracle."""

import itertools

import torch
from four_bit_oracle import Plain
from inputs import Guarded, bits
from layer_oracle import FOUR_BIT, assert_output
from random_calls import launch, restride, size

import pytk


def _random_weight(rng, *shape, may_scatter=False):
    scheme = rng.choice(FOUR_BIT)
    group_size = rng.choice([32, 64, 128, 128, -1]) if "int4" in scheme else None
    scattered = may_scatter and group_size in (32, 64, 128) and rng.random() < 0.2
    return Plain.random(scheme, *shape, group_size=group_size, scattered=scattered)


def _random_x(rng, *shape, device):
    return restride(rng, torch.randn(shape).to(device, rng.choice([torch.bfloat16, torch.float16])))


def check_four_bit_linear(rng, device, limit):
    m, n, k = size(rng, min(limit, 400)), size(rng, 2 * limit), size(rng, 2 * limit)
    plain = _random_weight(rng, n, k, may_scatter=True)
    x, w = _random_x(rng, *rng.choice([(), (), (2,)]), m, k, device=device), plain.weight(device)
    bias = rng.choice([None, torch.randn(n, device=device)])
    guarded = Guarded(*x.shape[:-1], n, device=device, dtype=x.dtype, offset=rng.choice([0, 0, 1]))
    launch(rng, device, lambda: pytk.linear(x, w, bias, out=guarded.out), guarded.out)
    assert_output(guarded.out, x, plain.values(), bias, plain.scheme)
    guarded.assert_untouched_outside()
    assert torch.equal(bits(pytk.linear(x, w, bias)), bits(guarded.out))


def check_four_bit_grouped_gemm(rng, device, limit):
    groups = rng.choice([1, 2, 8, 33])
    ends = list(
        itertools.accumulate(rng.choice([0, 1, size(rng, 2 * limit // groups)]) for _ in range(groups))
    )
    n, k = size(rng, 200), size(rng, limit)
    plain = _random_weight(rng, groups, n, k)
    x, w = _random_x(rng, ends[-1] + 1, k, device=device), plain.weight(device)
    offsets = torch.tensor(ends, dtype=torch.int32, device=device)
    guarded = Guarded(len(x), n, device=device, dtype=x.dtype)
    launch(rng, device, lambda: pytk.grouped_gemm(x, w, offsets, guarded.out), guarded.out)
    for start, end, values in zip([0, *ends], ends, plain.values(), strict=False):
        if end > start:
            assert_output(guarded.out[start:end], x[start:end], values, None, plain.scheme)
    assert bool((bits(guarded.out[-1]) == 255).all())
    guarded.assert_untouched_outside()
