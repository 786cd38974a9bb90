"""AWQ's GEMM packing: the transposed weight, with eight codes or zero points to a word along N."""

from dataclasses import dataclass

import torch
from einops import rearrange

from pytk._formats import Parts
from pytk._models.checkpoint.layouts.base import Entries, Matrix, Shape
from pytk._models.checkpoint.layouts.int4 import TransposedInt4, as_pairs, as_words, nibbles_of, words_for
from pytk._ops.four_bit import one_to_a_byte

# A word has its four even outputs first, and then the odd ones.
_STORED, _PLAIN = "rows (word parity pair)", "(word pair parity) rows"


def _unpacked(matrix: Matrix, leaf: str, rows: int) -> torch.Tensor:
    n = matrix.shape[0]
    nibbles = nibbles_of(matrix.take(leaf, (torch.int32,), [(rows, words_for(n))]), 8 * words_for(n))
    return rearrange(nibbles, f"{_STORED} -> {_PLAIN}", parity=2, pair=4)[:n]


def _packed(nibbles: torch.Tensor) -> torch.Tensor:
    return as_words(as_pairs(rearrange(nibbles, f"{_PLAIN} -> {_STORED}", parity=2, pair=4)))


@dataclass(frozen=True)
class Awq(TransposedInt4):
    leaves = frozenset({"qweight", "qzeros", "scales"})

    def _read(self, matrix: Matrix, groups: int) -> Parts:
        n, k = matrix.shape
        data = as_pairs(_unpacked(matrix, "qweight", k))
        scale = matrix.scales("scales", [(groups, n)])
        return Parts(data, scale.T, zero_point=_unpacked(matrix, "qzeros", groups))

    def _write(self, plain: Parts, shape: Shape) -> Entries:
        assert plain.zero_point is not None
        return {
            "qweight": _packed(one_to_a_byte(plain.data)[:, : shape[1]]),
            "qzeros": _packed(plain.zero_point),
            "scales": plain.scale.T,
        }
