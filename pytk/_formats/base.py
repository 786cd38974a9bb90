"""What every weight format provides. A weight is `[N, K]`, or a stack of such matrices."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from pytk._ops.call import Call
from pytk._ops.checks import check_device, check_tensor
from pytk._ops.plain import GROUP


class Parts(NamedTuple):
    """A weight's tensors, in the plain layout or in the stored one that its kernels read."""

    data: torch.Tensor
    scale: torch.Tensor
    global_scale: torch.Tensor | None = None

    def present(self) -> dict[str, torch.Tensor]:
        return {name: part for name, part in self._asdict().items() if part is not None}

    def map(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> "Parts":
        return Parts(**{name: fn(part) for name, part in self.present().items()})

    def copy_(self, source: "Parts") -> None:
        for name, part in self.present().items():
            part.copy_(getattr(source, name))


def as_integers(part: torch.Tensor) -> torch.Tensor:
    """The same bits, for operations that lack FP8 or that would cast floats."""
    return part.view({1: torch.uint8, 4: torch.int32}[part.element_size()])


class Format(ABC):
    scheme: str
    # The rows and columns that share a scale. No columns means a whole row.
    scale_block: tuple[int, int]
    # The rows of the weight in one row of the stored data, and in one row of the stored scale.
    stored_rows: tuple[int, int]
    # The stored tensors of two weights can stand side by side if the first has a multiple of this many
    # columns.
    stored_columns: int
    # The granularity to which it quantises activations, or None where they stay in 16 bits.
    activations: str | None = None

    @abstractmethod
    def empty(self, shape: Sequence[int], device: torch.device | str) -> Parts:
        """In the stored layout."""

    @abstractmethod
    def check_plain(self, plain: Parts) -> tuple[int, ...]:
        """Checks tensors from outside, and returns the weight's shape."""

    @abstractmethod
    def unpack(self, parts: Parts, shape: Sequence[int]) -> Parts:
        """From the stored layout to the plain one."""

    @abstractmethod
    def dequantize(self, parts: Parts, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor: ...

    @abstractmethod
    def multiply(self, x: torch.Tensor, parts: Parts, bias: torch.Tensor | None, n: int) -> torch.Tensor:
        """`x @ weight.T + bias` in x's type, for two-dimensional x and weight."""

    @abstractmethod
    def weight_keywords(self, parts: Parts, n: int, k: int) -> Call:
        """The weight's share of a GEMM call."""

    @abstractmethod
    def input_keywords(self, x: torch.Tensor) -> Call:
        """The share of a float x."""

    @abstractmethod
    def _pack_into(self, parts: Parts, plain: Parts) -> None: ...

    @abstractmethod
    def _quantize_into(self, parts: Parts, matrix: torch.Tensor) -> None: ...

    def like(self, shape: Sequence[int], global_scale: Any) -> Parts:
        """The stored layout on the meta device. A stack's `global_scale` may have one for each row."""
        parts = self.empty(shape, "meta")
        by_rows = parts.global_scale is not None and has_row_factors(global_scale, shape)
        return (
            parts._replace(global_scale=torch.empty(shape[:2], dtype=torch.float32, device="meta"))
            if by_rows
            else parts
        )

    def pack(self, plain: Parts, shape: Sequence[int]) -> Parts:
        """From the plain layout to new tensors in the stored one."""
        parts = self.like(shape, plain.global_scale).map(
            lambda part: torch.empty_like(part, device=plain.data.device)
        )
        if not plain.data.is_meta:
            self._pack_into(parts, plain)
        return parts

    def quantize(self, values: torch.Tensor) -> Parts:
        parts = self.empty(values.shape, values.device)
        if values.is_meta or values.numel() == 0:
            return parts.map(lambda part: part.fill_(1))
        for index, matrix in matrices(parts, values.shape):
            self._quantize_into(matrix, values[index])
        return parts

    def rows(self, parts: Parts, rows: slice) -> Parts:
        """Views of a matrix's stored tensors. The range starts on a multiple of `max(stored_rows)`."""
        data, scale = (
            part[rows.start // step : -(-rows.stop // step)]
            for part, step in zip(parts[:2], self.stored_rows, strict=True)
        )
        return parts._replace(data=data, scale=scale)


def has_row_factors(global_scale: object, shape: Sequence[int]) -> bool:
    """Experts whose gate and up projection were quantised apart have a second level of scales for each."""
    return len(shape) == 3 and shape[1] > 1 and getattr(global_scale, "shape", None) == tuple(shape[:2])


def matrices(parts: Parts, shape: Sequence[int]) -> Iterator[tuple[tuple[int, ...], Parts]]:
    """Each matrix's index in the weight, and views of its tensors."""
    for index in [(matrix,) for matrix in range(shape[0])] if len(shape) == 3 else [()]:
        yield index, parts.map(lambda part: part[index])  # noqa: B023


def row_ranges(n: int, k: int) -> Iterator[slice]:
    """Temporaries take several times the rows they serve, so a large matrix is taken in 32 ranges."""
    step = -(-max(n // 32, 2**16 // max(k, 1), 1) // GROUP) * GROUP
    return (slice(start, start + step) for start in range(0, n, step))


def check_data(data: torch.Tensor, types: tuple[torch.dtype, ...]) -> None:
    check_tensor("data", data, types)
    if data.dim() not in (2, 3):
        raise ValueError(f"data must have two or three dimensions; got shape {list(data.shape)}")


def check_scale(
    name: str,
    scale: object,
    data: torch.Tensor,
    types: tuple[torch.dtype, ...],
    shapes: list[tuple[int, ...]],
) -> None:
    check_tensor(name, scale, types)
    assert isinstance(scale, torch.Tensor)
    check_device(name, scale, "data", data)
    if scale.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
        raise ValueError(
            f"{name} has shape {list(scale.shape)}; with data {list(data.shape)} it must be {wanted}"
        )
    if not scale.is_meta and not scale.float().isfinite().all():
        raise ValueError(f"{name} holds a NaN or an infinity")
