import itertools
import random

import numpy as np
import oracle
import pytest
import torch
from inputs import E4M3, E5M2, OUT_TYPES, Guarded, make_scale, ternary
from layer_oracle import SCHEMES, seen_input, stored_weight

import pytk


def int32(values, device):
    return torch.tensor(list(values), dtype=torch.int32, device=device)


def check(x, w, ends, offsets=None, out_type=torch.float32, options=None, **factors):
    """`ends` is where the groups should end, whatever `offsets` says."""
    offsets = int32(ends if offsets is None else offsets, x.device)
    guarded = Guarded(len(x), w.shape[1], device=x.device, dtype=out_type)
    pytk.grouped_gemm(x, w, offsets, guarded.out, **factors, **options or {})
    allocated = pytk.grouped_gemm(x, w, offsets, out_dtype=out_type, **factors, **options or {})
    used, expected = (
        max(ends, default=0),
        oracle.rounded(oracle.grouped_gemm(x, w, ends, **factors), out_type),
    )
    np.testing.assert_array_equal(oracle.values(guarded.out[:used]), expected[:used])
    np.testing.assert_array_equal(oracle.values(allocated), expected)
    assert bool((guarded.out[used:].view(torch.uint8) == 255).all())
    guarded.assert_untouched_outside()


@pytest.mark.parametrize("dtype", [E4M3, E5M2, torch.bfloat16, torch.float16, torch.int8])
def test_empty_groups_first_in_the_middle_and_last(device, dtype):
    x, w = ternary(437, 144, device=device, dtype=dtype), ternary(7, 200, 144, device=device, dtype=dtype)
    out_type = torch.int32 if dtype == torch.int8 else torch.bfloat16
    check(x, w, [0, 1, 131, 131, 436, 437, 437], out_type=out_type)
    check(x, w.mT.contiguous().mT, [0, 0, 17, 17, 300, 301, 301], out_type=out_type)


@pytest.mark.parametrize(
    ("offsets", "ends"),
    [
        ([100, 40, 150, 200], [100, 100, 150, 200]),
        ([-5, 70, -(2**31), 90], [0, 70, 70, 90]),
        ([50, 2**31 - 1, 60, 10**6], [50, 200, 200, 200]),
        ([0, 0, 0, 0], [0, 0, 0, 0]),
    ],
)
def test_offsets_that_decrease_or_pass_the_end(device, offsets, ends):
    x, w = ternary(200, 256, device=device), ternary(4, 72, 256, device=device)
    check(x, w, ends, offsets, x_scale=make_scale(x, "group"), bias=torch.ones(4, 72, device=device))


@pytest.mark.parametrize("seed", range(60))
def test_random_groups_and_scales(device, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    groups = rng.choice([1, 2, 8, 31, 32, 33, 70])
    ends = list(
        itertools.accumulate(
            rng.choice([0, 1, rng.randint(0, 20), rng.randint(0, 3000 // groups)]) for _ in range(groups)
        )
    )
    n, k = rng.choice([8, 130, 256, 391]), rng.choice([48, 256, 400, 1040])
    x, w = (
        ternary(ends[-1] + rng.choice([0, 0, 1, 150]), k, device=device),
        ternary(groups, n, k, device=device),
    )
    factors = {"x_scale": make_scale(x, rng.choice(["tensor", "row", "group"]))}
    factors["w_scale"] = make_scale(w, rng.choice(["tensor", "matrix", "row", "group", "block"]))
    if rng.random() < 0.5:
        factors["bias"] = torch.randint(-4, 5, (groups, n), device=device).half()
    check(x, w, ends, out_type=rng.choice(OUT_TYPES), options={"max_sms": rng.choice([None, 5])}, **factors)


@pytest.mark.parametrize(
    ("rows", "groups", "n", "k"), [(0, 3, 8, 16), (5, 0, 8, 16), (5, 3, 0, 16), (5, 3, 8, 0)]
)
def test_empty_dimensions(device, rows, groups, n, k):
    x, w = ternary(rows, k, device=device), ternary(groups, n, k, device=device)
    check(
        x,
        w,
        [min(rows, 1 + group) for group in range(groups)],
        bias=torch.arange(groups * n, device=device).view(groups, n).float(),
    )


def test_misuse(device):
    x, w, offsets = ternary(20, 32, device=device), ternary(2, 8, 32, device=device), int32([5, 20], device)
    for error, message, arguments, options in [
        (TypeError, "offsets must be torch.int32; got torch.int64", (x, w, offsets.long()), {}),
        (TypeError, "offsets must be a torch.Tensor", (x, w, [5, 20]), {}),
        (TypeError, "offsets must be a torch.Tensor", (x, w, None), {}),
        (ValueError, r"offsets must have shape \[2\]", (x, w, offsets[:1]), {}),
        (ValueError, "offsets is on meta", (x, w, offsets.to("meta")), {}),
        (ValueError, r"w must be \[G, N, K\]", (x, w[0], offsets), {}),
        (ValueError, r"x must be \[rows, K\]", (x[None], w, offsets), {}),
        (
            ValueError,
            r"w_scale has shape \[8\].*\[2, 8\]",
            (x, w, offsets),
            {"w_scale": torch.ones(8, device=device)},
        ),
    ]:
        with pytest.raises(error, match=message):
            pytk.grouped_gemm(*arguments, **options)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_quantised_tensor_brings_its_scales(scheme, device):
    x, floats = torch.randn(70, 272).to(device, torch.bfloat16), torch.randn(3, 136, 272).bfloat16()
    w, ends = pytk.quantize_weight(floats.to(device), scheme), [9, 9, 70]
    out = pytk.grouped_gemm(x, w, int32(ends, device), out_dtype=torch.float32)
    rows = np.split(seen_input(x, scheme), ends[:-1])
    exact = np.concatenate([own @ stored_weight(m, scheme).T for own, m in zip(rows, floats, strict=True)])
    np.testing.assert_allclose(
        oracle.values(out), exact, atol=0.03 if "fp8" in scheme and x.is_cuda else 1e-3
    )
    assert pytk.grouped_gemm(x, w, int32(ends, device)).dtype == x.dtype
    with pytest.raises(ValueError, match="cuts or reorders"):
        pytk.grouped_gemm(x, w[:, :64], int32(ends, device))


def test_compile(device):
    x, w, offsets = ternary(40, 32, device=device), ternary(2, 24, 32, device=device), int32([5, 33], device)
    out = torch.compile(pytk.grouped_gemm, fullgraph=True, backend="aot_eager")(x, w, offsets)
    np.testing.assert_array_equal(oracle.values(out), oracle.grouped_gemm(x, w, [5, 33]))


@pytest.mark.gpu
def test_a_graph_follows_new_offsets():
    x, w, offsets = (
        ternary(600, 256, device="cuda"),
        ternary(3, 264, 256, device="cuda"),
        int32([0, 0, 0], "cuda"),
    )
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = pytk.grouped_gemm(x, w, offsets, out_dtype=torch.float32)
    for ends in ([200, 400, 600], [0, 599, 600], [7, 7, 300]):
        offsets.copy_(int32(ends, "cuda"))
        graph.replay()
        np.testing.assert_array_equal(oracle.values(out), oracle.grouped_gemm(x, w, ends))
