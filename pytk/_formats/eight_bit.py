"""FP8 and int8 weights. Activations are quantised to the weights' type on each call."""

from abc import abstractmethod
from collections.abc import Sequence

import torch

from pytk._formats.base import Format, Parts, check_scale, row_ranges
from pytk._ops.call import Call
from pytk._ops.checks import WIDE_TYPES
from pytk._ops.plain import GROUP
from pytk._ops.quantize import dequantize, quantize
from pytk._ops.quantize_run import scale_shape


class _EightBit(Format):
    """The stored layout is the plain one, with fp32 scales."""

    _granularity: str
    activations: str

    def __init__(self, scheme: str, dtype: torch.dtype) -> None:
        self.scheme = self.key = scheme
        self.dtype, self.code_types = dtype, (dtype,)
        self.activation_types = (dtype, torch.float8_e5m2) if dtype.is_floating_point else (dtype,)

    @abstractmethod
    def _scale_shapes(self, shape: Sequence[int]) -> list[tuple[int, ...]]:
        """Those that `from_parts` takes."""

    def empty(self, shape: Sequence[int], device: torch.device | str) -> Parts:
        return Parts(
            torch.empty(shape, dtype=self.dtype, device=device),
            torch.empty(scale_shape(shape, self._granularity), dtype=torch.float32, device=device),
        )

    def check_plain(self, plain: Parts) -> tuple[int, ...]:
        check_scale("scale", plain.scale, plain.data, WIDE_TYPES, self._scale_shapes(plain.data.shape))
        return tuple(plain.data.shape)

    def unpack(self, parts: Parts, shape: Sequence[int]) -> Parts:
        return parts

    def dequantize(self, parts: Parts, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return dequantize(parts.data, parts.scale, dtype, granularity=self._granularity)

    def weight_keywords(self, parts: Parts, n: int, k: int) -> Call:
        # One row of N blocks would look like a scale for each row. As group scales it does not.
        looks_like_rows = parts.scale.shape[-2:] == (1, n)
        scale = parts.scale.expand(*parts.data.shape[:-1], n) if looks_like_rows else parts.scale
        return {"w": parts.data, "w_scale": scale}

    def input_keywords(self, x: torch.Tensor) -> Call:
        data, scale = quantize(x, self.dtype, self.activations)
        return {"x": data, "x_scale": scale}

    def _pack_into(self, parts: Parts, plain: Parts) -> None:
        is_per_row = plain.scale.shape == plain.data.shape[:-1]
        parts.copy_(plain._replace(scale=plain.scale[..., None]) if is_per_row else plain)

    def _quantize_into(self, parts: Parts, matrix: torch.Tensor) -> None:
        for rows in row_ranges(*matrix.shape):
            self.rows(parts, rows).copy_(Parts(*quantize(matrix[rows], self.dtype, self._granularity)))


class RowScaled(_EightBit):
    scale_block, stored_rows, stored_columns, _granularity = (1, 0), (1, 1), 1, "row"
    activations = "row"

    def _scale_shapes(self, shape: Sequence[int]) -> list[tuple[int, ...]]:
        return [(*shape[:-1], 1), tuple(shape[:-1]), (*shape[:-2], 1, 1), (1,), ()]


class BlockScaled(_EightBit):
    scale_block, stored_rows, stored_columns, _granularity = (GROUP, GROUP), (1, GROUP), GROUP, "block"
    activations = "group"

    def _scale_shapes(self, shape: Sequence[int]) -> list[tuple[int, ...]]:
        return [scale_shape(shape, "block")]
