"""Low-precision matrix multiplication on NVIDIA Hopper, from PyTorch."""

from pytk._ops.explain import Explanation, explain
from pytk._ops.gemm import fp8_gemm, gemm, grouped_gemm
from pytk._ops.quantize import dequantize, quantize

__all__ = ["Explanation", "dequantize", "explain", "fp8_gemm", "gemm", "grouped_gemm", "quantize"]
__version__ = "0.1.0"
