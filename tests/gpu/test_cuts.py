"""Problems that run as two launches. Each operand, scale and bias must be cut where the output is."""

import oracle
import pytest
import torch
from every_kernel import FAMILIES, check_every_config, cuts, nvfp4_call
from inputs import E4M3, E5M2, make_scale, powers_of_two, ternary
from plan_oracle import check_on_ternary

import pytk

pytestmark = pytest.mark.gpu

SHAPES = [(1301, 651), (403, 1811), (1043, 1070), (2093, 250), (120, 3100)]
K = 2096


def check_cuts(problems):
    axes = set()
    for call, x, w, factors in problems:
        check_every_config(call, oracle.gemm(x, w, **factors)[0], torch.bfloat16, cuts)
        axes |= {way.cut.index(0) for way in cuts(call._replace(out_dtype=torch.bfloat16))}
    assert axes == {0, 1}


@pytest.mark.parametrize("family", [f for f in FAMILIES if E5M2 not in f], ids=str)
def test_dense_types(family):
    def problem(m, n, batch):
        x, w = family.operands(ternary, m, n, K, "cuda", batch, batch)
        factors = {**family.scales(x, w), "bias": torch.randint(-9, 9, (n,), device="cuda").half()}
        if family.variant == "block" and batch:
            factors |= {"x_scale": make_scale(x, "group"), "w_scale": make_scale(w, "group")}
        return family.call(x, w, **factors), x, w, factors

    check_cuts(problem(*shape, batch) for shape in SHAPES for batch in ((), (2,)))


@pytest.mark.parametrize("layout", ["linear", "blocked", "prepacked"])
def test_nvfp4_weights(layout):
    def problem(m, n, batch):
        call, x, w = nvfp4_call(torch.bfloat16, layout, batch, m, n, K, "cuda")
        factors = {"w_scale": powers_of_two(n, 1, device="cuda"), "bias": powers_of_two(n, device="cuda")}
        return call._replace(**factors), x, w, factors

    check_cuts(problem(*shape, batch) for shape in SHAPES for batch in ((), (2,)))


def first_that_is_cut(shapes, k, fast_accum=False):
    def is_cut(m, n):
        x, w = (torch.empty(rows, k, device="cuda", dtype=E4M3) for rows in (m, n))
        return pytk.explain(pytk.fp8_gemm, x, w, fast_accum=fast_accum).rest

    return next(shape for shape in shapes if is_cut(*shape))


TALL, WIDE = [(m, 512) for m in range(8000, 20000, 50)], [(250, n) for n in range(16000, 40000, 96)]


@pytest.mark.parametrize("shapes", [TALL, WIDE], ids=["tall", "wide"])
def test_the_public_call_in_a_graph(shapes):
    m, n = first_that_is_cut(shapes, 4096)
    x, w = ternary(m, 4096, device="cuda"), ternary(n, 4096, device="cuda")
    out, graph = torch.empty(n, m, device="cuda").T, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        pytk.fp8_gemm(x, w, out)
    out.fill_(torch.nan)
    graph.replay()
    oracle.assert_exact(out, x, w)


@pytest.mark.nvcc
@pytest.mark.parametrize("epilogue", ["relu", "max(gate, 0) - 2 * up"])
def test_plans_cut_c_too(epilogue):
    plan = pytk.GemmPlan(E4M3, E4M3, d_dtype=torch.float32, epilogue=epilogue, tile=(128, 256))
    for m, n in (132 * 64 + 90, 512), (250, 66 * 256 + 288):
        check_on_ternary(plan, plan.build(), m, n, 4096, "cuda")
