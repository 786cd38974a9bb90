"""Calls that pass partial sums through a workspace. test_every_kernel.py runs each kernel that way."""

import oracle
import pytest
import torch
from every_kernel import PAIRINGS, check_every_config, configs, run_forced, streamed
from inputs import E4M3, E5M2, bits, normal, ternary
from plan_oracle import check_on_ternary

import pytk

pytestmark = pytest.mark.gpu


def whole_card_config(call):
    """Most of the card's blocks wait for, or send to, another."""
    return next(config for config in streamed(call) if config.blocks > 100 and config.tile[1] >= 128)


@pytest.mark.parametrize(("m", "n"), [(9, 9001), (1301, 2651)])
@pytest.mark.parametrize("pairing", [pairing for pairing in PAIRINGS if E5M2 not in pairing], ids=str)
def test_the_whole_card_with_and_without_whole_waves(pairing, m, n):
    x, w = pairing.operands(ternary, m, n, 4176, "cuda")
    factors = {**pairing.scales(x, w), "bias": torch.randint(-9, 9, (n,), device="cuda").half()}
    check_every_config(
        pairing.call(x, w, **factors), oracle.gemm(x, w, **factors)[0], torch.float32, streamed
    )


@pytest.mark.parametrize("leftovers", [0, 1, 255, None])
def test_what_the_workspace_held_before_does_not_matter(leftovers):
    """None leaves the last launch's partial sums there, which were for another x."""
    w = ternary(1500, 8192, device="cuda")
    for _ in range(5):
        call = {"x": ternary(700, 8192, device="cuda"), "w": w, "out": torch.empty(700, 1500, device="cuda")}
        config = whole_card_config(call)
        if leftovers is not None:
            torch.full((config.workspace_bytes,), leftovers, dtype=torch.uint8, device="cuda")
        oracle.assert_exact(run_forced(call, config), call["x"], w)


def test_a_graph_keeps_its_workspace_through_replays_and_larger_calls():
    x, w = ternary(700, 8192, device="cuda"), ternary(1500, 8192, device="cuda")
    outs, graph = torch.empty(20, 700, 1500, device="cuda"), torch.cuda.CUDAGraph()
    config = whole_card_config({"x": x, "w": w, "out": outs[0]})
    with torch.cuda.graph(graph):
        for out in outs:
            run_forced({"x": x, "w": w, "out": out}, config)
    for _ in range(3):
        larger = {"x": normal(3000, 8192, device="cuda"), "w": w}
        run_forced(larger, whole_card_config(larger))
        torch.cuda.empty_cache()
        bystander = torch.zeros(config.workspace_bytes, dtype=torch.uint8, device="cuda")
        x.copy_(ternary(700, 8192, device="cuda"))
        graph.replay()
        oracle.assert_exact(outs[0], x, w)
        assert bool((outs == outs[0]).all()) and not bystander.any()


def test_lockstep_is_right_on_an_old_workspace_and_on_two_streams():
    """A wave's inputs are so large that the blocks wait for each other between waves."""
    x, w = (ternary(rows, 12288, device="cuda", dtype=torch.bfloat16) for rows in (4100, 4608))
    call = {"x": x, "w": w, "out_dtype": torch.float32}
    waiting = [config for config in configs(call) if config.workspace_bytes and not config.streams_k]
    assert waiting
    exact, streams = x.double() @ w.double().T, [torch.cuda.Stream() for _ in range(2)]
    torch.cuda.synchronize()
    for config in waiting:
        outs = []
        for leftovers, stream in zip((0, 255, 1, 0), streams * 2, strict=True):
            with torch.cuda.stream(stream):
                torch.full((config.workspace_bytes,), leftovers, dtype=torch.uint8, device="cuda")
                outs.append(run_forced(call, config))
        torch.cuda.synchronize()
        assert all(bool((out == exact).all()) for out in outs), config.name


def test_three_streams_at_once_finish_and_repeat_their_bits():
    """Each launch wants the whole card, so its blocks start at different times."""
    calls = [
        {"x": normal(m, 8192, device="cuda"), "w": normal(n, 8192, device="cuda"), "out_dtype": torch.float32}
        for m, n in ((700, 1500), (700, 1500), (20, 9000))
    ]
    jobs = [(call, whole_card_config(call), torch.cuda.Stream(), []) for call in calls]
    expected = [bits(run_forced(call, config)) for call, config, *_ in jobs]
    for turn in range(60):
        for call, config, stream, outs in jobs:
            with torch.cuda.stream(stream):
                if turn == 0:
                    torch.cuda._sleep(100_000_000)  # lets the queues fill, so that the kernels really overlap
                outs.append(run_forced(call, config))
    torch.cuda.synchronize()
    for (*_, outs), wanted in zip(jobs, expected, strict=True):
        assert all(torch.equal(bits(out), wanted) for out in outs)


def test_a_call_takes_the_workspace_that_explain_states_and_gives_it_back():
    x, w = (normal(rows, 16384, device="cuda", dtype=torch.bfloat16) for rows in (420, 3072))
    call = {"x": x, "w": w, "out": x.new_empty(420, 3072)}
    for config in configs(call)[0], whole_card_config(call):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        run_forced(call, config)
        after = torch.cuda.memory_stats()
        assert after["requested_bytes.all.peak"] - before == config.workspace_bytes
        assert after["requested_bytes.all.current"] == before
    assert pytk.explain(pytk.gemm, **call).workspace == configs(call)[0].workspace_bytes


@pytest.mark.nvcc
@pytest.mark.parametrize("epilogue", ["relu", "max(gate, 0) - 2 * up"])
def test_a_plans_epilogue_gets_whole_sums(epilogue):
    plan = pytk.GemmPlan(E4M3, E4M3, d_dtype=torch.float32, epilogue=epilogue, tile=(128, 256))
    module, (m, n, k) = plan.build(), (132 * 64 + 90, 512, 8192)
    check_on_ternary(plan, module, m, n, k, "cuda")
    a, b = ternary(m, k, device="cuda"), ternary(n, k, device="cuda").T
    torch.cuda.reset_peak_memory_stats()
    out = module.run(a, b)
    assert torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated() >= out.nbytes, "no workspace"
