"""Checks for the calls whose arguments Python reads. The GEMMs' are in the binding."""

import math
from numbers import Real
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

import pytk._C as _C
from pytk._ops.no_gradient import refuse_tangents

WIDE_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def check_type(name: str, dtype: object, allowed: tuple[torch.dtype, ...]) -> None:
    if not isinstance(dtype, torch.dtype) or dtype not in allowed:
        wanted = "one of " * (len(allowed) > 1) + ", ".join([str(one) for one in allowed])
        raise TypeError(f"{name} must be {wanted}; got {dtype!r}")


def check_tensor(name: str, tensor: object, allowed: tuple[torch.dtype, ...]) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor; got {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor; got layout {tensor.layout}")
    if tensor.dtype not in allowed:
        check_type(f"{name}'s dtype", tensor.dtype, allowed)


def check_device(name: str, tensor: torch.Tensor, owner_name: str, owner: torch.Tensor) -> None:
    if tensor.device != owner.device:
        raise ValueError(f"{name} is on {tensor.device}; it must be on {owner_name}'s device, {owner.device}")


def check_beside(name: str, tensor: Any, types: tuple[torch.dtype, ...], shape: Any, x: torch.Tensor) -> None:
    """An optional tensor, which belongs on x's device."""
    if tensor is not None:
        check_tensor(name, tensor, types)
        check_device(name, tensor, "x", x)
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)}; got {list(tensor.shape)}")


def scale_as_tensor(name: str, scale: torch.Tensor | float, data: torch.Tensor) -> torch.Tensor:
    if isinstance(scale, (int, float, Real)) and not isinstance(scale, bool):
        # Beyond these bounds, float32 rounds a number to zero or to infinity.
        size = abs(scale if isinstance(scale, int) else float(scale))
        if size != 0 and (size <= 2.0**-150 or 2.0**128 - 2.0**103 <= size < math.inf):
            raise ValueError(f"{name} is {scale!r}, which is outside float32's range")
        largest = torch.finfo(torch.float32).max
        number = math.copysign(largest, scale) if largest < size < math.inf else float(scale)
        scale = torch.full((), number, dtype=torch.float32, device=data.device)
    check_tensor(name, scale, WIDE_TYPES)
    assert isinstance(scale, torch.Tensor)
    check_device(name, scale, "data", data)
    return scale


def needs_gradient(*given: object) -> bool:
    """Whether autograd records a call of these. Numbers and None are passed over."""
    return torch.is_grad_enabled() and any(isinstance(t, torch.Tensor) and t.requires_grad for t in given)


def needs_dispatcher(name: str, *tensors: torch.Tensor) -> bool:
    if is_dynamo_compiling():
        return True
    if needed := _C._needs_dispatcher(tensors):
        refuse_tangents(list(tensors), name)
    return needed
