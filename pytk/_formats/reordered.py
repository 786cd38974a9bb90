"""GPTQ's `desc_act`: INT4 whose groups are scattered along K, as `g_idx` says.

The columns are stored sorted by their groups, and x is gathered into the same order before each GEMM.
"""

from collections.abc import Sequence

import torch

from pytk._formats.base import Parts, row_ranges, with_bytes
from pytk._formats.int4 import Int4, group_count
from pytk._ops.call import Call, Scale
from pytk._ops.checks import check_device, check_tensor
from pytk._ops.four_bit import one_to_a_byte, two_to_a_byte


class Reordered(Int4):
    """Stored column j is the weight's column `order[j]`. It is always one matrix."""

    def __init__(self, group: int, fp8: bool) -> None:
        super().__init__(group, fp8)
        self.key = reordered_key(self.key)

    @property
    def cuts(self) -> tuple[int, int]:
        return 1, 0

    def empty(self, shape: Sequence[int], device: torch.device | str) -> Parts:
        if len(shape) != 2:
            raise ValueError(f"a weight with a g_idx is one matrix; got shape {list(shape)}")
        order = torch.arange(shape[1], dtype=torch.int32, device=device)
        return super().empty(shape, device)._replace(order=order)

    def quantize(self, values: torch.Tensor, order: torch.Tensor | None = None) -> Parts:
        if order is None or values.is_meta:
            return super().quantize(values)
        if (order.sort().values != torch.arange(len(order), device=order.device)).any():
            raise ValueError("the weight's g_idx is unset, as after to_empty; load its state dict first")
        return super().quantize(values.index_select(1, order))._replace(order=order.clone())

    def unpack(self, parts: Parts, shape: Sequence[int]) -> Parts:
        plain, places = super().unpack(parts, shape), _places(parts)
        return plain._replace(data=_moved(plain.data, places), g_idx=places // self.group)

    def dequantize(self, parts: Parts, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return super().dequantize(parts, shape, dtype).index_select(1, _places(parts))

    def keywords(self, x: torch.Tensor, x_scale: Scale, parts: Parts, n: int) -> Call:
        order = parts.order
        assert order is not None
        return super().keywords(with_bytes(x, lambda t: t.index_select(-1, order)), x_scale, parts, n)

    def _pack_into(self, parts: Parts, plain: Parts) -> None:
        assert parts.order is not None and plain.g_idx is not None
        parts.order.copy_(plain.g_idx.argsort(stable=True))
        super()._pack_into(parts, plain._replace(data=_moved(plain.data, parts.order), g_idx=None))


def reordered_key(key: str) -> str:
    return f"{key}, g_idx"


def _places(parts: Parts) -> torch.Tensor:
    """Where each of the weight's columns is stored."""
    assert parts.order is not None
    return parts.order.argsort().int()


def _moved(data: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
    """Packed codes whose column j was `sources[j]`. The nibble that pads an odd K stays where it is."""
    k, moved = len(sources), torch.empty_like(data, memory_format=torch.contiguous_format)
    sources = torch.nn.functional.pad(sources, (0, k % 2), value=k)
    for rows in () if data.is_meta else row_ranges(len(data), k):
        moved[rows] = two_to_a_byte(one_to_a_byte(data[rows]).index_select(1, sources))
    return moved


def reorders(g_idx: torch.Tensor, data: torch.Tensor, k: int, group: int) -> bool:
    """Checks a `g_idx`, and says whether its groups differ from the contiguous ones."""
    check_tensor("g_idx", g_idx, (torch.int32, torch.int64))
    check_device("g_idx", g_idx, "data", data)
    if g_idx.shape not in ((k,), (*data.shape[:-2], k)):
        raise ValueError(f"g_idx has shape {list(g_idx.shape)}; it must be [{k}], a group for each column")
    if g_idx.is_meta:
        is_scattered = group_count(k, group) > 1
    else:
        contiguous = torch.arange(k, device=g_idx.device) // (group if group > 0 else max(k, 1))
        if (g_idx.sort().values != contiguous).any():
            raise ValueError(
                f"g_idx must number its {group_count(k, group)} groups from 0, and give every one but the "
                f"last exactly {group if group > 0 else k} columns"
            )
        is_scattered = bool((g_idx != contiguous).any())
    if is_scattered and data.dim() == 3:
        raise ValueError(
            "g_idx reorders the columns (desc_act), which pytk supports for one matrix and not for a stack "
            "of experts, since they share one x"
        )
    return is_scattered
