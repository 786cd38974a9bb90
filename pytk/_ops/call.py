"""One GEMM call's arguments, in the order that the binding reads them."""

from typing import NamedTuple

import torch

Scale = torch.Tensor | float | None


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
    fp8_only: bool = False
    offsets: torch.Tensor | None = None

    def tensors(self) -> list[torch.Tensor]:
        return [argument for argument in self if isinstance(argument, torch.Tensor)]

    def out_shape(self) -> tuple[int, ...]:
        return (*self.x.shape[:-1], *self.w.shape[-2:-1])
