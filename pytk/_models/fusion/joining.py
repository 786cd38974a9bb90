"""Lays layers' weights one after another in memory, where the binding finds them to be one matrix."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from pytk._tensor.store import lasting


def _are_adjacent(tensors: Sequence[torch.Tensor]) -> bool:
    return all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in itertools.pairwise(tensors))


def _adjacent(tensors: Sequence[Any]) -> Sequence[torch.Tensor]:
    """Copies in one allocation, or the tensors themselves if they are so already or cannot be.

    Each copy has a storage of its own over its share. As plain views, safetensors would take them for tied
    weights, and torch.save would write all of them for any one.
    """
    first = tensors[0]
    if first.is_meta or _are_adjacent(tensors) or len({(t.dtype, t.device) for t in tensors}) > 1:
        return tensors
    ends = list(itertools.accumulate(tensor.nbytes for tensor in tensors))
    whole = first.new_empty(ends[-1], dtype=torch.uint8).untyped_storage()
    return [
        tensor.new_empty(0).set_(whole[end - tensor.nbytes : end], 0, tensor.shape).copy_(tensor)
        for tensor, end in zip(tensors, ends, strict=True)
    ]


def join(layers: Sequence[Any]) -> None:
    """Every weight and bias keeps its value and stays the same object."""
    stores = [layer.weight._store for layer in layers]
    with lasting():
        for name in "data", "scale":
            for store, part in zip(stores, _adjacent([getattr(s.parts, name) for s in stores]), strict=True):
                store.set_part(name, part)
        biases = [layer._parameters.get("bias") for layer in layers]
        if all(type(bias) is torch.nn.Parameter and not bias.is_inference() for bias in biases):
            for bias, moved in zip(biases, _adjacent(biases), strict=True):
                bias.data = moved
