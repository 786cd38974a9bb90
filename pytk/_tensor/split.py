"""A weight under tensor parallelism, where each rank's share is a quantised weight of its own."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard

from pytk._formats import Format, Parts
from pytk._formats.base import as_integers
from pytk._tensor.collectives import gathered, share_of, spread
from pytk._tensor.store import Store, lasting


@dataclass(frozen=True)
class Split:
    mesh: DeviceMesh
    placement: Any  # a Shard or its strided kin, along the N rows (0) or the K columns (1)

    def whole_shape(self, local: Store) -> tuple[int, ...]:
        return tuple(
            size * (self.mesh.size() if dim == self.placement.dim else 1)
            for dim, size in enumerate(local.shape)
        )

    def check(self, format: Format, shape: tuple[int, ...]) -> None:
        dim, ranks = self.placement.dim, self.mesh.size() * getattr(self.placement, "split_factor", 1)
        name, step = ("out_features", "in_features")[dim], format.cuts[dim]
        length, left_over = divmod(shape[dim], ranks)
        if left_over:
            raise ValueError(f"{name} is {shape[dim]}, which {ranks} ranks cannot share evenly")
        if ranks > 1 and not step:
            raise ValueError(
                "the weight has a g_idx (desc_act), so its groups are scattered over in_features, which "
                "cannot be sharded; shard its out_features, or leave the layer whole"
            )
        if ranks > 1 and length % step:
            raise ValueError(
                f"{name} is {shape[dim]}, and shards of {length} would cut a scale block or a byte: "
                f"{format.key} needs a multiple of {step}"
            )

    def _shared(self, format: Format) -> list[str]:
        """The tensors of which every rank needs the whole."""
        of_rows = [] if format.scale_block[self.placement.dim] else ["scale", "zero_point"]
        return ["global_scale", "order", "g_idx", *of_rows]

    def share(self, whole: Store) -> Store:
        format, ranks = whole.format, self.mesh.size()
        self.check(format, whole.shape)
        shape = tuple(
            size // (ranks if dim == self.placement.dim else 1) for dim, size in enumerate(whole.shape)
        )
        with lasting():
            plain = {
                name: part if name in self._shared(format) else share_of(part, self.mesh, [self.placement])
                for name, part in format.unpack(whole.parts, whole.shape).present().items()
            }
            return Store(format, format.pack(Parts(**plain), shape), shape, whole.transposed, whole.name)

    def _joined(self, local: torch.Tensor) -> torch.Tensor:
        shape = list(local.shape)
        shape[self.placement.dim] *= self.mesh.size()
        return gathered(spread(local.contiguous(), self.mesh, [self.placement], shape))

    def _ranks_agree(self, local: Store) -> bool:
        """Writing values to a shard gives it scales of its own, even where the ranks had shared one."""
        shared = [part for name, part in local.parts.present().items() if name in self._shared(local.format)]
        if local.parts.data.is_meta or not shared:
            return True
        bits = torch.cat([as_integers(part).flatten() for part in shared])[None]
        of_all = gathered(spread(bits, self.mesh, [Shard(0)], (self.mesh.size(), bits.shape[1])))
        return bool((of_all == of_all[0]).all())

    def whole(self, local: Store) -> Store:
        """Every rank must call it."""
        format, shape = local.format, self.whole_shape(local)
        if not self._ranks_agree(local):
            warnings.warn(
                f"the shards of {local.name} have different scales since values were written to them, so the "
                "whole weight is quantised again. Write values before sharding to avoid that rounding",
                stacklevel=2,
            )
            values = self._joined(Store(format, local.parts, local.shape).read(torch.float32))
            return Store(format, format.quantize(values), shape, local.transposed, local.name)
        plain = {
            name: part if name in self._shared(format) else self._joined(part)
            for name, part in format.unpack(local.parts, local.shape).present().items()
        }
        return Store(format, format.pack(Parts(**plain), shape), shape, local.transposed, local.name)

    def spread_parts(self, local: Store) -> Parts:
        """The whole weight's stored tensors, for a distributed checkpoint. Every rank must call it.

        They are DTensors over the shards' own memory, unless the shards cut the stored layout's tiles.
        """
        dim, format = self.placement.dim, local.format
        is_tiled = local.shape[dim] % (max(format.stored_rows), format.stored_columns)[dim] == 0
        whole, own = format.empty(self.whole_shape(local), "meta").present(), local.parts.present()
        # A stored layout may repeat a row's one scale along K, and then no rank holds all of it.
        holds_shared = all(own[name].shape == whole[name].shape for name in own.keys() & self._shared(format))
        if not (is_tiled and holds_shared and type(self.placement) is Shard and self._ranks_agree(local)):
            return self.whole(local).parts
        return Parts(
            **{
                name: spread(
                    part,
                    self.mesh,
                    [Replicate() if name in self._shared(format) else self.placement],
                    whole[name].shape,
                )
                if part.dim()
                else part
                for name, part in own.items()
            }
        )
