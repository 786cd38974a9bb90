"""Low-precision matrix multiplication on NVIDIA Hopper, from PyTorch."""

from pytk._ops.explain import Explanation, explain
from pytk._ops.gemm import fp8_gemm, gemm

__all__ = ["Explanation", "explain", "fp8_gemm", "gemm"]
__version__ = "0.1.0"
