"""What INT4 and MXFP4 share. Both are stored in pieces of 16 rows, and take 16-bit or FP8 activations."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from pytk._formats.base import Format, Parts, matrices, padded_rows, row_ranges, sixteen_bit_input
from pytk._ops.call import Call
from pytk._ops.four_bit import PIECE_ROWS, round_up
from pytk._ops.pieces import PieceLayout
from pytk._ops.quantize import quantize

# A call's K is a multiple of this, so that every row of x is aligned for TMA.
_K_STEP = 16
# Reading is in every backward pass, so it takes longer ranges of rows than quantising does.
_READ_VALUES = 2**22


class InPieces(Format):
    codes_in_a_byte = padded_to = 2
    stored_rows, widest_type = (PIECE_ROWS, PIECE_ROWS), torch.float64
    lends_codes = False

    def __init__(self, name: str, layout: PieceLayout, fp8: bool) -> None:
        self.scheme = self.key = name + "-fp8" * fp8
        self.layout, self._w_format, self.stored_columns = layout, layout.name, layout.columns
        if fp8:
            self.activations, self.activation_types = "row", (torch.float8_e4m3fn,)

    @abstractmethod
    def _packed(self, plain: Parts, k: int) -> Parts:
        """Some rows, from the plain layout to the stored one."""

    @abstractmethod
    def _unpacked(self, parts: Parts, n: int, k: int) -> Parts:
        """The reverse."""

    @abstractmethod
    def _rounded(self, rows: torch.Tensor) -> Parts:
        """Quantises some rows to the plain layout."""

    def empty(self, shape: Sequence[int], device: torch.device | str) -> Parts:
        codes, scales = (
            torch.empty(*shape[:-2], *own, dtype=torch.uint8, device=device)
            for own in self.layout.shapes(*shape[-2:])
        )
        return Parts(codes, scales)

    def unpack(self, parts: Parts, shape: Sequence[int]) -> Parts:
        return self._unpacked(parts, *shape[-2:]).map(torch.Tensor.contiguous)

    def dequantize(self, parts: Parts, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        values = parts.data.new_empty(shape, dtype=dtype)
        computed = torch.promote_types(dtype, torch.float32)
        for index, stored in self._ranges(parts, shape, _READ_VALUES):
            n, k = values[index].shape
            values[index] = self.layout.values(stored.data, stored.scale, n, k, computed)
        return values

    def weight_keywords(self, parts: Parts, n: int, k: int) -> Call:
        shape = n, round_up(k, _K_STEP)
        return {"w": parts.data, "w_scale": parts.scale, "w_format": self._w_format, "w_shape": shape}

    def input_keywords(self, x: torch.Tensor) -> Call:
        if self.activations is None:
            return sixteen_bit_input(x, _K_STEP)
        data, scale = quantize(padded_rows(x, _K_STEP), torch.float8_e4m3fn, self.activations)
        return {"x": data, "x_scale": scale}

    def coded_input(self, x: torch.Tensor) -> torch.Tensor:
        return padded_rows(x, _K_STEP)

    def replace_rows(self, old: Parts, new: Parts, changed: torch.Tensor, k: int) -> None:
        """Row by row, since quantising a checkpoint's row again would lose its zero points and scales."""
        for (rows,), stored in self._ranges(old, (len(changed), k)):
            if (chosen := changed[rows, None]).any():
                kept, fresh = (
                    self._unpacked(parts, len(chosen), k).present()
                    for parts in (stored, self.rows(new, rows))
                )
                mixed = Parts(**{name: torch.where(chosen, fresh[name], kept[name]) for name in kept})
                stored.copy_(self._packed(mixed, k))

    def _pack_into(self, parts: Parts, plain: Parts) -> None:
        k = 2 * plain.data.shape[-1]
        for index, stored in self._ranges(parts, (*plain.data.shape[:-1], k)):
            stored.copy_(self._packed(plain.map(lambda part: part[index]), k))  # noqa: B023

    def _quantize_into(self, parts: Parts, matrix: torch.Tensor) -> None:
        for index, stored in self._ranges(parts, matrix.shape):
            stored.copy_(self._packed(self._rounded(matrix[index]), matrix.shape[1]))

    def _ranges(self, parts: Parts, shape: Sequence[int], *least: int) -> Iterator[tuple[Any, Parts]]:
        """Each range of rows: its index in the weight, and views of its codes and scales."""
        for index, matrix in matrices(Parts(parts.data, parts.scale), shape) if shape[-1] else ():
            for rows in row_ranges(shape[-2], shape[-1], *least):
                yield (*index, rows), self.rows(matrix, rows)
