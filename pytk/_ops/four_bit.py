"""What the 4-bit formats have in common: nibbles, e2m1's values, and the order of codes in a piece."""

from typing import NamedTuple

import torch
from einops import rearrange

PIECE_ROWS, SLAB = 16, 64
CODE_TYPES = (torch.uint8, torch.float4_e2m1fn_x2)
E2M1_SIZES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
_E2M1_VALUES = E2M1_SIZES + [-size for size in E2M1_SIZES]
_BYTE_VALUES = [(low, high) for high in _E2M1_VALUES for low in _E2M1_VALUES]


def round_up(count: int, step: int) -> int:
    return (count + step - 1) // step * step


def two_to_a_byte(nibbles: torch.Tensor) -> torch.Tensor:
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def one_to_a_byte(codes: torch.Tensor) -> torch.Tensor:
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def padded_bytes(matrices: torch.Tensor, row_step: int, col_step: int) -> torch.Tensor:
    rows, cols = matrices.shape[-2:]
    return torch.nn.functional.pad(matrices.view(torch.uint8), (0, -cols % col_step, 0, -rows % row_step))


def e2m1_values(codes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`[..., K]`, of codes that are two to a byte."""
    low_and_high = torch.tensor(_BYTE_VALUES, dtype=dtype, device=codes.device)
    return low_and_high[codes.view(torch.uint8).int()].flatten(-2)


def nearest_e2m1(values: torch.Tensor) -> torch.Tensor:
    """Codes, one to a byte. A tie goes to the even code, and sizes beyond 6 saturate."""
    size, codes = values.abs(), (values < 0).to(torch.uint8) * 8
    for code in range(1, len(E2M1_SIZES)):
        halfway = (E2M1_SIZES[code - 1] + E2M1_SIZES[code]) / 2
        codes += size > halfway if code % 2 else size >= halfway
    return codes


class CodeOrder(NamedTuple):
    """The tensor cores deal each 32 of K out to a quad of lanes, in runs of `run` neighbours. A word of a
    piece holds one lane's eight codes of one row, and `nibbles` says which index runs faster in it."""

    run: int
    nibbles: str = "neighbour run"

    def pack(self, codes: torch.Tensor) -> torch.Tensor:
        """From plain rows. Both sides are two to a byte."""
        return self._move(padded_bytes(codes, PIECE_ROWS, SLAB // 2), *self._patterns())

    def unpack(self, pieces: torch.Tensor, n: int, k: int) -> torch.Tensor:
        return self._move(pieces, *reversed(self._patterns()))[..., :n, : (k + 1) // 2]

    def _patterns(self) -> tuple[str, str]:
        plain = "... (piece half quad) (slab chunk run lane neighbour)"
        return plain, f"... piece (slab quad lane chunk half {self.nibbles})"

    def _move(self, codes: torch.Tensor, source: str, target: str) -> torch.Tensor:
        axes = {"half": 2, "quad": 8, "chunk": 2, "lane": 4, "run": 8 // self.run, "neighbour": self.run}
        return two_to_a_byte(rearrange(one_to_a_byte(codes), f"{source} -> {target}", **axes)).contiguous()


# A register of an operand holds two 16-bit values, or four of FP8.
FOR_16_BITS, FOR_FP8 = CodeOrder(2), CodeOrder(4)
