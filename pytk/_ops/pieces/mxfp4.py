"""MXFP4: e2m1 times `2^(byte - 127)` for each block of 32."""

from dataclasses import dataclass

import torch
from einops import rearrange

from pytk._ops.four_bit import FOR_16_BITS, FOR_FP8, PIECE_ROWS, SLAB, CodeOrder, e2m1_values, padded_bytes
from pytk._ops.pieces.layout import PieceLayout, scaled_by_groups

BLOCK = 32
# With FP8 activations, the blocks of a record become e4m3 under one factor. e4m3's normal numbers hold e2m1's
# values over this many binades below the largest block's.
FP8_EXPONENT_RANGE = 11

_PLAIN, _STORED = "... (piece half quad) (record block)", "... piece (record quad half block)"
# For FP8, four neighbouring nibbles look up a register's sizes, and each sign lies in its own value's byte.
_SIZE_ORDER, _SIZE_BITS, _SIGN_BITS = CodeOrder(4, "run neighbour"), 0x77, 0x88


@dataclass(frozen=True)
class Mxfp4Layout(PieceLayout):
    fp8: bool

    @property
    def name(self) -> str:
        return f"mxfp4{'_fp8' * self.fp8}"

    @property
    def columns(self) -> int:
        return 2 * SLAB if self.fp8 else SLAB

    @property
    def record_bytes(self) -> int:
        return PIECE_ROWS * self.columns // BLOCK

    def pack(self, data: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        padded = padded_bytes(scale, PIECE_ROWS, self.columns // BLOCK)
        scales = self._move_scales(padded, _PLAIN, _STORED).contiguous()
        if not self.fp8:
            return FOR_16_BITS.pack(data), scales
        self._check_range(data, scale)
        return _SIZE_ORDER.pack(data & _SIZE_BITS) | FOR_FP8.pack(data & _SIGN_BITS), scales

    def unpack(
        self, codes: torch.Tensor, scales: torch.Tensor, n: int, k: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        scale = self._move_scales(scales, _STORED, _PLAIN)[..., :n, : -(-k // BLOCK)]
        if not self.fp8:
            return FOR_16_BITS.unpack(codes, n, k), scale
        return _SIZE_ORDER.unpack(codes & _SIZE_BITS, n, k) | FOR_FP8.unpack(codes & _SIGN_BITS, n, k), scale

    def values(
        self, codes: torch.Tensor, scales: torch.Tensor, n: int, k: int, dtype: torch.dtype = torch.float64
    ) -> torch.Tensor:
        data, scale = self.unpack(codes, scales, n, k)
        factors = scale.contiguous().view(torch.float8_e8m0fnu).to(dtype)
        return scaled_by_groups(e2m1_values(data, dtype)[..., :k], factors, BLOCK)

    def _move_scales(self, scales: torch.Tensor, source: str, target: str) -> torch.Tensor:
        return rearrange(scales, f"{source} -> {target}", half=2, quad=8, block=self.columns // BLOCK)

    def _check_range(self, data: torch.Tensor, scale: torch.Tensor) -> None:
        if data.is_meta or data.numel() == 0:
            return
        blocks = self.columns // BLOCK
        exponents = padded_bytes(scale, 1, blocks).unflatten(-1, (-1, blocks))
        sizes = padded_bytes(data & _SIZE_BITS, 1, self.columns // 2).unflatten(-1, (-1, blocks, BLOCK // 2))
        gaps = (exponents.amax(-1, keepdim=True) - exponents) * (sizes.amax(-1) > 0)
        if (widest := int(gaps.max())) > FP8_EXPONENT_RANGE:
            raise ValueError(
                f"scale has exponents {widest} apart within {self.columns} columns of one row, and with FP8 "
                f"activations only {FP8_EXPONENT_RANGE} stay exact; the scheme 'mxfp4' takes any exponents"
            )
