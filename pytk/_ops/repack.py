"""Copies of operands that TMA cannot address."""

from collections.abc import Sequence

import torch

import pytk._C as _C

ROW_ALIGNMENT = 16


def has_aligned_rows(tensor: torch.Tensor) -> bool:
    *outer, inner = tensor.stride()
    size = tensor.element_size()
    addresses = (tensor.data_ptr(), *(stride * size for stride in outer))
    return inner == 1 and not tensor.is_neg() and all(offset % ROW_ALIGNMENT == 0 for offset in addresses)


def empty_with_aligned_rows(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    step = ROW_ALIGNMENT // dtype.itemsize
    padded = like.new_empty((*shape[:-1], (shape[-1] + step - 1) // step * step), dtype=dtype)
    return padded[..., : shape[-1]]


def with_aligned_rows(tensor: torch.Tensor) -> torch.Tensor:
    """A copy on Hopper. The padding is never read, since tensor maps carry the true sizes."""
    copy = empty_with_aligned_rows(tensor, tensor.shape, tensor.dtype)
    if tensor.dim() not in (2, 3) or tensor.stride(-2) != 1 or tensor.is_neg():
        return copy.copy_(tensor)
    _C._transpose(tensor, copy)
    return copy
