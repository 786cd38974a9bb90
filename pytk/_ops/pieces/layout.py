"""What a layout of pieces provides. kernels/formats/pieces/abi.h is the kernels' side of it."""

from abc import ABC, abstractmethod

import torch

import pytk._C as _C
from pytk._ops.call import Call
from pytk._ops.four_bit import PIECE_ROWS, SLAB, round_up
from pytk._ops.plain import plain_gemm, warn_if_accelerator


class PieceLayout(ABC):
    """Codes and scales are both uint8, with one stored row for each 16 rows of the weight."""

    @property
    @abstractmethod
    def name(self) -> str:
        """A call's `w_format`."""

    @property
    @abstractmethod
    def columns(self) -> int:
        """Scales come in records, each for this much of K."""

    @property
    @abstractmethod
    def record_bytes(self) -> int: ...

    @abstractmethod
    def values(
        self, codes: torch.Tensor, scales: torch.Tensor, n: int, k: int, dtype: torch.dtype = torch.float64
    ) -> torch.Tensor:
        """`[..., N, K]`, in float64 or float32."""

    def shapes(self, n: int, k: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """Of one matrix's codes and scales."""
        pieces, records = round_up(n, PIECE_ROWS) // PIECE_ROWS, round_up(k, self.columns) // self.columns
        return (pieces, round_up(k, SLAB) * PIECE_ROWS // 2), (pieces, records * self.record_bytes)

    def plain_product(self, call: Call, checked: _C._CheckedGemm) -> None:
        if not checked.on_hopper:
            warn_if_accelerator(call["x"].device)
        n, k = call["w_shape"]
        w = self.values(call["w"], call["w_scale"], n, k, torch.float32)
        plain_gemm(call | {"w": w, "w_scale": call.get("global_scale")}, checked)


def scaled_by_groups(values: torch.Tensor, factors: torch.Tensor, group: int) -> torch.Tensor:
    """In place. The last group may be partial."""
    return values.mul_(factors.repeat_interleave(group, -1)[..., : values.shape[-1]])
