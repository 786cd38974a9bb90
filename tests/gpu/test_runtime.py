"""Streams, graphs, threads, memory and large offsets."""

import oracle
import pytest
import torch
from inputs import E4M3, assert_runs, bits, full, normal, ternary

import pytk

pytestmark = pytest.mark.gpu
SHAPES = [(8, 512, 4096), (1024, 1024, 512)]  # one splits K and the other does not


def test_varied_row_scales_never_race():
    x = full(1, 4096, 128, device="cuda")
    index = torch.arange(4096, device="cuda")
    x_scale, w_scale = 2.0 ** (index % 5), 2.0 ** -(index % 7)
    expected, out = 128 * x_scale[:, None] * w_scale, torch.empty(4096, 4096, device="cuda")
    for _ in range(100):
        assert torch.equal(
            pytk.fp8_gemm(x, x, out.fill_(torch.nan), x_scale=x_scale, w_scale=w_scale), expected
        )


@pytest.mark.parametrize(("m", "n", "k"), [*SHAPES, (33, 50, 70)])
def test_a_graph_sees_new_values(m, n, k):
    x, w, scale = full(1, m, k, device="cuda"), full(1, n, k, device="cuda"), torch.ones((), device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = pytk.fp8_gemm(x, w, x_scale=scale, out_dtype=torch.float32)
    graph.replay()
    assert bool((out == k).all())
    x.copy_(full(2, m, k, device="cuda"))
    scale.fill_(4)
    pytk.fp8_gemm(normal(3, 8192, device="cuda"), normal(256, 8192, device="cuda"))
    graph.replay()
    assert bool((out == 8 * k).all())


def test_first_calls_inside_a_capture_and_on_a_new_thread():
    assert_runs("""
        import concurrent.futures, oracle, torch, pytk
        from inputs import ternary
        x, out = ternary(200, 256, device="cuda"), torch.empty(200, 200, device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            pytk.fp8_gemm(x, x, out)
        graph.replay()
        oracle.assert_exact(out, x, x)
        y = ternary(200, 256, device="cuda", dtype=torch.float16)
        concurrent.futures.ThreadPoolExecutor().submit(pytk.gemm, y, y, out).result()
        oracle.assert_exact(out, y, y)
    """)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current():
    x = ternary(200, 256, device="cuda:1")
    oracle.assert_exact(pytk.fp8_gemm(x, x), x, x)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
def test_work_follows_the_current_stream_and_does_not_wait(m, n, k):
    x, later, w = full(0, m, k, device="cuda"), ternary(m, k, device="cuda"), ternary(n, k, device="cuda")
    out, stream = pytk.fp8_gemm(x, w), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        x.copy_(later)
        pytk.fp8_gemm(x, w, out)
    assert not stream.query()
    stream.synchronize()
    oracle.assert_exact(out, later, w)


def test_two_streams_at_once_repeat_their_bits():
    jobs = [
        (normal(16, 7168, device="cuda"), normal(256, 7168, device="cuda"), torch.cuda.Stream())
        for _ in range(2)
    ]
    expected = [bits(pytk.fp8_gemm(x, w, out_dtype=torch.float32)) for x, w, _ in jobs]
    results = [[], []]
    for turn in range(400):
        x, w, stream = jobs[turn % 2]
        with torch.cuda.stream(stream):
            if turn < 2:
                torch.cuda._sleep(50_000_000)  # lets both queues fill, so that the kernels really overlap
            results[turn % 2].append(pytk.fp8_gemm(x, w, out_dtype=torch.float32))
    torch.cuda.synchronize()
    assert all(
        torch.equal(bits(out), wanted) for outs, wanted in zip(results, expected, strict=True) for out in outs
    )


@pytest.mark.parametrize("size", [128, 2048])
@pytest.mark.parametrize("role", ["x", "w"])
def test_each_call_sees_what_the_last_one_wrote(size, role):
    """Consecutive kernels overlap, so an early read or write would show here."""
    shift = torch.eye(size, device="cuda").roll(1, 0).to(E4M3)
    start = ternary(size, size, device="cuda")
    a, b, graph = start.clone(), torch.empty_like(start), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(50):
            a, b = (pytk.fp8_gemm(a, shift, b) if role == "x" else pytk.fp8_gemm(shift, a, b)), a
    graph.replay()
    assert torch.equal(a.float(), start.float().roll((0, 50) if role == "x" else (25, 25), (0, 1)))


@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
def test_aligned_inputs_are_not_copied(m, n, k):
    x, w, out = normal(m, k, device="cuda"), normal(n, k, device="cuda"), torch.empty(m, n, device="cuda")
    scale = torch.ones(n, device="cuda", dtype=torch.bfloat16)
    factors = {"x_scale": 2.0, "w_scale": scale, "bias": scale}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    pytk.fp8_gemm(x, w, out, **factors)
    taken = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    assert taken == pytk.explain(pytk.fp8_gemm, x, w, out, **factors).workspace


@pytest.mark.parametrize("long_side", ["x", "w"])
def test_offsets_past_32_bits(long_side):
    rows = 2**22 + 77
    long = torch.zeros(rows, 1024, dtype=torch.uint8, device="cuda").view(E4M3)
    long[-300:] = ternary(300, 1024, device="cuda")
    short = ternary(1032, 1024, device="cuda")
    if long_side == "x":
        oracle.assert_exact(pytk.fp8_gemm(long, short)[-400:], long[-400:], short)
    else:
        oracle.assert_exact(pytk.fp8_gemm(short, long)[:, -400:], short, long[-400:])


@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
def test_accuracy_matches_cublaslt(draw):
    x, w, one = (
        draw(512, 4096).to(E4M3).cuda(),
        draw(512, 4096).to(E4M3).cuda(),
        torch.ones((), device="cuda"),
    )
    exact = x.double() @ w.double().T

    def error(out):
        return float((out - exact).norm() / exact.norm())

    promoted = error(pytk.fp8_gemm(x, w, out_dtype=torch.float32))
    assert promoted <= 1.02 * error(torch._scaled_mm(x, w.T, one, one, out_dtype=torch.float32))
    assert error(pytk.fp8_gemm(x, w, out_dtype=torch.float32, fast_accum=True)) > 2 * promoted


def test_the_router_example():
    from examples.router_gemm import run

    a, b = (
        normal(901, 2 * 7168, device="cuda", dtype=torch.float16),
        normal(7168, 256, device="cuda", dtype=torch.float16),
    )
    for left, right in [(a[:, :7168], b.T), (a[:5, ::2], b.T.contiguous())]:
        oracle.assert_close(run(left, right), left, right)
