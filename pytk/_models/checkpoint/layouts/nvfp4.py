"""NVFP4, as compressed-tensors and ModelOpt store it."""

import math
from dataclasses import dataclass

import torch

from pytk._formats import Format, Parts
from pytk._models.checkpoint.layouts.base import EXACT, Entries, Layout, Matrix, Shape, finite
from pytk._ops.checks import WIDE_TYPES
from pytk._ops.nvfp4.layouts import BLOCK, SCALE_TYPE

_FOLDED = f"{EXACT}global_scale"


@dataclass(frozen=True)
class Nvfp4(Layout):
    scheme: str = "nvfp4"
    # It writes fp32 scales that have the global scale multiplied in.
    is_folded: bool = False

    leaves = frozenset(
        {"weight", "weight_packed", "weight_shape", "weight_zero_point"}
        | {"weight_scale", "weight_scale_2", "weight_global_scale"}
    )

    def takes(self, leaf: str, dtype: torch.dtype) -> bool:
        return leaf in self.leaves and dtype == torch.uint8

    def fits(self, matrix: Matrix) -> bool:
        n, k = matrix.shape
        return matrix.has_shape("weight_scale", (n, k // BLOCK))

    def read(self, matrix: Matrix) -> Parts:
        matrix.check_symmetric()
        (n, k), leaf = matrix.shape, matrix.codes_leaf
        if k % BLOCK:
            raise ValueError(
                f"{matrix.key(leaf)} is NVFP4, but the layer's {k} inputs are no multiple of {BLOCK}"
            )
        codes = matrix.take(leaf, (torch.uint8,), [(n, k // 2)])
        key, shapes = matrix.key("weight_scale"), [(n, k // BLOCK)]
        if matrix.has(_FOLDED):
            factor = matrix.take(_FOLDED, (torch.float32,), [()])
            scales = (matrix.take("weight_scale", (torch.float32,), shapes) / factor).to(SCALE_TYPE)
            return Parts(codes, finite(key, scales), factor)
        scales = finite(key, matrix.take("weight_scale", (SCALE_TYPE,), shapes))
        # compressed-tensors stores the reciprocal of ModelOpt's global scale.
        divides = leaf == "weight_packed"
        leaf = "weight_global_scale" if divides else "weight_scale_2"
        stored = matrix.take(leaf, WIDE_TYPES, [(), (1,)]).float().reshape(())
        factor = finite(matrix.key(leaf), 1 / stored if divides else stored)
        if (exact := matrix.exact_global_scale) is not None and math.isclose(exact, factor, rel_tol=2**-22):
            factor = factor.new_tensor(exact)
        return Parts(codes, scales, factor)

    def write(self, plain: Parts, format: Format, shape: Shape, dtype: torch.dtype) -> Entries:
        assert plain.global_scale is not None
        codes, scales, factor = plain.data.cpu(), plain.scale.cpu(), plain.global_scale.cpu()
        if self.is_folded:
            return {"weight_packed": codes, "weight_scale": scales.float() * factor, _FOLDED: factor.clone()}
        return {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": 1 / factor[None]}
