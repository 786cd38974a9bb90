"""compressed-tensors' 4-bit integers: eight to a word along K with 8 added, or one to an int8."""

from dataclasses import dataclass

import torch

from pytk._formats import Parts
from pytk._models.checkpoint.layouts.base import Entries, Matrix, Shape
from pytk._models.checkpoint.layouts.int4 import (
    MIDDLE,
    Int4Layout,
    as_bytes,
    as_pairs,
    as_words,
    nibbles_of,
    words_for,
)


def _unsigned(matrix: Matrix, leaf: str, shape: Shape) -> torch.Tensor:
    signed = matrix.take(leaf, (torch.int8,), [shape])
    if signed.min() < -MIDDLE or signed.max() >= MIDDLE:
        raise ValueError(f"{matrix.key(leaf)} has values beyond -8 to 7, and the configuration says 4 bits")
    return (signed + MIDDLE).view(torch.uint8)


@dataclass(frozen=True)
class PackedInt4(Int4Layout):
    is_symmetric: bool = True

    _g_idx_leaf = "weight_g_idx"
    leaves = frozenset(
        {"weight", "weight_packed", "weight_shape", "weight_scale", "weight_zero_point", _g_idx_leaf}
    )

    def takes(self, leaf: str, dtype: torch.dtype) -> bool:
        return (leaf, dtype) in (("weight_packed", torch.int32), ("weight", torch.int8))

    def fits(self, matrix: Matrix) -> bool:
        n, k = matrix.shape
        return (
            matrix.has_shape("weight_scale", (n, self.groups(k)))
            and (matrix.has_shape("weight_packed", (n, words_for(k))) or matrix.has_shape("weight", (n, k)))
            and (self.is_symmetric or matrix.has("weight_zero_point"))
        )

    def _scale_types(self, dtype: torch.dtype) -> tuple[torch.dtype, ...]:
        # The library unpacks a weight to the type of its scales.
        return dtype, *super()._scale_types(dtype)

    def _read(self, matrix: Matrix, groups: int) -> Parts:
        n, k = matrix.shape
        if matrix.has("weight_shape") and (shape := matrix.stored("weight_shape").tolist()) != [n, k]:
            raise ValueError(f"{matrix.key('weight_shape')} is {shape}; the model needs {[n, k]}")
        if matrix.has("weight_packed"):
            data = as_bytes(matrix.take("weight_packed", (torch.int32,), [(n, words_for(k))]))
        else:
            data = as_pairs(_unsigned(matrix, "weight", (n, k)))
        scale = matrix.scales("weight_scale", [(n, groups)])
        return Parts(data[:, : (k + 1) // 2], scale, zero_point=self._zero_points(matrix, groups))

    def _zero_points(self, matrix: Matrix, groups: int) -> torch.Tensor:
        n, leaf = matrix.shape[0], "weight_zero_point"
        if self.is_symmetric:
            matrix.check_symmetric()
            return torch.full((n, groups), MIDDLE, dtype=torch.uint8, device=matrix.device)
        if matrix.like(leaf).dtype == torch.int8:
            return _unsigned(matrix, leaf, (n, groups))
        return nibbles_of(matrix.take(leaf, (torch.int32,), [(words_for(n), groups)]).T, n).T

    def _write(self, plain: Parts, shape: Shape) -> Entries:
        entries = {
            "weight_packed": as_words(plain.data),
            "weight_scale": plain.scale,
            "weight_shape": torch.tensor(shape),
        }
        if not self.is_symmetric:
            assert plain.zero_point is not None
            entries["weight_zero_point"] = as_words(as_pairs(plain.zero_point.T)).T
        return entries
