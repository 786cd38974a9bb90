"""Check the installation: run one FP8 GEMM and print its error and its speed."""

import argparse
import platform
import time

import torch

import pytk
import pytk._C as _C
from pytk._bench import dense
from pytk._bench.contest import OURS, relative_error
from pytk._build.thunderkittens import COMMIT
from pytk._cli.common import why_no_hopper
from pytk._timing import timer

# Promoted sums are good to 1.3e-4 on normal data.
_ALLOWED_ERROR = 3e-4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def _show(name: str, value: object) -> None:
    print(f"{name:<15}{value}", flush=True)


def _gpu_speed(size: int) -> str:
    contest = dense.fp8((size, size, size))
    times = timer.race(contest.contestants, contest.least_microseconds())
    ours, peer = times.pop(OURS), min(times.values())
    rate = contest.flops / ours / 1e6
    return f"{ours:.1f} us, {rate:.0f} TFLOPS with bf16 output; torch._scaled_mm takes {peer:.1f} us"


def run(arguments: argparse.Namespace) -> int:
    no_hopper = why_no_hopper()
    cuda = f"{_C._cuda_version // 1000}.{_C._cuda_version % 1000 // 10}"
    _show("pytk", f"{pytk.__version__}, with torch {torch.__version__} on Python {platform.python_version()}")
    _show(
        "kernels", f"{len(_C._kernel_names())} for sm_90a, from CUDA {cuda} and ThunderKittens {COMMIT[:10]}"
    )
    if no_hopper:
        _show(
            "device", f"CPU, because {no_hopper}. No kernel runs: this checks only the slow plain-torch path."
        )
    else:
        _show("device", torch.cuda.get_device_name())

    device, size = ("cpu", 1024) if no_hopper else ("cuda", 4096)
    torch.manual_seed(0)
    x, w = torch.randn(2, size, size, device=device).to(torch.float8_e4m3fn)
    out = torch.empty(size, size, device=device)
    _show("job", f"fp8_gemm, {size} x {size} x {size}, e4m3 to fp32")
    print(pytk.explain(pytk.fp8_gemm, x, w, out))
    start = time.perf_counter()
    pytk.fp8_gemm(x, w, out)
    seconds = time.perf_counter() - start
    error = relative_error(out, x.double() @ w.double().T)
    is_right = error <= _ALLOWED_ERROR
    _show("error", f"{error:.1e} relative to float64: {'ok' if is_right else 'WRONG'}")
    _show(
        "speed",
        f"{seconds * 1e3:.0f} ms, {2 * size**3 / seconds / 1e9:.0f} GFLOPS on the CPU"
        if no_hopper
        else _gpu_speed(size),
    )
    return 0 if is_right else 1
