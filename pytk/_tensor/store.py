"""The memory behind a quantised weight, which the weight and all its views share."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from pytk._formats import FORMATS, Format, Parts
from pytk._formats.base import as_integers, has_row_factors, matrices
from pytk._ops.checks import WIDE_TYPES, check_tensor

FLOAT_TYPES = (*WIDE_TYPES, torch.float64)


@contextlib.contextmanager
def lasting() -> Iterator[None]:
    """For making a weight's tensors. Made under inference mode, they could never be updated."""
    with torch.inference_mode(False), torch.no_grad():
        yield


# An op, because torch.compile lets a backward pass ask nothing about its tensors' layouts.
@torch.library.custom_op("pytk::weight_values", mutates_args=())
def weight_values(
    data: torch.Tensor, scale: torch.Tensor, global_scale: torch.Tensor | None,
    scheme: str, shape: Sequence[int], dtype: torch.dtype,
) -> torch.Tensor:  # fmt: skip
    computed = dtype if dtype in WIDE_TYPES else torch.float32
    return (
        FORMATS[scheme].dequantize(Parts(data, scale, global_scale), shape, computed).to(dtype).contiguous()
    )


weight_values.register_fake(lambda data, _, __, scheme, shape, dtype: data.new_empty(shape, dtype=dtype))


def check_values(name: str, values: torch.Tensor) -> None:
    check_tensor(name, values, FLOAT_TYPES)
    if values.is_meta or values.numel() == 0:
        return
    if not all(extreme.float().isfinite() for extreme in values.detach().aminmax()):
        raise ValueError(f"{name} holds a NaN or an infinity, so it cannot be quantised")


@dataclass(eq=False)
class Store:
    format: Format
    parts: Parts
    shape: tuple[int, ...]  # [..., N, K], as the format sees it
    transposed: bool = False  # users see [..., K, N], as in GPT-2's layers
    name: str = "the quantised weight"  # for errors

    @staticmethod
    def of_values(format: Format, values: torch.Tensor, transposed: bool, name: str) -> "Store":
        check_values(name, values)
        with lasting():
            values = (values.mT if transposed else values).detach()
            values = values.float() if values.dtype == torch.float64 else values
            return Store(format, format.quantize(values), tuple(values.shape), transposed, name)

    @property
    def dense_shape(self) -> tuple[int, ...]:
        """Of the contiguous tensor that views are taken of."""
        return (*self.shape[:-2], self.shape[-1], self.shape[-2]) if self.transposed else self.shape

    def map(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> "Store":
        with lasting():
            return replace(self, parts=self.parts.map(fn))

    def has_layout_of(self, other: "Store") -> bool:
        mine, theirs = ((type(s), s.format, s.shape, s.transposed, s.dense_shape) for s in (self, other))
        return mine == theirs and self._has_row_factors() == other._has_row_factors()

    def _has_row_factors(self) -> bool:
        return has_row_factors(self.parts.global_scale, self.shape)

    def read(self, dtype: torch.dtype) -> torch.Tensor:
        values = torch.ops.pytk.weight_values(*self.parts, self.format.scheme, self.shape, dtype)
        return values.mT.contiguous() if self.transposed else values

    def around(self, first: int, last: int) -> tuple["Store", int]:
        """A smaller store that holds this range of the dense tensor, and the offset at which it starts."""
        if self.transposed:
            return self, 0
        size, step = math.prod(self.shape[1:]), 1 if len(self.shape) == 3 else max(self.format.stored_rows)
        rows = slice(first // size // step * step, min((last // size // step + 1) * step, self.shape[0]))
        parts = (
            self.parts.map(lambda part: part[rows])
            if len(self.shape) == 3
            else self.format.rows(self.parts, rows)
        )
        return replace(self, parts=parts, shape=(rows.stop - rows.start, *self.shape[1:])), rows.start * size

    def write(self, values: torch.Tensor) -> None:
        """Quantises dense values into the same memory. Rows that keep their values keep their codes too."""
        new = Store.of_values(self.format, values, self.transposed, f"the new value of {self.name}")
        if self.parts.data.is_meta:
            return
        differs = self.read(values.dtype) != values
        changed = (differs.mT if self.transposed else differs).any(-1)
        for (index, old), (_, fresh) in zip(*(matrices(s.parts, s.shape) for s in (self, new)), strict=True):
            self._replace_rows(old, fresh, changed[index])

    def _replace_rows(self, old: Parts, new: Parts, changed: torch.Tensor) -> None:
        if not changed.any():
            return
        if old.global_scale is not None and old.global_scale.ne(new.global_scale).any():  # type: ignore[arg-type]
            return old.copy_(new)
        unit = max(self.format.stored_rows)
        changed = torch.nn.functional.pad(changed, (0, -len(changed) % unit)).view(-1, unit).any(1)
        for kept, fresh, step in zip(old[:2], new[:2], self.format.stored_rows, strict=True):
            chosen = changed.repeat_interleave(unit // step)[: len(kept), None]
            as_integers(kept).copy_(torch.where(chosen, as_integers(fresh), as_integers(kept)))
