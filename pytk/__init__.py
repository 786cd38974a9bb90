"""Low-precision matrix multiplication on NVIDIA Hopper, from PyTorch."""

from pytk import nn
from pytk._custom.kernel import Kernel, load_kernel
from pytk._jit.messages import CompileError, KernelWarning
from pytk._ops.explain import Explanation, explain
from pytk._ops.gemm import fp8_gemm, gemm, grouped_gemm
from pytk._ops.nvfp4.gemm import nvfp4_gemm, nvfp4_gemv
from pytk._ops.nvfp4.layouts import from_blocked_scales, to_blocked_scales
from pytk._ops.nvfp4.packed import PackedNvfp4, pack_nvfp4
from pytk._ops.nvfp4.quantize import dequantize_nvfp4, quantize_nvfp4
from pytk._ops.quantize import dequantize, quantize
from pytk._plan.module import GemmModule
from pytk._plan.plan import GemmPlan
from pytk.nn._checkpoint.load import load_checkpoint
from pytk.nn._convert import quantize_model

__all__ = [
    "CompileError",
    "Explanation",
    "GemmModule",
    "GemmPlan",
    "Kernel",
    "KernelWarning",
    "PackedNvfp4",
    "dequantize",
    "dequantize_nvfp4",
    "explain",
    "fp8_gemm",
    "from_blocked_scales",
    "gemm",
    "grouped_gemm",
    "load_checkpoint",
    "load_kernel",
    "nn",
    "nvfp4_gemm",
    "nvfp4_gemv",
    "pack_nvfp4",
    "quantize",
    "quantize_model",
    "quantize_nvfp4",
    "to_blocked_scales",
]
__version__ = "0.1.0"
