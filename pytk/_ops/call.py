"""One GEMM call's arguments, in the order that the binding reads them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

Scale = torch.Tensor | float | None

# The public call that was made, numbered as in kernels/binding/problem.h.
GEMM, FP8_GEMM, NVFP4_GEMM, NVFP4_GEMV, PLAN, TRANSPOSED_PLAN = range(6)
_RENAMED = {
    NVFP4_GEMM: {"w_scale": "global_scale", "x_blocks": "x_scale", "w_blocks": "w_scale"},
    NVFP4_GEMV: {"x": "b", "w": "a", "w_scale": "global_scale", "x_blocks": "b_scale", "w_blocks": "a_scale"},
}


class GemmCall(NamedTuple):
    x: torch.Tensor
    w: torch.Tensor
    out: torch.Tensor | None = None
    x_scale: Scale = None
    w_scale: Scale = None
    bias: torch.Tensor | None = None
    out_scale: Scale = None
    out_dtype: torch.dtype | None = None
    fast_accum: bool = False
    batch_invariant: bool = False
    max_sms: int | None = None
    function: int = GEMM
    offsets: torch.Tensor | None = None
    # NVFP4's scales for each 16 values. Its global scale is w_scale.
    x_blocks: torch.Tensor | None = None
    w_blocks: torch.Tensor | None = None
    packed_shape: Sequence[int] | None = None  # N and K, where w is prepacked

    def name_of(self, field: str) -> str:
        """What the public call names a field."""
        return _RENAMED.get(self.function, {}).get(field, field)

    def field_named(self, name: str) -> str:
        return next(
            (field for field, public in _RENAMED.get(self.function, {}).items() if public == name), name
        )

    def tensors(self) -> list[torch.Tensor]:
        return [argument for argument in self if isinstance(argument, torch.Tensor)]

    def out_shape(self) -> tuple[int, ...]:
        return (
            *self.x.shape[:-1],
            *(self.w.shape if self.packed_shape is None else self.packed_shape)[-2:-1],
        )
