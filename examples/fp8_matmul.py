"""Binds fp8_matmul.cu, checks it against float64 and times it. Without a GPU it only compiles."""

from pathlib import Path

import torch

import pytk


def load() -> pytk.Kernel:
    return pytk.load_kernel(
        Path(__file__).with_name("fp8_matmul.cu"),
        "matmul",
        "A[M, K], B[N, K], scale -> C[M, N]",
        multiple_of={"K": 128},
    )


def main() -> None:
    matmul = load()
    print(f"loaded {matmul}")
    if not torch.cuda.is_available():
        return print("there is no GPU to run it on")
    a, b = torch.randn(2, 4096, 4096, device="cuda").to(torch.float8_e4m3fn)
    c = matmul(a, b, 0.5)
    torch.testing.assert_close(c.double(), 0.5 * a.double() @ b.double().T, rtol=2**-8, atol=0.05)
    print("it agrees with float64")

    graph, calls = torch.cuda.CUDAGraph(), 20
    with torch.cuda.graph(graph):
        for _ in range(calls):
            matmul(a, b, 0.5, c)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    microseconds = start.elapsed_time(end) * 1000 / calls
    print(f"{microseconds:.0f} us, {2 * 4096**3 / microseconds / 1e6:.0f} TFLOPS")


if __name__ == "__main__":
    main()
