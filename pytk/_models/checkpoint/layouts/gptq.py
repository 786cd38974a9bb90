"""GPTQ: the transposed weight, with eight codes to a word along K, and zero points likewise along N."""

import warnings
from dataclasses import dataclass

import torch

from pytk._formats import Parts
from pytk._models.checkpoint.layouts.base import Entries, Matrix, Shape
from pytk._models.checkpoint.layouts.int4 import (
    MIDDLE,
    TransposedInt4,
    as_bytes,
    as_pairs,
    as_words,
    nibbles_of,
    words_for,
)


@dataclass(frozen=True)
class Gptq(TransposedInt4):
    # Version 1 stores each zero point less one.
    version: int = 2
    # The configuration says that every zero point is 8.
    is_symmetric: bool = False
    # Its writer may have taken that one from whole words, and not from each nibble.
    may_borrow: bool = False

    leaves = frozenset({"qweight", "qzeros", "scales", "g_idx"})

    def _read(self, matrix: Matrix, groups: int) -> Parts:
        n, k = matrix.shape
        data = as_bytes(self._words(matrix, groups).T)[:, : (k + 1) // 2]
        scale = matrix.scales("scales", [(groups, n)])
        stored = nibbles_of(matrix.take("qzeros", (torch.int32,), [(groups, words_for(n))]), n)
        self._check_version(matrix.key("qzeros"), stored)
        zero_point = (stored + 1) & 15 if self.version == 1 else stored
        return Parts(data, scale.T, zero_point=zero_point.T)

    def _words(self, matrix: Matrix, groups: int) -> torch.Tensor:
        """auto-round may fill the last group with zeros, so each output then has one code throughout them."""
        n, k = matrix.shape
        counts = dict.fromkeys([words_for(k), words_for(max(k, groups * self.group_size))])
        words = matrix.take("qweight", (torch.int32,), [(count, n) for count in counts])
        if len(words) > words_for(k):
            padding = nibbles_of(words[words_for(k) :].T, 8 * len(words))
            if (padding != padding[:, :1]).any():
                raise ValueError(f"{matrix.key('qweight')} has {8 * len(words)} inputs; the model needs {k}")
        return words

    def _check_version(self, name: str, stored: torch.Tensor) -> None:
        if self.is_symmetric and (stored == (MIDDLE if self.version == 1 else MIDDLE - 1)).all():
            other = "gptq_v2" if self.version == 1 else "gptq"
            raise ValueError(
                f"{name} holds the symmetric zero points of GPTQ v{3 - self.version}, but the configuration "
                f"says v{self.version}; set its checkpoint_format to {other!r}"
            )
        if self.version == 1 and self.may_borrow and (stored == 15).any():
            warnings.warn(
                "the checkpoint has zero points of 0, which releases of GPTQModel store differently in GPTQ "
                "v1. Those beside them may be read one too low; export it as gptq_v2 to be sure",
                stacklevel=2,
            )

    def _write(self, plain: Parts, shape: Shape) -> Entries:
        assert plain.zero_point is not None and self.version == 2
        k = shape[1]
        in_order = torch.arange(k) // (self.group_size if self.group_size > 0 else k)
        return {
            "qweight": as_words(plain.data).T,
            "qzeros": as_words(as_pairs(plain.zero_point.T)),
            "scales": plain.scale.T,
            "g_idx": (in_order if plain.g_idx is None else plain.g_idx).int(),
        }
