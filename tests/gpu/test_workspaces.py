"""Every call that takes a workspace gives the bits that it gives alone, whatever runs beside it."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from every_kernel import run_forced, streamed
from inputs import ROOT, normal
from moe_oracle import Layer

import pytk

pytestmark = pytest.mark.gpu


def floats(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def stream_k(rows):
    call = {"x": normal(rows, 8192, device="cuda"), "w": normal(1500, 8192, device="cuda")}
    return partial(run_forced, call, next(config for config in streamed(call) if config.blocks > 100))


def with_workspace(*call, **options):
    assert pytk.explain(*call, **options).workspace
    return partial(*call, **options)


def layer(rows):
    w = pytk.quantize_weight(floats(1024, 2048), "fp8")
    return with_workspace(pytk.linear, floats(rows, 2048), w, activation="swiglu")


def packed_x(rows):
    (x, x_scale, _), (w, w_scale, _) = (pytk.quantize_nvfp4(floats(count, 2048)) for count in (rows, 1024))
    return with_workspace(pytk.nvfp4_gemm, x, w, x_scale=x_scale, w_scale=w_scale)


def experts(rows):
    made = Layer(8, 512, 256, "fp8-block", "cuda")
    x, ids, weights = made.inputs(rows, 2)
    return with_workspace(pytk.moe, x, made.gate_up, made.down, ids, weights)


def skinny_experts(rows):
    made = Layer(128, 256, 128, "int4", "cuda")
    x, ids, weights = made.inputs(rows, 2)
    return with_workspace(pytk.moe, x, made.gate_up, made.down, ids, weights)


JOBS = [stream_k, layer, packed_x, experts, skinny_experts]
every_job = pytest.mark.parametrize("make", JOBS)


@every_job
def test_two_streams_at_once(make):
    jobs = [(call := make(700), call(), torch.cuda.Stream(), []) for _ in range(2)]
    torch.cuda.synchronize()
    for turn in range(40):
        for call, _, stream, outs in jobs:
            with torch.cuda.stream(stream):
                if turn == 0:
                    torch.cuda._sleep(50_000_000)  # lets the queues fill, so that the kernels really overlap
                outs.append(call())
    torch.cuda.synchronize()
    assert all(bool((torch.stack(outs) == alone).all()) for _, alone, _, outs in jobs)


@every_job
def test_a_graph_that_was_captured_before_a_larger_call(make):
    call, graph = make(700), torch.cuda.CUDAGraph()
    alone = call()
    with torch.cuda.graph(graph):
        out = call()
    make(3000)()
    torch.cuda.empty_cache()
    bystanders = [torch.zeros(2**size, dtype=torch.uint8, device="cuda") for size in range(10, 26)]
    out.zero_()
    graph.replay()
    assert torch.equal(out, alone) and not torch.cat(bystanders).any()


def repeat(calls, expected):
    for call, alone in zip(calls, expected, strict=True):
        assert bool((torch.stack([call() for _ in range(50)]) == alone).all())


NEIGHBOUR = f"""
import runpy, select, sys
sys.path.insert(0, {str(ROOT / "tests")!r})
test = runpy.run_path({__file__!r})
calls = [make(700) for make in test["JOBS"]]
expected = [call() for call in calls]
print("running", flush=True)
while not select.select([sys.stdin], [], [], 0)[0]:
    test["repeat"](calls, expected)
"""


def test_another_process_on_the_card():
    """The card then stops each kernel wherever it is, even while its blocks wait for each other."""
    calls = [make(700) for make in JOBS]
    expected = [call() for call in calls]
    command, pipe = [sys.executable, "-c", NEIGHBOUR], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as neighbour:
        assert neighbour.stdout.readline() == "running\n"
        for _ in range(20):
            repeat(calls, expected)
    assert neighbour.returncode == 0


@pytest.mark.parametrize("scheme", [None, "fp8-block", "int4"])
def test_80000_tokens_take_ten_times_the_memory_of_8000(scheme):
    made, peaks = Layer(64, 1024, 256, scheme, "cuda"), []
    inputs = made.inputs(80_000, 8)
    for tokens in 8_000, 80_000:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        out = made(*(t[:tokens] for t in inputs))
        peaks.append(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)
    assert 5 * peaks[0] < peaks[1] < 10.1 * peaks[0]
    made.assert_output(*(t[399::400] for t in (out, *inputs)))
