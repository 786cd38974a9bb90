"""How a quantised weight enters the calls that take codes and scales as separate arguments."""

from collections.abc import Callable
from typing import Any

import torch


class CodedTensor(torch.Tensor):
    """The base of `pytk.QuantizedTensor`, by which the calls below it recognise one."""


# By each subclass, a function of (w, x, x_scale). It gives w's share of a grouped GEMM's call, and that of a
# float x, which is quantised to suit it. torch.compile would take a method for an op, which returns no dict.
GROUPED_KEYWORDS: dict[type, Callable[[Any, Any, Any], dict[str, Any]]] = {}


@torch.library.custom_op("pytk::codes", mutates_args=())
def _codes(weight: torch.Tensor) -> torch.Tensor:
    raise TypeError("only a QuantizedTensor has codes, and it answers this op itself")


def as_codes(name: str, operand: Any, scale: object) -> Any:
    """A quantised weight's codes, if its scale comes beside it. Any other operand is returned as it is."""
    if not isinstance(operand, CodedTensor):
        return operand
    if scale is None:
        raise TypeError(
            f"{name} is a pytk.QuantizedTensor, whose codes mean nothing without their scale. "
            f"Call pytk.linear, pass an 8-bit or NVFP4 layer's weight_scale too, or use {name}.dequantize() "
            f"for the values or {name}.parts() for the codes"
        )
    return torch.ops.pytk.codes(operand.detach())
