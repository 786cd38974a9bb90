"""A rank's share of a quantised weight under FSDP2, which gathers codes and scales in place of values."""

from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from pytk._formats import Parts
from pytk._formats.base import as_integers
from pytk._ops.repack import ROW_ALIGNMENT
from pytk._tensor.callers import FSDP, called_from
from pytk._tensor.collectives import gathered, share_of, spread
from pytk._tensor.store import Store, lasting
from pytk._tensor.tensor import QuantizedTensor


@dataclass(eq=False)
class ShardStore(Store):
    """Each stored tensor is split by its own rows, so gathering gives the whole weight with no repacking.

    Those need not be the rows of values that FSDP assigns to this rank. Reading the values then needs the
    other ranks, as writing them always does, since scales may span ranks.
    """

    mesh: DeviceMesh = field(kw_only=True)
    placements: tuple[Placement, ...] = field(kw_only=True)  # of the values

    @staticmethod
    def of(whole: Store, mesh: DeviceMesh, placements: tuple[Placement, ...]) -> "ShardStore":
        store = ShardStore(**vars(whole), mesh=mesh, placements=placements)
        return cast(ShardStore, store.map(lambda part: share_of(part, mesh, store._placements_of(part))))

    def _placements_of(self, part: torch.Tensor) -> list[Placement]:
        return [Shard(0) if part.dim() and not p.is_replicate() else Replicate() for p in self.placements]

    def _shape_and_offset(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return compute_local_shape_and_global_offset(super().dense_shape, self.mesh, self.placements)

    @property
    def dense_shape(self) -> tuple[int, ...]:
        return self._shape_and_offset()[0]

    def spread_parts(self) -> Parts:
        whole = self.format.empty(self.shape, "meta").present()
        return Parts(
            **{
                name: spread(part, self.mesh, self._placements_of(part), whole[name].shape)
                if part.dim()
                else part
                for name, part in self.parts.present().items()
            }
        )

    def whole(self) -> Store:
        return Store(self.format, self.spread_parts().map(gathered), self.shape, self.transposed, self.name)

    def _holds_its_own_rows(self) -> bool:
        (ranks,) = [self.mesh.size(dim) for dim, p in enumerate(self.placements) if not p.is_replicate()] or [
            1
        ]
        is_by_rows = not self.transposed and all(p.is_replicate() or p == Shard(0) for p in self.placements)
        # Every row needs the whole order of the columns, of which a rank holds only its share.
        is_whole = self.parts.order is None and -(-self.shape[0] // ranks) % max(self.format.stored_rows) == 0
        return is_by_rows and (ranks == 1 or is_whole)

    def read(self, dtype: torch.dtype) -> torch.Tensor:
        shape, offset = self._shape_and_offset()
        if self._holds_its_own_rows():
            return Store(self.format, self.parts, shape).read(dtype)
        ranges = tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))
        return self.whole().read(dtype)[ranges].contiguous()

    def around(self, first: int, last: int) -> tuple[Store, int]:
        return self, 0

    def write(self, values: torch.Tensor) -> None:
        whole = self.whole()
        whole.write(gathered(spread(values.contiguous(), self.mesh, self.placements, whole.dense_shape)))
        self.parts.copy_(ShardStore.of(whole, self.mesh, self.placements).parts)


class WeightShard(QuantizedTensor):
    _store: ShardStore

    def new_zeros(self, size: Any, *arguments: Any, **options: Any) -> torch.Tensor:  # type: ignore[override]
        """FSDP pads a short shard by copying it into zeros. Here padding waits for the gather."""
        if called_from(FSDP, "reset_sharded_param"):
            return self._over(self._store, self.dtype, size)
        return super().new_zeros(size, *arguments, **options)

    def untyped_storage(self) -> torch.UntypedStorage:
        """FSDP compares addresses to learn whether its floats were replaced, and a wrapper has no address."""
        if called_from(FSDP, "reset_sharded_param"):
            return self._data.untyped_storage()
        return super().untyped_storage()

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        names, context = super().__tensor_flatten__()
        return names, (context, self._store.mesh, self._store.placements)

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, shape: Any, strides: Any) -> "QuantizedTensor":
        whole = QuantizedTensor.__tensor_unflatten__(inner, context[0], shape, strides)
        store = ShardStore(**vars(whole._store), mesh=context[1], placements=context[2])
        return WeightShard._over(store, whole.dtype, shape, strides, int(whole.storage_offset()))

    def fsdp_pre_all_gather(self, mesh: DeviceMesh) -> tuple[list[torch.Tensor], list[int] | None]:
        if mesh.size() == 1:
            return _joined(self._store.parts)
        whole, inputs = self._store.format.empty(self._store.shape, "meta").present(), []
        for name, part in self._store.parts.present().items():
            bits = as_integers(part.view(-1))
            # Every rank sends as much as the first, whose share is the largest.
            length = -(-len(whole[name]) // mesh.size()) * whole[name].shape[1:].numel() if part.dim() else 1
            inputs.append(
                bits if len(bits) == length else torch.nn.functional.pad(bits, (0, length - len(bits)))
            )
        return inputs, None

    def fsdp_post_all_gather(
        self,
        outputs: tuple[torch.Tensor, ...],
        joined_sizes: list[int] | None,
        dtype: torch.dtype,
        *,
        out: Any = None,
    ) -> tuple[QuantizedTensor, tuple[torch.Tensor, ...]] | None:
        if out is not None:
            return None  # its tensors are views of the outputs, which FSDP has filled again
        store = self._store
        whole = store.format.empty(store.shape, "meta").present()
        outputs = outputs[0].split(joined_sizes) if joined_sizes else outputs
        parts = {
            name: bits.view(part.dtype)[: part.numel()].view(part.shape)
            for (name, part), bits in zip(whole.items(), outputs, strict=True)
        }
        unsharded = Store(store.format, Parts(**parts), store.shape, store.transposed, store.name)
        return QuantizedTensor._over(unsharded, dtype), ()


def _joined(parts: Parts) -> tuple[list[torch.Tensor], list[int]]:
    """With one rank, FSDP passes on only the first tensor. So that holds them all, each aligned for TMA."""
    each = [part.view(-1).view(torch.uint8) for part in parts.present().values()]
    padded = [torch.nn.functional.pad(bits, (0, -len(bits) % ROW_ALIGNMENT)) for bits in each]
    return [torch.cat(padded)], [len(bits) for bits in padded]


def sharded_like(parameter: DTensor, whole: Store) -> QuantizedTensor:
    return WeightShard._over(
        ShardStore.of(whole, parameter.device_mesh, parameter.placements), parameter.dtype
    )


def keep_quantized(parameter: DTensor, weight: QuantizedTensor) -> None:
    """FSDP has made `parameter` by copying its rows of `weight` as floats. This puts codes in their place."""
    if any(placement.is_shard() and placement != Shard(0) for placement in parameter.placements):
        raise ValueError(
            f"FSDP can shard {weight._store.name} only along dimension 0; "
            "have shard_placement_fn return None for it"
        )
    floats = parameter._local_tensor
    with lasting():
        shard = sharded_like(parameter, weight._store).to(floats.device)
        parameter._local_tensor = shard.pin_memory() if not floats.is_meta and floats.is_pinned() else shard
    # FSDP refers to the floats until its first forward pass, but never reads them. Pinned ones cannot be
    # freed before that.
    if (storage := floats.untyped_storage()).resizable():
        storage.resize_(0)
