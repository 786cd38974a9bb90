"""What every weight format provides. A weight is `[N, K]`, or a stack of such matrices."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from pytk._ops.call import Call, Scale
from pytk._ops.checks import check_device, check_tensor
from pytk._ops.gemm import run_call
from pytk._ops.plain import GROUP
from pytk._ops.quantize_run import QUANTIZING


class Parts(NamedTuple):
    """A weight's tensors, in the plain layout or in the stored one that its kernels read."""

    data: torch.Tensor
    scale: torch.Tensor
    global_scale: torch.Tensor | None = None
    # Only in the stored layout, and only where its columns are in another order than the weight's.
    order: torch.Tensor | None = None
    # Only in the plain layout.
    zero_point: torch.Tensor | None = None
    g_idx: torch.Tensor | None = None

    def present(self) -> dict[str, torch.Tensor]:
        return {name: part for name, part in self._asdict().items() if part is not None}

    def map(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> "Parts":
        return Parts(**{name: fn(part) for name, part in self.present().items()})

    def copy_(self, source: "Parts") -> None:
        for name, part in self.present().items():
            part.copy_(getattr(source, name))


class Launchable(NamedTuple):
    """A weight as the binding's layers take it."""

    keywords: Call
    n: int
    k: int
    quantizing: int
    row_unit: int  # another weight's rows can follow a multiple of this many


def plain_launchable(weight: torch.Tensor) -> Launchable:
    return Launchable({"w": weight}, weight.shape[-2], weight.shape[-1], 0, 1)


def as_integers(part: torch.Tensor) -> torch.Tensor:
    """The same bits, for operations that lack FP8 or that would cast floats."""
    return part.view({1: torch.uint8, 4: torch.int32}[part.element_size()])


def with_bytes(t: torch.Tensor, move: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Applies an operation that only moves elements, and that torch may lack for FP8."""
    return move(t.view(torch.uint8)).view(t.dtype) if t.element_size() == 1 else move(t)


def padded_rows(t: torch.Tensor, step: int) -> torch.Tensor:
    """With zeros, to a multiple of `step`."""
    extra = -t.shape[-1] % step
    return with_bytes(t, lambda rows: functional.pad(rows, (0, extra))) if extra else t


def sixteen_bit_input(x: torch.Tensor, step: int) -> Call:
    return {"x": padded_rows(x.bfloat16() if x.dtype == torch.float32 else x, step)}


class Format(ABC):
    scheme: str
    # The scheme, and whatever else sets this format apart from the scheme's others. Saved files hold it.
    key: str
    # The plain layout's data. Its rows are padded to a multiple of `padded_to` values.
    code_types: tuple[torch.dtype, ...]
    codes_in_a_byte = padded_to = 1
    # The tensors that the plain layout may have beside its data and scale.
    optional: tuple[str, ...] = ()
    # The rows and columns that share a scale. No columns means a whole row.
    scale_block: tuple[int, int]
    # The rows of the weight in one row of the stored data, and in one row of the stored scale.
    stored_rows: tuple[int, int]
    # The stored tensors of two weights can stand side by side if the first has a multiple of this many
    # columns.
    stored_columns: int
    # The granularity to which it quantises activations, or None where they stay in 16 bits.
    activations: str | None = None
    # The types in which it takes activations that are already quantised.
    activation_types: tuple[torch.dtype, ...] = ()
    # The widest type that `dequantize` takes.
    widest_type = torch.float32
    # Whether some call takes its stored codes and scales as separate arguments.
    lends_codes = True

    @property
    def cuts(self) -> tuple[int, int]:
        """Its rows and its columns can be cut into two weights at multiples of these. 0 means nowhere."""
        return max(self.scale_block[0], 1), max(self.scale_block[1], 1)

    def key_for(self, group_size: object, k: int | None) -> str:
        """Of this scheme's format with groups of this size."""
        columns = self.scale_block[1]
        if group_size is not None and not (columns and group_size == columns):
            allowed = f"None or {columns}" if columns else "None"
            raise ValueError(f"group_size must be {allowed} for {self.scheme}; got {group_size!r}")
        return self.key

    def group_size(self, k: int) -> int | None:
        """What `parts()` says. None where the scheme has only one."""
        return None

    def group_size_in(self, plain: Parts, k: int) -> int | None:
        """What the scale's shape says, if no size was given."""
        return None

    @abstractmethod
    def empty(self, shape: Sequence[int], device: torch.device | str) -> Parts:
        """In the stored layout."""

    @abstractmethod
    def check_plain(self, plain: Parts) -> tuple[int, ...]:
        """Checks the tensors that came with some data, and returns the padded weight's shape."""

    @abstractmethod
    def unpack(self, parts: Parts, shape: Sequence[int]) -> Parts:
        """From the stored layout to the plain one."""

    @abstractmethod
    def dequantize(self, parts: Parts, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor: ...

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

    def coded_input(self, x: torch.Tensor) -> torch.Tensor:
        """An x that is already quantised, as the call takes it."""
        return x

    def keywords(self, x: torch.Tensor, x_scale: Scale, parts: Parts, n: int) -> Call:
        """Both operands' share of a call. x is in floats unless it has a scale."""
        of_x = self.input_keywords(x) if x_scale is None else {"x": self.coded_input(x), "x_scale": x_scale}
        return self.weight_keywords(parts, n, x.shape[-1]) | of_x

    def launchable(self, parts: Parts, n: int, k: int) -> Launchable | None:
        """None where x must first be gathered into the stored order."""
        if parts.order is not None:
            return None
        quantizing = QUANTIZING[self.activations]
        return Launchable(self.weight_keywords(parts, n, k), n, k, quantizing, max(self.stored_rows))

    def multiply(self, x: torch.Tensor, parts: Parts, bias: torch.Tensor | None, n: int) -> torch.Tensor:
        """`x @ weight.T + bias` in x's type, for two-dimensional x and weight."""
        return run_call(self.keywords(x, None, parts, n) | {"bias": bias, "out_dtype": x.dtype})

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

    def quantize(self, values: torch.Tensor, order: torch.Tensor | None = None) -> Parts:
        """`order` is that of the stored tensors which the result will be written to."""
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

    def replace_rows(self, old: Parts, new: Parts, changed: torch.Tensor, k: int) -> None:
        """Writes a matrix's changed rows, and any others that share their scales or a stored row."""
        if old.global_scale is not None and old.global_scale.ne(new.global_scale).any():  # type: ignore[arg-type]
            return old.copy_(new)
        unit = max(self.stored_rows)
        changed = functional.pad(changed, (0, -len(changed) % unit)).view(-1, unit).any(1)
        for kept, fresh, step in zip(old[:2], new[:2], self.stored_rows, strict=True):
            chosen = changed.repeat_interleave(unit // step)[: len(kept), None]
            as_integers(kept).copy_(torch.where(chosen, as_integers(fresh), as_integers(kept)))


def has_row_factors(global_scale: object, shape: Sequence[int]) -> bool:
    """Experts whose gate and up projection were quantised apart have a second level of scales for each."""
    return len(shape) == 3 and shape[1] > 1 and getattr(global_scale, "shape", None) == tuple(shape[:2])


def matrices(parts: Parts, shape: Sequence[int]) -> Iterator[tuple[tuple[int, ...], Parts]]:
    """Each matrix's index in the weight, and views of its tensors."""
    for index in [(matrix,) for matrix in range(shape[0])] if len(shape) == 3 else [()]:
        yield index, parts.map(lambda part: part[index])  # noqa: B023


def row_ranges(n: int, k: int, least_values: int = 2**16) -> Iterator[slice]:
    """Temporaries take several times the rows they serve, so a large matrix is taken in 32 ranges."""
    step = -(-max(n // 32, least_values // max(k, 1), 1) // GROUP) * GROUP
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
