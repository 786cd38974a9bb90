"""Seeded random GEMM calls over shapes, strides, types and scales, each checked against the oracle."""

import math
import random

import oracle
import torch
from inputs import E4M3, E5M2, OUT_TYPES, SCALE_TYPES, Guarded, bits, make_scale, normal

import pytk


def size(rng, limit):
    """Mostly near a tile's edge, where faults live."""
    near_edge = rng.choice([16, 64, 128, 176, 256, 512]) + rng.randint(-1, 1)
    return min(limit, rng.choice([near_edge, near_edge, rng.randint(1, 20), rng.randint(1, limit)]))


def restride(rng, tensor):
    """The same values in a random layout, surrounded by NaN."""
    if tensor.dim() == 0 or rng.random() < 0.3:
        return tensor
    order = list(range(tensor.dim()))
    if rng.random() < 0.3:
        rng.shuffle(order)
    shape = [tensor.shape[dim] for dim in order]
    padded = [extent + rng.choice([0, 0, 3]) for extent in shape]
    if rng.random() < 0.7:
        padded[-1] = -(-padded[-1] // 16) * 16
    offset = rng.choice([0, 0, 0, 16, 1])
    count = (math.prod(padded) + offset) * tensor.element_size()
    parent = torch.full((count,), 255, dtype=torch.uint8, device=tensor.device).view(tensor.dtype)
    view = parent[offset:].view(padded)[tuple(slice(extent) for extent in shape)]
    return view.permute([order.index(dim) for dim in range(tensor.dim())]).copy_(tensor)


def random_scale(rng, operand, kinds_along_k):
    """The argument, and the same scale in a form that broadcasts against its operand."""
    kind = rng.choice(["none", "number", "tensor", "row", "row", *kinds_along_k])
    if kind in ("none", "number"):
        number = rng.uniform(0.1, 1)
        return (None, 1.0) if kind == "none" else (number, number)
    shape = make_scale(operand, kind).shape
    if kind == "block" and shape[-2:] == (1, operand.shape[-2]):
        shape = ()  # it could also mean row scales
    scale = (torch.rand(shape) + 0.1).to(rng.choice(SCALE_TYPES)).to(operand.device)
    return restride(rng, scale), scale


def check_random_call(seed, device, limit):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    x_type = rng.choice([E4M3, E4M3, E4M3, E5M2, torch.float16, torch.bfloat16, torch.int8])
    w_type = rng.choice([E4M3, E4M3, E5M2]) if x_type in (E4M3, E5M2) else x_type
    m, n, k = (size(rng, limit) for _ in range(3))
    x_leading, w_leading = rng.choice([((), ()), ((), ()), ((2,), ()), ((2, 2), ()), ((3,), (3,))])
    x = restride(rng, normal(*x_leading, m, k, device=device, dtype=x_type))
    w = restride(rng, normal(*w_leading, n, k, device=device, dtype=w_type))

    given, meant = {}, {}
    given["x_scale"], meant["x_scale"] = random_scale(rng, x, ["group"] * (x_type in (E4M3, E5M2)))
    given["w_scale"], meant["w_scale"] = random_scale(rng, w, ["group", "block"] * (x_type in (E4M3, E5M2)))
    if rng.random() < 0.5:
        given["bias"] = meant["bias"] = restride(rng, torch.randn(n).to(rng.choice(SCALE_TYPES)).to(device))
    if rng.random() < 0.3 or x_type == torch.int8:
        given["out_scale"] = meant["out_scale"] = rng.choice([2.0**-9, torch.tensor(0.003, device=device)])
    given["fast_accum"] = meant["fast_accum"] = rng.random() < 0.3
    given["batch_invariant"] = device == "cuda" and rng.random() < 0.2
    given["max_sms"] = rng.choice([None, None, None, 1, 3, 50])

    layout = rng.choice([{}, {}, {"pitch": n}, {"offset": 1}])
    guarded = Guarded(*x_leading, m, n, device=device, dtype=rng.choice(OUT_TYPES), **layout)
    pytk.gemm(x, w, guarded.out, **given)
    oracle.assert_close(guarded.out, x, w, **meant)
    guarded.assert_untouched_outside()
    assert torch.equal(bits(pytk.gemm(x, w, guarded.out.clone(), **given)), bits(guarded.out))
