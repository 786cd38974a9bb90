"""Problems that run as two launches. Each operand, scale and bias must be divided where the output is."""

import oracle
import pytest
import torch
from every_kernel import PAIRINGS, check_every_config, nvfp4_call, with_tails
from inputs import E4M3, E5M2, make_scale, powers_of_two, ternary
from plan_oracle import check_on_ternary

import pytk

pytestmark = pytest.mark.gpu

SHAPES = [(1301, 651), (403, 1811), (1043, 1070)]
K = 4176


def check_tails(problems):
    axes = set()
    for call, x, w, factors in problems:
        # Some of the problems fill their last wave on every one of those machines.
        if ways := with_tails(call | {"out_dtype": torch.bfloat16}):
            check_every_config(call, oracle.gemm(x, w, **factors)[0], torch.bfloat16, with_tails)
            axes |= {way.tail_origin.index(0) for way in ways}
    assert axes == {0, 1}


@pytest.mark.parametrize("pairing", [f for f in PAIRINGS if E5M2 not in f], ids=str)
def test_dense_types(pairing):
    def problem(m, n, batch):
        x, w = pairing.operands(ternary, m, n, K, "cuda", batch, batch)
        factors = {**pairing.scales(x, w), "bias": torch.randint(-9, 9, (n,), device="cuda").half()}
        if pairing.variant == "block" and batch:
            factors |= {"x_scale": make_scale(x, "group"), "w_scale": make_scale(w, "group")}
        return pairing.call(x, w, **factors), x, w, factors

    check_tails(problem(*shape, batch) for shape in SHAPES for batch in ((), (2,)))


@pytest.mark.parametrize("layout", ["linear", "blocked", "prepacked"])
def test_nvfp4_weights(layout):
    def problem(m, n, batch):
        call, x, w = nvfp4_call(torch.bfloat16, layout, batch, m, n, K, "cuda")
        factors = {"w_scale": powers_of_two(n, 1, device="cuda"), "bias": powers_of_two(n, device="cuda")}
        return call | {"global_scale": factors["w_scale"], "bias": factors["bias"]}, x, w, factors

    check_tails(problem(*shape, batch) for shape in SHAPES for batch in ((), (2,)))


@pytest.mark.parametrize(("m", "n"), [(132 * 128 + 8, 256), (128, 132 * 256 + 8)])
def test_the_public_call_in_a_graph(m, n):
    x = ternary(m, 2048, device="cuda", dtype=torch.bfloat16)
    w = ternary(2048, n, device="cuda", dtype=torch.bfloat16).T
    out, graph = torch.empty(n, m, device="cuda").T, torch.cuda.CUDAGraph()
    assert pytk.explain(pytk.gemm, x, w, out).rest
    with torch.cuda.graph(graph):
        pytk.gemm(x, w, out)
    out.fill_(torch.nan)
    graph.replay()
    oracle.assert_exact(out, x, w)


@pytest.mark.nvcc
@pytest.mark.parametrize("epilogue", ["relu", "max(gate, 0) - 2 * up"])
def test_a_plans_tail_launch_takes_its_share_of_c(epilogue):
    plan = pytk.GemmPlan(E4M3, E4M3, d_dtype=torch.float32, epilogue=epilogue, tile=(128, 256))
    module = plan.build()
    for m, n in (132 * 64 + 90, 512), (250, 66 * 256 + 288):
        check_on_ternary(plan, module, m, n, 4096, "cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as recorded:
        module.run(ternary(132 * 64 + 90, 4096, device="cuda"), ternary(512, 4096, device="cuda").T)
        torch.cuda.synchronize()
    assert sum("overlap_kernel" in event.name for event in recorded.events()) == 2
