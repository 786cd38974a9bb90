"""Seeded random GEMM calls over shapes, strides, types and scales, each checked against the oracle."""

import itertools
import math

import numpy as np
import oracle
import torch
from inputs import (
    E4M3,
    E5M2,
    OUT_TYPES,
    SCALE_TYPES,
    Guarded,
    bits,
    make_scale,
    normal,
    side_by_side,
    ternary,
)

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
    if kind == "group" and rng.random() < 0.5:
        return side_by_side(scale.float()), scale
    return restride(rng, scale), scale


def launch(rng, device, call, *outs):
    """Makes the call as it is, on a stream of its own, or from a graph."""
    way = rng.choice(["plain", "plain", "stream", "graph"]) if device == "cuda" else "plain"
    if way == "plain":
        return call()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        if way == "graph":
            graph.capture_begin()
        result = call()
        if way == "graph":
            graph.capture_end()
            assert all(bool((bits(out) == 255).all()) for out in outs), "the call ran outside the graph"
            graph.replay()
    stream.synchronize()
    return result


def check_gemm(rng, device, limit):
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
    launch(rng, device, lambda: pytk.gemm(x, w, guarded.out, **given), guarded.out)
    oracle.assert_close(guarded.out, x, w, **meant)
    guarded.assert_untouched_outside()
    assert torch.equal(bits(pytk.gemm(x, w, guarded.out.clone(), **given)), bits(guarded.out))


def check_grouped_gemm(rng, device, limit):
    groups, dtype = rng.choice([1, 2, 8, 33]), rng.choice([E4M3, E4M3, E5M2, torch.bfloat16, torch.int8])
    ends = list(
        itertools.accumulate(rng.choice([0, 1, size(rng, 3 * limit // groups)]) for _ in range(groups))
    )
    n, k = size(rng, min(limit, 400)), size(rng, limit)
    x = restride(rng, ternary(ends[-1] + 1, k, device=device, dtype=dtype))
    w = restride(rng, ternary(groups, n, k, device=device, dtype=dtype))
    along_k = dtype in (E4M3, E5M2) and k > 128 and n > 128
    factors = {
        "x_scale": make_scale(x, rng.choice(["tensor", "row", *["group"] * along_k])),
        "w_scale": make_scale(w, rng.choice(["tensor", "row", *["group", "block"] * along_k])),
        "bias": ternary(groups, n, device=device, dtype=rng.choice(SCALE_TYPES)),
    }
    if factors["x_scale"].dim() == 2 and rng.random() < 0.5:
        factors["x_scale"] = side_by_side(factors["x_scale"])
    offsets = torch.tensor(ends, dtype=torch.int32, device=device)
    guarded = Guarded(len(x), n, device=device, dtype=rng.choice(OUT_TYPES))
    launch(rng, device, lambda: pytk.grouped_gemm(x, w, offsets, guarded.out, **factors), guarded.out)
    expected = oracle.rounded(oracle.grouped_gemm(x, w, ends, **factors), guarded.out.dtype)
    np.testing.assert_array_equal(oracle.values(guarded.out[:-1]), expected[:-1])
    assert bool((bits(guarded.out[-1]) == 255).all())
    guarded.assert_untouched_outside()


def check_quantize(rng, device, limit):
    shape = (*rng.choice([(), (), (2,)]), size(rng, min(limit, 300)), size(rng, 8 * limit))
    t = torch.randn(shape) * 2.0 ** torch.randint(-12, 8, (*shape[:-1], 1))
    t = restride(rng, t.to(device, rng.choice(SCALE_TYPES)))
    form = rng.choice([E4M3, E5M2, torch.int8]), rng.choice(["tensor", "row", "group", "block"])
    results = launch(rng, device, lambda: pytk.quantize(t, *form))
    for result, expected in zip(results, oracle.quantize(t, *form), strict=True):
        np.testing.assert_array_equal(oracle.values(result), expected, strict=True)
