import functools
import os
import re

import numpy as np
import oracle
import plan_oracle
import pytest
import torch
from inputs import E4M3, E5M2, bits, normal, ternary
from plan_oracle import before_epilogue, check_on_ternary, gelu, random_plan, silu

import pytk
from pytk._plan.expression import _FUNCTIONS

BF16, FP32 = torch.bfloat16, torch.float32
needs_nvcc = pytest.mark.nvcc


@functools.cache
def built(*types, **settings):
    return pytk.GemmPlan(*types, **settings).build()


def small(**settings):
    return built(E4M3, d_dtype=FP32, tile=(64, 64), **settings)


@pytest.mark.parametrize(
    ("types", "settings", "message"),
    [
        ((FP32,), {}, "a_dtype must be one of"),
        ((E4M3, BF16), {}, "b_dtype must be one of torch.float8_e4m3fn, torch.float8_e5m2"),
        ((torch.int8,), {"accumulator_dtype": FP32}, "accumulator_dtype must be torch.int32"),
        ((BF16,), {"accumulator_dtype": torch.float16}, "accumulator_dtype must be torch.float32"),
        ((E4M3,), {"d_dtype": torch.float64}, "d_dtype must be one of"),
        ((E4M3,), {"d_dtype": torch.int32}, "exact sums of int8"),
        ((torch.int8,), {"epilogue": "gelu"}, "an int32 D is exact"),
        ((E4M3,), {"b_layout": "col"}, "b_layout must be 'row' or 'column'"),
        ((E4M3,), {"tile": (100, 128)}, "a multiple of 16"),
        ((E4M3,), {"tile": (256, 256)}, "one side of 64, 128 or 192"),
        ((E4M3,), {"tile": (192, 176)}, "registers.*fast_accum"),
        ((E4M3,), {"tile": (128, 128, 64)}, "its K must be 128, 256 or 512"),
        ((E4M3,), {"tile": (128, 256), "stages": 5}, "5 stages need .* bytes of shared memory"),
        ((E4M3,), {"tile": 128}, r"tile must be \(M, N\)"),
        ((E4M3,), {"stages": 1}, "stages must be an int from 2 to 16"),
        ((E4M3,), {"cluster": (2, 2)}, "cluster .* is impossible"),
        ((E4M3,), {"cluster": (1, 1, 9)}, "cluster .* is impossible"),
        ((E4M3,), {"epilogue": "x; } evil() {"}, "not a Python expression"),
        ((E4M3,), {"epilogue": "__import__('os')"}, "It must be one of relu"),
        ((E4M3,), {"epilogue": "x.real"}, "It must be one of relu"),
        ((E4M3,), {"epilogue": "max(x)"}, "It must be one of relu"),
        ((E4M3,), {"epilogue": "x * 1e60"}, "outside float32's range"),
        ((E4M3,), {"epilogue": "x * up"}, "either x, or gate and up"),
        *(
            ((E4M3,), {"epilogue": deep}, r"nested more than \d+ deep")
            for deep in ("-" * 500 + "x", "~" * 1500 + "x", "x" + ".a" * 900, "x" + "+x" * 900)
        ),
        ((E4M3,), {"epilogue": "0 < x in 1"}, "It must be one of relu"),
        ((E4M3,), {"epilogue": torch.relu}, "epilogue must be a str"),
        *(
            ((E4M3,), {"name": name}, "name must be an ASCII")
            for name in ("a-b", "../x", "class", "", "1a", "é")
        ),
        ((E4M3,), {"name": "torch"}, "reserved"),
    ],
)
def test_an_impossible_plan_is_refused_with_the_reason(types, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pytk.GemmPlan(*types, **settings)


# Each takes seconds to compile. PYTK_TEST_PLANS asks for more.
@needs_nvcc
@pytest.mark.filterwarnings("ignore::pytk.KernelWarning")
@pytest.mark.parametrize("seed", range(int(os.environ.get("PYTK_TEST_PLANS", 4))))
def test_every_accepted_plan_builds_and_is_exact(seed, device):
    plan = random_plan(seed)
    module = plan.build()
    for m, n, k, batch in (
        (129, 272, 144, ()),
        (3, 38, 7, (2,)),
        (700, 1200, 1100, ()),
        (5, 16, 0, ()),
        (0, 16, 16, ()),
    ):
        check_on_ternary(plan, module, m, n, k, device, batch)


@needs_nvcc
@pytest.mark.parametrize("tile", [(152, 128), (104, 128), (56, 128), (152, 192), (200, 128), (192, 192)])
def test_a_tile_need_not_be_a_built_in_one(tile):
    plan = pytk.GemmPlan(torch.bfloat16, tile=tile)
    assert f"Tiling{{.m = {tile[0]}, .n = {tile[1]}," in plan.source
    if tile[1] != 192:
        assert f".m = {tile[0]}," in pytk.GemmPlan(E4M3, tile=tile).source


@pytest.mark.parametrize("tile", [(64, 176), (128, 112)], ids=["slot", "stage"])
def test_a_tiling_that_fills_shared_memory_gives_up_a_slot_or_a_stage(tile, device):
    plan = pytk.GemmPlan(E4M3, d_dtype=FP32, tile=tile, stages=7)
    check_on_ternary(plan, plan.build(), 300, 528, 2064, device)


@needs_nvcc
@pytest.mark.filterwarnings("error::pytk.KernelWarning")
def test_the_planners_own_tiles_are_exact_and_do_not_spill(device):
    plan = pytk.GemmPlan(E4M3, d_dtype=FP32, c_dtype=BF16, epilogue="max(gate, 0) - 2 * up")
    module = plan.build()
    for m in (1, 30, 90, 129, 600, 2500) if device == "cuda" else (129,):
        for n in 272, 4112:
            check_on_ternary(plan, module, m, n, 1040, device)


@needs_nvcc
@pytest.mark.parametrize("tile", [(128, 256), (128, 176)])
@pytest.mark.parametrize("a_dtype", [E4M3, BF16, torch.int8], ids=str)
def test_wide_tiles_with_an_fp32_d_stay_in_registers(a_dtype, tile):
    log = pytk.GemmPlan(a_dtype, d_dtype=FP32, tile=tile).build().log
    assert set(re.findall(r"(\d+) bytes stack frame", log)) == {"0"}


@needs_nvcc
@pytest.mark.parametrize(
    ("epilogue", "expected"),
    [
        ("gelu", gelu),
        ("swiglu", lambda x: silu(x[:, :136]) * x[:, 136:]),
        (
            "silu(x) + gelu_tanh(x) + clamp(x, -1, 2.0f) ** 2 + fmaxf(tanhf(x), erf(x)) / (1 + exp(-abs(x)))"
            " + log(sqrt(2 + x * x)) + log1p(exp2(min(x, 1))) * rsqrt(pow(pi, sigmoid(x))) + relu(+x)"
            " + where(x >= 1, floor(x), ceil(x)) + round(x)  # a comment ends with its line\n"
            " + (0 < x <= 3 != 2 * x) * 2",
            lambda x: (
                silu(x)
                + x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2
                + np.clip(x, -1, 2) ** 2
                + np.maximum(np.tanh(x), np.vectorize(plan_oracle.math.erf)(x)) / (1 + np.exp(-abs(x)))
                + np.log(2 + x * x) / 2
                + np.log1p(2 ** np.minimum(x, 1)) * np.pi ** (-(1 + np.tanh(x / 2)) / 4)
                + np.maximum(x, 0)
                + np.where(x >= 1, np.floor(x), np.ceil(x))
                + np.round(x)
                + ((x > 0) & (x <= 3) & (x != 1.5)) * 2
            ),
        ),
    ],
    ids=["gelu", "swiglu", "every function"],
)
def test_epilogues_are_good_to_fp32(epilogue, expected, device):
    assert epilogue in ("gelu", "swiglu") or all(name in epilogue for name in _FUNCTIONS)
    a, b = ternary(129, 144, device=device), ternary(272, 144, device=device).T
    c = torch.randint(-2048, 2048, (129, 272), device=device) / 256
    c[0, :3] = torch.tensor([torch.nan, 100, -100])
    out = small(epilogue=epilogue).run(a, b, c, 0.25, 1)
    exact = expected(before_epilogue(a, b, c, 0.25, 1))
    np.testing.assert_allclose(oracle.values(out), exact, rtol=3e-6, atol=3e-6, equal_nan=True)


@needs_nvcc
def test_c_is_not_read_when_beta_is_zero(device):
    a, b = ternary(70, 32, device=device), ternary(32, 80, device=device)
    c = torch.full((70, 80), torch.nan, device=device)
    for beta in 0, torch.zeros((), device=device):
        plan_oracle.assert_exact(small().run(a, b, c, beta=beta), before_epilogue(a, b))


@needs_nvcc
def test_batches_broadcasts_and_an_in_place_c(device):
    a, b = ternary(2, 3, 70, 32, device=device), ternary(32, 80, device=device)
    for c_shape in (80,), (70, 1), (3, 1, 80), (2, 3, 70, 80):
        c = ternary(*c_shape, device=device, dtype=FP32)
        alpha, scale = (
            torch.full((1,), 2, device=device).half(),
            ternary(2, 3, 70, 1, device=device, dtype=BF16),
        )
        expected = before_epilogue(a, b, c, alpha, 4, scale)
        plan_oracle.assert_exact(small()(a, b, c, alpha, 4, A_scale=scale), expected)
    assert small().run(a, b, c, alpha, 4, out=c, A_scale=scale) is c
    plan_oracle.assert_exact(c, expected)
    plan_oracle.assert_exact(small().run(b.T, a[0].mT), before_epilogue(b.T, a[0].mT))


@needs_nvcc
def test_int32_keeps_every_bit(device):
    a, b = (normal(*shape, device=device, dtype=torch.int8).abs() for shape in ((40, 8192), (8192, 48)))
    c = torch.randint(-(2**31), 2**31, (40, 48), device=device).int()
    module = built(torch.int8, b_layout="row", tile=(64, 64))
    for alpha, beta in (1, 0), (3, 0), (-7, 1):
        plan_oracle.assert_exact(module.run(a, b, c, alpha, beta), before_epilogue(a, b, c, alpha, beta))


@needs_nvcc
def test_misuse_is_named_and_leaves_out_alone(device):
    a, b = ternary(8, 32, device=device), ternary(32, 16, device=device)
    buffer = torch.full((9, 16), 7.0, device=device)
    good = {"A": a, "B": b, "out": buffer[:8]}
    for changes, error, message in [
        ({"A": a.to(E5M2)}, TypeError, "A's dtype must be torch.float8_e4m3fn"),
        ({"B": b.T}, ValueError, r"B \[..., K, N\]; got \[8, 32\] and \[16, 32\]"),
        ({"B": b.to("meta")}, ValueError, "B is on meta"),
        ({"beta": 1}, ValueError, "C is None"),
        ({"C": buffer, "beta": 1}, ValueError, "C has shape"),
        ({"C": buffer[1:], "beta": 1}, ValueError, "out overlaps C"),
        ({"C": buffer.half(), "beta": 1}, TypeError, "C's dtype must be torch.float32"),
        ({"alpha": "2"}, TypeError, "alpha must be a number"),
        ({"alpha": 1e60}, ValueError, "alpha is 1e.60"),
        ({"B_scale": torch.ones(8, device=device)}, ValueError, "B_scale must have one element or shape"),
        ({"out": buffer}, ValueError, "out must have shape"),
        ({"out": buffer[:1].expand(8, 16)}, ValueError, "out overlaps itself"),
    ]:
        with pytest.raises(error, match=message):
            small().run(**good | changes)
        assert bool((buffer == 7).all())
    plan_oracle.assert_exact(small().run(**good), before_epilogue(a, b))


@needs_nvcc
@pytest.mark.parametrize("compiled", [False, True])
def test_tracing_and_gradients(compiled, device):
    module = small()

    def layer(a, b, c):
        return module.run(a.to(E4M3), b, c, 0.5, 2) + 1

    if compiled:
        layer = torch.compile(layer, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    b, c = ternary(32, 48, device=device), ternary(48, device=device, dtype=FP32)
    for m, trains in (5, False), (17, False), (70, True):
        a = ternary(m, 32, device=device, dtype=FP32)
        out = layer(a, b, c.requires_grad_(trains))
        plan_oracle.assert_exact(out, before_epilogue(a, b, c, 0.5, 2) + 1)
    with pytest.raises(RuntimeError, match="has no gradient"):
        out.sum().backward()


@pytest.mark.gpu
@needs_nvcc
def test_a_graph_sees_new_values():
    a, b = ternary(70, 32, device="cuda"), ternary(32, 80, device="cuda")
    alpha, graph, module = torch.ones((), device="cuda"), torch.cuda.CUDAGraph(), small()
    with torch.cuda.graph(graph):
        out = module.run(a, b, alpha=alpha)
    alpha.fill_(4), b.copy_(ternary(32, 80, device="cuda"))
    graph.replay()
    plan_oracle.assert_exact(out, before_epilogue(a, b, alpha=4))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16])
def test_the_transposing_copy(dtype):
    from pytk._ops.repack import with_aligned_rows

    for batch, rows, cols, pitch, offset in (1, 1, 1, 16, 0), (3, 130, 257, 272, 0), (2, 515, 70, 71, 1):
        stored = torch.randint(0, 256, (batch, rows, pitch + offset), device="cuda").to(dtype)
        view = stored[..., offset : offset + cols].mT
        assert torch.equal(bits(with_aligned_rows(view)), bits(view))
