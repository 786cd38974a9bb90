"""One rank's range of a module's experts, and the exchange of tokens and results around it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor

from pytk._tensor import QuantizedTensor
from pytk._tensor.collectives import gathered, spread
from pytk.nn import _experts, _state
from pytk.nn._quantized_experts import convert_experts
from pytk.nn._slot import as_parameter


@dataclass(frozen=True)
class ExpertShare:
    mesh: DeviceMesh
    count: int  # on all the ranks together
    layout: Placement  # of the tokens

    @property
    def own(self) -> slice:
        """As torch shards a dimension, so the last ranks may have fewer."""
        step, rank = -(-self.count // self.mesh.size()), self.mesh.get_local_rank()
        return slice(min(rank * step, self.count), min((rank + 1) * step, self.count))

    def run(self, layer: Callable[..., torch.Tensor], *given: Any) -> torch.Tensor:
        """Every rank sees all the tokens. Its own experts' share of their results is then added up."""

        def whole(tensor: Any) -> torch.Tensor:
            if not isinstance(tensor, DTensor):
                tensor = DTensor.from_local(tensor, self.mesh, [self.layout], run_check=False)
            return tensor.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])

        count = len(given[0])
        if self.layout != Replicate() and not isinstance(given[0], DTensor):
            extra = self._most_tokens(given[0]) - count
            given = tuple(
                torch.nn.functional.pad(tensor, (0, 0, 0, extra), value=nothing) if extra else tensor
                for tensor, nothing in zip(given, (0, -1, 0), strict=True)
            )
        x, ids, weights = map(whole, given)
        # Other ranks' ids then lie outside the range.
        share = DTensor.from_local(
            layer(x, ids - self.own.start, weights), self.mesh, [Partial()], run_check=False
        )
        out = share.redistribute(placements=[self.layout])
        return out if isinstance(given[0], DTensor) else out.to_local()[:count]

    def _most_tokens(self, x: torch.Tensor) -> int:
        """On any rank, since collectives take one size. A graph cannot ask, so its ranks must agree."""
        if torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            return len(x)
        most = torch.tensor(len(x), device=x.device)
        dist.all_reduce(most, dist.ReduceOp.MAX, self.mesh.get_group())
        return int(most)

    def spread(self, entries: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """A quantised weight's entries as shards of the whole weight's."""

        def sharded(key: str, entry: torch.Tensor) -> torch.Tensor:
            dim = _experts_dim(key, entry)
            return spread(
                entry, self.mesh, [Shard(dim)], (*entry.shape[:dim], self.count, *entry.shape[dim + 1 :])
            )

        return {key: entry if key == _state.HEADER else sharded(key, entry) for key, entry in entries.items()}

    def own_entries(self, entries: dict[str, Any]) -> dict[str, Any]:
        """The reverse, which also takes the whole weight's."""
        own = dict(entries)
        for key, entry in entries.items():
            if key == _state.HEADER or entry is None:
                continue
            dim = _experts_dim(key, entry)
            if entry.shape[dim : dim + 1] != (self.count,):
                raise ValueError(f"a tensor of shape {list(entry.shape)} cannot be of {self.count} experts")
            if isinstance(entry, DTensor) and (entry.device_mesh, entry.placements) == (
                self.mesh,
                (Shard(dim),),
            ):
                own[key] = entry.to_local()
            else:
                own[key] = gathered(entry).narrow(dim, self.own.start, self.own.stop - self.own.start).clone()
        return own

    def as_own(self, given: torch.Tensor, parameter: Any) -> torch.Tensor:
        if isinstance(given, DTensor):
            return given
        return distribute_tensor(given.to(parameter.device), self.mesh, [Shard(0)], src_data_rank=None)


def _experts_dim(key: str, entry: torch.Tensor) -> int:
    """A state dict's codes have a leading 1."""
    return int(key == "weight" and entry.dim() == 4)


def shard_experts(module: Any, mesh: DeviceMesh, layout: Placement, source_rank: int | None) -> None:
    if not _experts.is_experts(module):
        raise TypeError(f"ExpertParallel takes a transformers module of experts; got {type(module).__name__}")
    if mesh.ndim != 1 or getattr(module, "_share", None) is not None:
        raise ValueError("experts are sharded once, over a mesh of one dimension")
    if reason := _experts.experts_obstacle(module):
        raise ValueError(f"ExpertParallel cannot shard {type(module).__name__}, which {reason}")
    if not _experts.takes(module, module.down_proj):
        raise TypeError(f"the experts are {module.down_proj.dtype}; quantise them, or cast them to 16 bits")
    share = ExpertShare(mesh, len(module.down_proj), layout)
    convert_experts(module)
    for name, whole in list(module._parameters.items()):
        if not isinstance(whole, QuantizedTensor):
            sharded = distribute_tensor(whole.detach(), mesh, [Shard(0)], src_data_rank=source_rank)
            module._parameters[name] = torch.nn.Parameter(sharded, whole.requires_grad)
            continue
        if not whole.is_meta:
            whole = whole.detach().to(mesh.device_type)
            if source_rank is not None:
                dist.broadcast(whole, group=mesh.get_group(), group_src=source_rank)
        store = whole._store.map(lambda part: part[share.own].clone())
        store = replace(store, shape=(len(store.parts.data), *store.shape[1:]))
        module._parameters[name] = as_parameter(QuantizedTensor._over(store, whole.dtype))
    module._share = share
