"""What the layouts of 4-bit integers share: words of eight nibbles, and groups of any size."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from pytk._formats import VARIANTS, Format, Parts, format_named
from pytk._formats.int4 import GROUPS, WHOLE_ROW
from pytk._formats.reordered import reordered_key
from pytk._models.checkpoint.layouts.base import Entries, Layout, Matrix, Shape
from pytk._ops.four_bit import one_to_a_byte, padded_bytes, two_to_a_byte

MIDDLE = 8


def check_group_size(size: Any, where: str) -> int:
    if type(size) is not int or not (size == WHOLE_ROW or (size > 0 and size % min(GROUPS) == 0)):
        raise ValueError(
            f"the checkpoint uses group_size {size!r}{where}, which pytk cannot hold exactly; it takes "
            f"multiples of {min(GROUPS)}, and {WHOLE_ROW} for a whole row"
        )
    return size


def words_for(count: int) -> int:
    return -(-count // 8)


def as_bytes(words: torch.Tensor) -> torch.Tensor:
    return words.contiguous().flatten().view(torch.uint8).view(len(words), 4 * words.shape[1])


def as_words(pairs: torch.Tensor) -> torch.Tensor:
    """Rows of bytes as int32, with zeros after the last."""
    return padded_bytes(pairs, 1, 4).contiguous().flatten().view(torch.int32).view(len(pairs), -1)


def as_pairs(nibbles: torch.Tensor) -> torch.Tensor:
    return two_to_a_byte(padded_bytes(nibbles, 1, 2))


def nibbles_of(words: torch.Tensor, count: int) -> torch.Tensor:
    """The first so many of each row, from the lowest bits up."""
    return one_to_a_byte(as_bytes(words))[:, :count]


def _regrouped(by_group: torch.Tensor, old: int, new: int, k: int) -> torch.Tensor:
    """Each new group takes the value of the old one that it starts in."""
    return by_group[:, torch.arange(0, k, new, device=by_group.device) // old]


def _width(group_size: int, k: int) -> int:
    return min(group_size, k) if group_size > 0 else k


@dataclass(frozen=True)
class Int4Layout(Layout):
    group_size: int
    # pytk's own checkpoints repeat scales where a format takes no partial group. This is the weight's size.
    joined_size: int | None = None
    # The configuration says that the columns are not in the order of their groups.
    is_reordered: bool = False

    _g_idx_leaf: ClassVar[str]

    @abstractmethod
    def _read(self, matrix: Matrix, groups: int) -> Parts:
        """The codes, and a scale and a zero point for each of the checkpoint's own groups."""

    @abstractmethod
    def _write(self, plain: Parts, shape: Shape) -> Entries: ...

    def _scale_types(self, dtype: torch.dtype) -> tuple[torch.dtype, ...]:
        """Those that other libraries expect, the likeliest first."""
        return torch.float16, torch.bfloat16

    def groups(self, k: int) -> int:
        return -(-k // _width(self.group_size, k))

    def for_columns(self, k: int) -> Layout:
        is_one_group = self.groups(k) == 1
        return replace(self, group_size=WHOLE_ROW) if is_one_group else self

    def format_for(self, k: int) -> Format:
        size = self.joined_size or self.group_size
        if size not in GROUPS:
            is_one_group = _width(size, k) == k
            size = WHOLE_ROW if is_one_group else max(held for held in GROUPS if size % held == 0)
        return format_named(self.scheme, size, k)

    def holds(self, format: Format, k: int) -> bool:
        """Whether a weight that it wrote would be read as it was, whatever the order of its columns."""
        own = self.format_for(k)
        return (own.scheme, own.scale_block) == (format.scheme, format.scale_block)

    def format(self, matrix: Matrix) -> Format:
        format = self.format_for(matrix.shape[1])
        return format if self._order(matrix) is None else VARIANTS[reordered_key(format.key)]

    def _order(self, matrix: Matrix) -> torch.Tensor | None:
        """The columns, sorted by their groups. None if they stand so already."""
        k, leaf = matrix.shape[1], self._g_idx_leaf
        stored = matrix.take(leaf, (torch.int32, torch.int64), [(k,)]) if matrix.has(leaf) else None
        if self.groups(k) == 1:
            return None
        # compressed-tensors fills it with -1 until it has an order.
        if stored is None or (stored == -1).all():
            if self.is_reordered:
                raise ValueError(
                    f"the configuration says that columns are reordered, but no {matrix.key(leaf)} says how"
                )
            return None
        groups, order = stored.long().sort(stable=True)
        if not torch.equal(groups, torch.arange(k, device=groups.device) // self.group_size):
            raise ValueError(
                f"{matrix.key(leaf)} does not put {self.group_size} columns in each of the groups 0 to "
                f"{self.groups(k) - 1}"
            )
        return None if torch.equal(groups, stored.long()) else order

    def read(self, matrix: Matrix) -> Parts:
        k = matrix.shape[1]
        stored, held = _width(self.group_size, k), _width(self.format_for(k).scale_block[1], k)
        plain, regrouped = self._read(matrix, self.groups(k)), {}
        for name in "scale", "zero_point":
            regrouped[name] = _regrouped(given := getattr(plain, name), stored, held, k)
            if held > stored and not torch.equal(_regrouped(regrouped[name], held, stored, k), given):
                raise ValueError(
                    f"the checkpoint's pytk record gives {matrix.name} groups of {held}, but its {name}s "
                    "differ within one"
                )
        if (order := self._order(matrix)) is not None:
            regrouped["g_idx"] = (order.argsort() // held).int()
        return plain._replace(**regrouped)

    def write(self, plain: Parts, format: Format, shape: Shape, dtype: torch.dtype) -> Entries:
        k = shape[1]
        held, stored = _width(format.scale_block[1], k), _width(self.group_size, k)
        assert plain.zero_point is not None
        scale, zero_point = (_regrouped(part, held, stored, k) for part in (plain.scale, plain.zero_point))
        exact = (scale.to(kind) for kind in self._scale_types(dtype) if scale.to(kind).float().equal(scale))
        entries = self._write(plain._replace(scale=next(exact, scale), zero_point=zero_point), shape)
        return {leaf: tensor.contiguous().cpu() for leaf, tensor in entries.items()}


@dataclass(frozen=True)
class TransposedInt4(Int4Layout):
    """GPTQ and AWQ, which name their tensors alike."""

    _g_idx_leaf = "g_idx"
    holds_conv1d = True

    def takes(self, leaf: str, dtype: torch.dtype) -> bool:
        return (leaf, dtype) == ("qweight", torch.int32)

    def fits(self, matrix: Matrix) -> bool:
        n, k = matrix.shape
        return matrix.has_shape("scales", (self.groups(k), n))
