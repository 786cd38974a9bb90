"""INT4: `(code - zero point) * scale`. A record holds its fp32 scales, and then its zero points."""

from dataclasses import dataclass

import torch
from einops import rearrange
from torch.nn import functional

from pytk._ops.four_bit import FOR_16_BITS, FOR_FP8, PIECE_ROWS, SLAB, CodeOrder, one_to_a_byte
from pytk._ops.pieces.layout import PieceLayout, scaled_by_groups

_PLAIN, _STORED = "... (piece half quad) (record group)", "... piece record (quad group half)"


@dataclass(frozen=True)
class Int4Layout(PieceLayout):
    group: int
    fp8: bool

    @property
    def name(self) -> str:
        return f"int4_g{self.group}{'_fp8' * self.fp8}"

    @property
    def columns(self) -> int:
        return max(self.group, SLAB)

    @property
    def record_bytes(self) -> int:
        return 5 * PIECE_ROWS * self._groups

    @property
    def _groups(self) -> int:
        return self.columns // self.group

    @property
    def _order(self) -> CodeOrder:
        return FOR_FP8 if self.fp8 else FOR_16_BITS

    def pack(
        self, data: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        padding = 0, -scale.shape[-1] % self._groups, 0, -scale.shape[-2] % PIECE_ROWS
        scales, zeros = (
            self._move(functional.pad(part, padding), _PLAIN, _STORED).contiguous()
            for part in (scale, zero_point)
        )
        return self._order.pack(data), torch.cat([scales.view(torch.uint8), zeros], -1).flatten(-2)

    def unpack(
        self, codes: torch.Tensor, scales: torch.Tensor, n: int, k: int
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        records = scales.unflatten(-1, (scales.shape[-1] // self.record_bytes, self.record_bytes))
        floats, zeros = records.split(4 * PIECE_ROWS * self._groups, -1)
        scale, zero_point = (
            self._move(part, _STORED, _PLAIN)[..., :n, : -(-k // self.group)]
            for part in (floats.clone().view(torch.float32), zeros)
        )
        return self._order.unpack(codes, n, k), scale, zero_point

    def values(
        self, codes: torch.Tensor, scales: torch.Tensor, n: int, k: int, dtype: torch.dtype = torch.float64
    ) -> torch.Tensor:
        data, scale, zero_point = self.unpack(codes, scales, n, k)
        zeros = zero_point.repeat_interleave(self.group, -1)[..., :k]
        integers = (one_to_a_byte(data)[..., :k] - zeros).view(torch.int8)
        return scaled_by_groups(integers.to(dtype), scale, self.group)

    def _move(self, scales: torch.Tensor, source: str, target: str) -> torch.Tensor:
        return rearrange(scales, f"{source} -> {target}", half=2, quad=8, group=self._groups)
