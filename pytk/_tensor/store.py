"""The memory behind a quantised weight, which the weight and all its views share."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from pytk._formats import VARIANTS, Format, Parts
from pytk._formats.base import Launchable, has_row_factors, matrices
from pytk._ops.checks import WIDE_TYPES, check_tensor

FLOAT_TYPES = (*WIDE_TYPES, torch.float64)


@contextlib.contextmanager
def lasting() -> Iterator[None]:
    """For making a weight's tensors. Made under inference mode, they could never be updated."""
    with torch.inference_mode(False), torch.no_grad():
        yield


# An op, because torch.compile lets a backward pass ask nothing about its tensors' layouts. Exported programs
# hold its arguments by position, so new ones go last. `scheme` is a format's key.
@torch.library.custom_op("pytk::weight_values", mutates_args=())
def weight_values(
    data: torch.Tensor, scale: torch.Tensor, global_scale: torch.Tensor | None,
    scheme: str, shape: Sequence[int], dtype: torch.dtype, order: torch.Tensor | None = None,
) -> torch.Tensor:  # fmt: skip
    format = VARIANTS[scheme]
    computed = dtype if dtype in WIDE_TYPES else format.widest_type
    return format.dequantize(Parts(data, scale, global_scale, order), shape, computed).to(dtype).contiguous()


weight_values.register_fake(
    lambda data, _, __, scheme, shape, dtype, order=None: data.new_empty(shape, dtype=dtype)
)


def values_of_parts(parts: Parts, key: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.ops.pytk.weight_values(*parts[:3], key, shape, dtype, parts.order)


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
    def of_values(
        format: Format, values: torch.Tensor, transposed: bool, name: str, order: torch.Tensor | None = None
    ) -> "Store":
        check_values(name, values)
        with lasting():
            values = (values.mT if transposed else values).detach()
            values = values.float() if values.dtype == torch.float64 else values
            return Store(format, format.quantize(values, order), tuple(values.shape), transposed, name)

    @property
    def dense_shape(self) -> tuple[int, ...]:
        """Of the contiguous tensor that views are taken of."""
        return (*self.shape[:-2], self.shape[-1], self.shape[-2]) if self.transposed else self.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """Of the view of the dense tensor that has the store's own shape."""
        n, k = self.shape[-2:]
        return ((n * k, 1, n) if self.transposed else (n * k, k, 1))[-len(self.shape) :]

    def launchable(self) -> Launchable | None:
        """Every warm call asks, so the answer is kept until the store has other tensors."""
        kept = self.__dict__.get("_launchable")
        if kept is None or kept[0] is not self.parts:
            kept = self._launchable = self.parts, self.format.launchable(self.parts, *self.shape[-2:])
        return kept[1]

    def set_part(self, name: str, part: torch.Tensor) -> None:
        self.parts = self.parts._replace(**{name: part})
        self.__dict__.pop("_launchable", None)  # it would keep the old tensor's memory

    def map(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> "Store":
        with lasting():
            return replace(self, parts=self.parts.map(fn))

    def has_layout_of(self, other: "Store") -> bool:
        mine, theirs = ((type(s), s.format, s.shape, s.transposed, s.dense_shape) for s in (self, other))
        return mine == theirs and self._has_row_factors() == other._has_row_factors()

    def _has_row_factors(self) -> bool:
        return has_row_factors(self.parts.global_scale, self.shape)

    def read(self, dtype: torch.dtype) -> torch.Tensor:
        values = values_of_parts(self.parts, self.format.key, self.shape, dtype)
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
        name = f"the new value of {self.name}"
        new = Store.of_values(self.format, values, self.transposed, name, self.parts.order)
        if self.parts.data.is_meta:
            return
        differs = self.read(values.dtype) != values
        changed = (differs.mT if self.transposed else differs).any(-1)
        for (index, old), (_, fresh) in zip(*(matrices(s.parts, s.shape) for s in (self, new)), strict=True):
            if changed[index].any():
                self.format.replace_rows(old, fresh, changed[index], self.shape[-1])
