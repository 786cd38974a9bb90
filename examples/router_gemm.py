"""The router GEMM of DeepSeek-V3: every token against 256 experts. It is a plain pytk.gemm call."""

import torch

import pytk


def run(A: torch.Tensor, B: torch.Tensor) -> torch.Tensor:
    """Returns a new `C[M, 256] = A[M, 7168] @ B[256, 7168].T` in fp16. The inputs may be any views."""
    return pytk.gemm(A, B)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens = torch.randn(64, 7168, device=device, dtype=torch.float16)
    experts = torch.randn(256, 7168, device=device, dtype=torch.float16)
    exact = tokens.double() @ experts.double().T
    print(pytk.explain(pytk.gemm, tokens, experts))
    print(f"relative error {(run(tokens, experts) - exact).norm() / exact.norm():.1e}")
