"""`x @ w.T + bias`. It takes a weight's inner tensors, so no subclass is dispatched."""

from typing import NamedTuple

import torch

from pytk._formats import VARIANTS, Parts
from pytk._ops.call import Call, Scale
from pytk._ops.gemm import run_call


class Product(NamedTuple):
    x: torch.Tensor
    x_scale: Scale  # None for an x in floats
    bias: torch.Tensor | None
    key: str | None  # of the weight's format. Plain values have none, and are `parts.data` alone.
    n: int
    parts: Parts

    def keywords(self) -> Call:
        if self.key is None:
            return {"x": self.x, "w": self.parts.data, "bias": self.bias}
        return VARIANTS[self.key].keywords(self.x, self.x_scale, self.parts, self.n) | {"bias": self.bias}

    @property
    def gemm_may_quantize(self) -> bool:
        """Whether the binding, given x as it is, could choose a GEMM that quantises x itself."""
        quantizes = self.key is not None and self.x_scale is None and VARIANTS[self.key].activations
        return bool(quantizes) and self.x.element_size() == 2

    def gemm(self, dtype: torch.dtype) -> torch.Tensor:
        return run_call(self.keywords() | {"out_dtype": dtype})
