"""The part of CUTLASS's Python interface that GEMM emitter scripts use. See docs/plans.md."""

from pytk.compat.cutlass import emit, epilogue, op
from pytk.compat.cutlass._types import DataType, LayoutType, OpcodeClass
from pytk.compat.cutlass.emit import pytorch
from pytk.compat.cutlass.op import Gemm

__all__ = ["DataType", "Gemm", "LayoutType", "OpcodeClass", "emit", "epilogue", "op", "pytorch"]
