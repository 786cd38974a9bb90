"""MXFP4, as compressed-tensors and gpt-oss store it. Both have pytk's plain layout."""

from dataclasses import dataclass

import torch

from pytk._formats import Format, Parts
from pytk._models.checkpoint.layouts.base import Entries, Layout, Matrix, Shape, finite
from pytk._ops.pieces.mxfp4 import BLOCK


@dataclass(frozen=True)
class PackedMxfp4(Layout):
    _codes, _scales = "weight_packed", "weight_scale"
    leaves = frozenset({_codes, _scales, "weight_shape", "weight_zero_point"})

    def _codes_shape(self, n: int, k: int) -> tuple[int, ...]:
        return n, k // 2

    def takes(self, leaf: str, dtype: torch.dtype) -> bool:
        return (leaf, dtype) == (self._codes, torch.uint8)

    def fits(self, matrix: Matrix) -> bool:
        n, k = matrix.shape
        return matrix.has_shape(self._scales, (n, k // BLOCK))

    def read(self, matrix: Matrix) -> Parts:
        matrix.check_symmetric()
        n, k = matrix.shape
        if k % BLOCK:
            raise ValueError(
                f"{matrix.key(self._codes)} is MXFP4, but the layer's {k} inputs are no multiple of {BLOCK}"
            )
        codes = matrix.take(self._codes, (torch.uint8,), [self._codes_shape(n, k)])
        scales = matrix.take(self._scales, (torch.uint8, torch.float8_e8m0fnu), [(n, k // BLOCK)])
        finite(matrix.key(self._scales), scales.view(torch.float8_e8m0fnu))
        return Parts(codes.reshape(n, k // 2), scales.view(torch.uint8))

    def write(self, plain: Parts, format: Format, shape: Shape, dtype: torch.dtype) -> Entries:
        return {
            self._codes: plain.data.reshape(self._codes_shape(*shape)).cpu().contiguous(),
            self._scales: plain.scale.view(torch.uint8).cpu().contiguous(),
        }


@dataclass(frozen=True)
class Mxfp4Blocks(PackedMxfp4):
    """One expert of gpt-oss."""

    _codes, _scales = "blocks", "scales"
    leaves = frozenset({_codes, _scales})

    def _codes_shape(self, n: int, k: int) -> tuple[int, ...]:
        return n, k // BLOCK, BLOCK // 2
