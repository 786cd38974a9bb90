"""NVFP4 weights, prepacked, with 16-bit activations. K is padded with zeros to a whole scale block."""

from collections.abc import Sequence

import torch

from pytk._formats.base import (
    Format,
    Parts,
    check_scale,
    matrices,
    padded_rows,
    row_ranges,
    sixteen_bit_input,
)
from pytk._ops.call import Call
from pytk._ops.checks import WIDE_TYPES
from pytk._ops.four_bit import CODE_TYPES
from pytk._ops.nvfp4.layouts import BLOCK, SCALE_TYPE, check_k, round_up
from pytk._ops.nvfp4.packed import PIECE_ROWS, SLAB, pack_nvfp4, packed_shapes, unpack
from pytk._ops.nvfp4.quantize import dequantize_nvfp4, quantize_nvfp4


def _packed(codes: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor | None) -> Parts:
    state = pack_nvfp4(codes, scales).state_dict()
    return Parts(state["codes"], state["scales"], global_scale)


def _as_columns(global_scale: torch.Tensor, dims: int) -> torch.Tensor:
    return global_scale.view(*global_scale.shape, *[1] * (dims - global_scale.dim()))


class Nvfp4(Format):
    scheme = key = "nvfp4"
    code_types, codes_in_a_byte, padded_to = CODE_TYPES, 2, BLOCK
    scale_block, optional = (1, BLOCK), ("global_scale",)
    stored_rows, stored_columns = (PIECE_ROWS, PIECE_ROWS), SLAB

    def empty(self, shape: Sequence[int], device: torch.device | str) -> Parts:
        codes, scales = packed_shapes(*shape[-2:])
        return Parts(
            torch.empty(*shape[:-2], *codes, dtype=torch.uint8, device=device),
            torch.empty(*shape[:-2], *scales, dtype=SCALE_TYPE, device=device),
            torch.empty(shape[:-2], dtype=torch.float32, device=device),
        )

    def check_plain(self, plain: Parts) -> tuple[int, ...]:
        data = plain.data
        check_k("data", data.shape, k := 2 * data.shape[-1])
        check_scale("scale", plain.scale, data, (SCALE_TYPE,), [(*data.shape[:-1], k // BLOCK)])
        if plain.global_scale is not None:
            shapes = [data.shape[:-2], (*data.shape[:-2], 1), (*data.shape[:-2], 1, 1), (1,), ()]
            shapes += [data.shape[:2]] * (data.dim() == 3)
            check_scale("global_scale", plain.global_scale, data, WIDE_TYPES, shapes)
        return (*data.shape[:-1], k)

    def unpack(self, parts: Parts, shape: Sequence[int]) -> Parts:
        return Parts(
            *unpack(parts.data, parts.scale, shape[-2], round_up(shape[-1], BLOCK)), parts.global_scale
        )

    def dequantize(self, parts: Parts, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        codes, scales, factor = self.unpack(parts, shape)[:3]
        assert factor is not None
        return dequantize_nvfp4(codes, scales, _as_columns(factor, len(shape)), dtype)[..., : shape[-1]]

    def weight_keywords(self, parts: Parts, n: int, k: int) -> Call:
        assert parts.global_scale is not None
        return {
            "w": parts.data,
            "w_scale": parts.scale,
            "global_scale": _as_columns(parts.global_scale, 3)
            if parts.data.dim() == 3
            else parts.global_scale,
            "w_format": self.scheme,
            "w_shape": (n, round_up(k, BLOCK)),
        }

    def input_keywords(self, x: torch.Tensor) -> Call:
        return sixteen_bit_input(x, BLOCK)

    def _pack_into(self, parts: Parts, plain: Parts) -> None:
        assert parts.global_scale is not None
        factors = (
            plain.scale.new_ones(1, dtype=torch.float32) if plain.global_scale is None else plain.global_scale
        )
        parts.global_scale.view(-1).copy_(factors.flatten())
        for index, matrix in matrices(parts, plain.data.shape):
            codes, scales = plain.data[index], plain.scale[index]
            for rows in row_ranges(len(codes), 2 * codes.shape[1]):
                self.rows(matrix, rows).copy_(_packed(codes[rows], scales[rows], matrix.global_scale))

    def _quantize_into(self, parts: Parts, matrix: torch.Tensor) -> None:
        # With this row added, each range of rows finds the whole matrix's global scale.
        low, high = matrix.aminmax()
        largest = torch.maximum(-low, high).expand(1, matrix.shape[1])
        for rows in row_ranges(*matrix.shape):
            codes, scales, global_scale = quantize_nvfp4(
                padded_rows(torch.cat([matrix[rows], largest]), BLOCK)
            )
            self.rows(parts, rows).copy_(_packed(codes[:-1], scales[:-1], global_scale))
