"""Low-precision matrix multiplication on NVIDIA Hopper, from PyTorch."""

# The private names here are those that pickles refer to.
from pytk import nn, train
from pytk._custom.kernel import Kernel, load_kernel
from pytk._jit.messages import CompileError, KernelWarning
from pytk._linear.layer import linear
from pytk._models.checkpoint.buffers import _fill_unsaved_buffers as _fill_unsaved_buffers
from pytk._models.checkpoint.load import load_checkpoint
from pytk._models.convert import quantize_model
from pytk._models.fusion.fuse import fuse
from pytk._models.hf import _new_saver as _new_saver
from pytk._models.hf import from_pretrained
from pytk._moe.layer import moe
from pytk._moe.route import route
from pytk._ops.explain import Explanation, explain
from pytk._ops.gemm import fp8_gemm, gemm, grouped_gemm
from pytk._ops.norm import rms_norm_quantize
from pytk._ops.nvfp4.gemm import nvfp4_gemm, nvfp4_gemv
from pytk._ops.nvfp4.layouts import from_blocked_scales, to_blocked_scales
from pytk._ops.nvfp4.packed import PackedNvfp4, pack_nvfp4
from pytk._ops.nvfp4.quantize import dequantize_nvfp4, quantize_nvfp4
from pytk._ops.quantize import dequantize, quantize
from pytk._plan.module import GemmModule
from pytk._plan.plan import GemmPlan
from pytk._tensor import QuantizedTensor, quantize_weight
from pytk._tensor.tensor import _rebuild_quantized_tensor as _rebuild_quantized_tensor
from pytk._timing.tune import tune

__all__ = [
    "CompileError",
    "Explanation",
    "GemmModule",
    "GemmPlan",
    "Kernel",
    "KernelWarning",
    "PackedNvfp4",
    "QuantizedTensor",
    "dequantize",
    "dequantize_nvfp4",
    "explain",
    "fp8_gemm",
    "from_blocked_scales",
    "from_pretrained",
    "fuse",
    "gemm",
    "grouped_gemm",
    "linear",
    "load_checkpoint",
    "load_kernel",
    "moe",
    "nn",
    "nvfp4_gemm",
    "nvfp4_gemv",
    "pack_nvfp4",
    "quantize",
    "quantize_model",
    "quantize_nvfp4",
    "quantize_weight",
    "rms_norm_quantize",
    "route",
    "to_blocked_scales",
    "train",
    "tune",
]
__version__ = "0.1.0"
