"""The state of a layer whose weight is sharded, by FSDP, by tensor parallelism or by both."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from pytk._tensor import QuantizedTensor
from pytk._tensor.collectives import share_of, spread
from pytk._tensor.fsdp import ShardStore, sharded_like
from pytk._tensor.split import Split
from pytk._tensor.store import Store
from pytk.nn import _state
from pytk.nn._slot import local_of


def split_of(layer: Any) -> Split | None:
    weight = layer.weight
    if isinstance(weight, DTensor) and not isinstance(weight._local_tensor._store, ShardStore):  # type: ignore[attr-defined]
        return Split(weight.device_mesh, *weight.placements)  # transformers' tensor parallelism
    return layer._split


def whole_shape(layer: Any) -> tuple[int, ...]:
    store, split = local_of(layer.weight)._store, split_of(layer)
    return split.whole_shape(store) if split else store.shape


def whole_store(layer: Any) -> Store:
    """Every rank must call it."""
    store, split = local_of(layer.weight)._store, split_of(layer)
    store = store.whole() if isinstance(store, ShardStore) else store
    return split.whole(store) if split else store


def entries(layer: Any, of_whole: bool) -> dict[str, torch.Tensor]:
    """Those of the whole weight, which every rank must ask for, or else of its tensor-parallel share."""
    store, split = local_of(layer.weight)._store, split_of(layer) if of_whole else None
    if isinstance(store, ShardStore):
        return _state.entries(whole_store(layer)) if split else _state.entries(store, store.spread_parts())
    return (
        _state.entries(store, split.spread_parts(store), split.whole_shape(store))
        if split
        else _state.entries(store)
    )


def own_share(layer: Any, store: Store, is_whole: bool) -> torch.Tensor:
    """What this rank's `weight` becomes, given the whole weight or its tensor-parallel share."""
    weight, split = layer.weight, split_of(layer)
    store = split.share(store) if split and is_whole else store
    if not isinstance(weight, DTensor):
        return QuantizedTensor._over(store, weight.dtype)
    is_fsdp = isinstance(local_of(weight)._store, ShardStore)
    local = sharded_like(weight, store) if is_fsdp else QuantizedTensor._over(store, weight.dtype)
    return with_local(weight, local)


def with_local(like: Any, local: torch.Tensor) -> DTensor:
    return spread(local, like.device_mesh, like.placements, like.shape)


def bias_like(bias: Any, given: torch.Tensor, is_whole: bool) -> torch.Tensor:
    """A loaded bias, as a DTensor like the layer's own."""
    if isinstance(given, DTensor) or given.shape != (bias if is_whole else bias._local_tensor).shape:
        return given
    return with_local(bias, share_of(given, bias.device_mesh, bias.placements) if is_whole else given)
