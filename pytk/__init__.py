"""Low-precision matrix multiplication on NVIDIA Hopper, from PyTorch."""

from pytk._ops.explain import Explanation, explain
from pytk._ops.gemm import fp8_gemm, gemm, grouped_gemm
from pytk._ops.nvfp4.gemm import nvfp4_gemm, nvfp4_gemv
from pytk._ops.nvfp4.layouts import from_blocked_scales, to_blocked_scales
from pytk._ops.nvfp4.packed import PackedNvfp4, pack_nvfp4
from pytk._ops.nvfp4.quantize import dequantize_nvfp4, quantize_nvfp4
from pytk._ops.quantize import dequantize, quantize

__all__ = [
    "Explanation",
    "PackedNvfp4",
    "dequantize",
    "dequantize_nvfp4",
    "explain",
    "fp8_gemm",
    "from_blocked_scales",
    "gemm",
    "grouped_gemm",
    "nvfp4_gemm",
    "nvfp4_gemv",
    "pack_nvfp4",
    "quantize",
    "quantize_nvfp4",
    "to_blocked_scales",
]
__version__ = "0.1.0"
