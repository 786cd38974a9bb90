"""CUTLASS's names for types and layouts, and their meaning in torch."""

import enum
from typing import Any

import numpy as np
import torch


class DataType(enum.Enum):
    """Those that no plan takes are here too, so that a script fails with the plan's reason."""

    e4m3 = torch.float8_e4m3fn
    e5m2 = torch.float8_e5m2
    s8 = torch.int8
    u8 = torch.uint8
    f16 = torch.float16
    bf16 = torch.bfloat16
    f32 = torch.float32
    f64 = torch.float64
    s32 = torch.int32
    void = None


class LayoutType(enum.Enum):
    RowMajor = "row"
    ColumnMajor = "column"


class OpcodeClass(enum.Enum):
    TensorOp = enum.auto()
    Simt = enum.auto()


def torch_dtype(name: str, element: Any) -> torch.dtype | None:
    if isinstance(element, DataType | torch.dtype):
        return element.value if isinstance(element, DataType) else element
    try:
        return torch.from_numpy(np.empty(0, element)).dtype
    except TypeError:
        raise TypeError(f"{name} must be a DataType, or a torch or NumPy dtype; got {element!r}") from None


def check_cc(name: str, cc: object) -> None:
    if cc is not None and cc != 90:
        raise ValueError(f"{name} is {cc!r}, but pytk's kernels are for Hopper, which is 90")
