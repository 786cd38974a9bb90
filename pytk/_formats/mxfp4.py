"""MXFP4 weights: e2m1 codes, and a power of two for each 32 of a row."""

import math

import torch

from pytk._formats.base import Parts, check_scale, padded_rows
from pytk._formats.pieces import InPieces
from pytk._ops.four_bit import CODE_TYPES, nearest_e2m1, two_to_a_byte
from pytk._ops.pieces import Mxfp4Layout
from pytk._ops.pieces.mxfp4 import BLOCK, FP8_EXPONENT_RANGE

_BIAS, _MANTISSA_BITS = 127, 23


class Mxfp4(InPieces):
    layout: Mxfp4Layout
    code_types, scale_block = CODE_TYPES, (1, BLOCK)

    def __init__(self, fp8: bool) -> None:
        super().__init__("mxfp4", Mxfp4Layout(fp8), fp8)

    @property
    def cuts(self) -> tuple[int, int]:
        """With FP8, a cut elsewhere would put blocks together whose exponents may be too far apart."""
        return 1, self.layout.columns if self.layout.fp8 else BLOCK

    def check_plain(self, plain: Parts) -> tuple[int, ...]:
        data, scale, k = plain.data, plain.scale, 2 * plain.data.shape[-1]
        if isinstance(scale, torch.Tensor) and scale.dtype == torch.float8_e8m0fnu:
            scale = scale.view(torch.uint8)  # so that its NaN passes, as the byte does
        shapes = [(*data.shape[:-1], -(-k // BLOCK))]
        check_scale("scale", scale, data, (torch.uint8, torch.float8_e8m0fnu), shapes)
        return (*data.shape[:-1], k)

    def _packed(self, plain: Parts, k: int) -> Parts:
        return Parts(*self.layout.pack(plain.data.view(torch.uint8), plain.scale.view(torch.uint8)))

    def _unpacked(self, parts: Parts, n: int, k: int) -> Parts:
        return Parts(*self.layout.unpack(parts.data, parts.scale, n, k))

    def _rounded(self, rows: torch.Tensor) -> Parts:
        k = rows.shape[1]
        blocks = padded_rows(rows.float(), BLOCK).unflatten(1, (-1, BLOCK))
        exponents = _exponents(blocks.abs().amax(-1), rows.dtype)
        if self.layout.fp8:
            exponents = _within_fp8_range(exponents, self.layout.columns // BLOCK)
        reciprocals = ((2 * _BIAS - exponents) << _MANTISSA_BITS).view(torch.float32)
        codes = nearest_e2m1(blocks * reciprocals[..., None])
        # With one way to write a zero, and a block of them, quantising the result again gives the same bits.
        codes *= codes != 8
        exponents *= codes.amax(-1) > 0
        return Parts(two_to_a_byte(codes.flatten(1)[:, : k + k % 2]), exponents.to(torch.uint8))


def _exponents(sizes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The bytes that put each size in [3.5, 7), where it rounds to 4 or 6 unless that overflows `dtype`."""
    # Adding a quarter to the significand carries into the exponent from 1.75 on.
    biased = (sizes.view(torch.int32) + (1 << _MANTISSA_BITS - 2)) >> _MANTISSA_BITS
    highest = math.frexp(torch.finfo(dtype).max)[1] - 1 + _BIAS
    return biased.clamp(2, highest) - 2


def _within_fp8_range(exponents: torch.Tensor, together: int) -> torch.Tensor:
    records = padded_rows(exponents, together).unflatten(1, (-1, together))
    raised = records.clamp(min=records.amax(-1, keepdim=True) - FP8_EXPONENT_RANGE)
    return raised.flatten(1)[:, : exponents.shape[1]]
