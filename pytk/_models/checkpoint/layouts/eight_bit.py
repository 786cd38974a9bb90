"""FP8 and int8 codes, with a scale for the tensor, for each row or for each block."""

from dataclasses import dataclass

import torch

from pytk._formats import Format, Parts
from pytk._models.checkpoint.layouts.base import Entries, Layout, Matrix, Shape
from pytk._ops.quantize_run import scale_shape


@dataclass(frozen=True)
class EightBit(Layout):
    # How it writes. It reads every form.
    scale_leaf: str = "weight_scale"
    is_packed: bool = False

    leaves = frozenset(
        {"weight", "weight_packed", "weight_shape", "weight_scale", "weight_scale_inv", "weight_zero_point"}
    )

    def takes(self, leaf: str, dtype: torch.dtype) -> bool:
        types = (torch.int8, torch.int32) if self.scheme == "int8" else (torch.float8_e4m3fn,)
        return leaf in self.leaves and dtype in types

    def _scale(self, matrix: Matrix) -> tuple[str, list[tuple[int, ...]]]:
        # Despite its name, the first multiplies too.
        leaf = "weight_scale_inv" if matrix.has("weight_scale_inv") else "weight_scale"
        if self.scheme == "fp8-block":
            return leaf, [scale_shape(matrix.shape, "block")]
        return leaf, [(), (1,), (1, 1), (matrix.shape[0],), (matrix.shape[0], 1)]

    def _codes_shape(self, matrix: Matrix) -> Shape:
        n, k = matrix.shape
        return n, -(-k // matrix.like(matrix.codes_leaf).element_size())

    def fits(self, matrix: Matrix) -> bool:
        leaf, shapes = self._scale(matrix)
        return matrix.has_shape(leaf, *shapes) and matrix.has_shape(
            matrix.codes_leaf, self._codes_shape(matrix)
        )

    def read(self, matrix: Matrix) -> Parts:
        matrix.check_symmetric()
        leaf = matrix.codes_leaf
        codes = matrix.take(leaf, (matrix.like(leaf).dtype,), [self._codes_shape(matrix)])
        if codes.dtype == torch.int32:  # four to a word, each with 128 added
            codes = (codes.view(torch.uint8) ^ 0x80).view(torch.int8)[:, : matrix.shape[1]]
        return Parts(codes, matrix.scales(*self._scale(matrix)))

    def write(self, plain: Parts, format: Format, shape: Shape, dtype: torch.dtype) -> Entries:
        if not self.is_packed:
            return {"weight": plain.data, self.scale_leaf: plain.scale}
        packed = (plain.data.view(torch.uint8) ^ 0x80).view(torch.int32)
        return {"weight_packed": packed, self.scale_leaf: plain.scale, "weight_shape": torch.tensor(shape)}
