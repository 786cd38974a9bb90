"""Seeded random NVFP4 calls, each checked against the oracle."""

import oracle
import torch
from inputs import E4M3, OUT_TYPES, SCALE_TYPES, Guarded, bits
from nvfp4_oracle import Operand, blocked
from random_calls import launch, restride, size

import pytk

FP4 = torch.float4_e2m1fn_x2
HALVES = [torch.float16, torch.bfloat16]


def random_global_scale(rng, batch, n, device):
    """The argument, and its values as a column."""
    shape = rng.choice([None, (), (n,), *([(*batch, n, 1), (*batch, 1, 1)] if batch else [])])
    if shape is None:
        return 0.37, 0.37
    scale = (torch.rand(shape) + 0.1).to(rng.choice(SCALE_TYPES)).to(device)
    if shape == (n,) == batch:
        scale = scale.expand(*batch, n)[..., None]
    return restride(rng, scale), scale[:, None] if scale.dim() == 1 else scale


def random_operand(rng, *shape, device, may_block=True):
    """Codes and scales in random strides, and their values."""
    codes, scale, _ = pytk.quantize_nvfp4(torch.randn(shape) * torch.rand(*shape[:-1], 1))
    operand = Operand(codes.to(device), (scale.float() / 64).to(E4M3).to(device))
    scale = operand.scale
    if may_block and rng.random() < 0.4:
        scale = blocked(scale, 0x7F)
        scale = rng.choice([scale, scale.flatten()])
    return (
        restride(rng, operand.codes).view(rng.choice([torch.uint8, FP4])),
        restride(rng, scale),
        operand.values(),
    )


def check_nvfp4_gemm(rng, device, limit):
    m, n, k = size(rng, min(limit, 300)), size(rng, 2 * limit), 16 * size(rng, 70)
    x_leading, batch = rng.choice([((), ()), ((), ()), ((2,), ()), ((3,), (3,))])
    w, w_scale, w_values = random_operand(rng, *batch, n, k, device=device)
    given = {"w": pytk.pack_nvfp4(w, w_scale)} if rng.random() < 0.4 else {"w": w, "w_scale": w_scale}
    if rng.random() < 0.4:
        given["x"], given["x_scale"], x = random_operand(
            rng, *x_leading, m, k, device=device, may_block=x_leading == batch
        )
    else:
        x = given["x"] = restride(rng, torch.randn(*x_leading, m, k).to(device, rng.choice(HALVES)))
    given["global_scale"], factor = random_global_scale(rng, batch, n, device)
    given["bias"] = bias = torch.randn(n, device=device)
    given["max_sms"] = rng.choice([None, None, 2])
    guarded = Guarded(
        *x_leading, m, n, device=device, dtype=rng.choice(OUT_TYPES), offset=rng.choice([0, 0, 1])
    )
    launch(rng, device, lambda: pytk.nvfp4_gemm(**given, out=guarded.out), guarded.out)
    oracle.assert_close(guarded.out, x, w_values, w_scale=factor, bias=bias)
    guarded.assert_untouched_outside()
    assert torch.equal(bits(pytk.nvfp4_gemm(**given, out_dtype=guarded.out.dtype)), bits(guarded.out))


def check_nvfp4_gemv(rng, device, limit):
    m, k, batch = size(rng, min(limit, 300)), 16 * size(rng, 1200), rng.choice([(), (1,), (3,)])
    a, a_scale, a_values = random_operand(rng, *batch, m, k, device=device)
    if rng.random() < 0.5:
        b, b_scale, b_values = random_operand(rng, *batch, 1, k, device=device)
    else:
        b_values = torch.randn(*batch, 1, k).to(device, rng.choice(HALVES))
        b, b_scale = restride(rng, b_values)[..., 0, :], None
    global_scale, factor = random_global_scale(rng, batch, m, device)
    guarded = Guarded(*batch, m, 1, device=device, dtype=rng.choice(OUT_TYPES), pitch=rng.choice([1, 3]))
    scales = {"a_scale": a_scale, "b_scale": b_scale, "global_scale": global_scale}
    launch(rng, device, lambda: pytk.nvfp4_gemv(a, b, guarded.out[..., 0], **scales), guarded.out)
    oracle.assert_close(guarded.out.mT, b_values, a_values, w_scale=factor)
    guarded.assert_untouched_outside()
