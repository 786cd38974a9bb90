"""Styles for `torch.distributed.tensor.parallel.parallelize_module` that shard quantised layers.

The two for linear layers take the arguments of torch's styles of the same names, and treat other modules
as those do.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Placement,
    Replicate,
    Shard,
    distribute_tensor,
    parallel,
)

from pytk._tensor.split import Split
from pytk.nn._expert_share import shard_experts
from pytk.nn._linear import Linear, convert
from pytk.nn._slot import own_share

__all__ = ["ColwiseParallel", "ExpertParallel", "RowwiseParallel"]


def _keep_shard(layer: Linear, mesh: DeviceMesh, dim: int, source_rank: int | None) -> None:
    if mesh.ndim != 1 or layer._shard or layer._is_sharded():
        raise ValueError("a layer is sharded once, over a mesh of one dimension, and before fully_shard")
    split = Split(mesh, Shard(dim))
    split.check(layer.weight._store.format, layer.weight._store.shape)
    if not layer.weight.is_meta:
        layer.to(mesh.device_type)
    if source_rank is not None and not layer.weight.is_meta:
        dist.broadcast(layer.weight.detach(), group=mesh.get_group(), group_src=source_rank)
    convert(layer, split.share(layer.weight._store), layer.weight.dtype)
    if layer.bias is not None:
        # As a DTensor, so that norms of gradients count every rank's share, and a shared bias once.
        placement = Shard(0) if dim == 0 else Replicate()
        bias = distribute_tensor(layer.bias.detach(), mesh, [placement], src_data_rank=source_rank)
        layer.bias = torch.nn.Parameter(bias, layer.bias.requires_grad)
    layer._shard = f"{('column', 'row')[dim]}_shard_{mesh.get_local_rank()}_of_{mesh.size()}."
    layer._split, layer._adds_bias = split, dim == 0


@dataclass(frozen=True)
class _Exchange:
    """The hooks around a shard, which turns all of x into some columns, or some of x into a partial sum."""

    mesh: DeviceMesh
    by_columns: bool
    input_layouts: Any
    output_layouts: Any
    use_local_output: bool

    def before(self, layer: Linear, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
        (x,) = inputs
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, self.mesh, self.input_layouts, run_check=False)
        if self.by_columns:
            return x.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])
        return x.redistribute(placements=[Shard(x.dim() - 1)]).to_local()

    def after(self, layer: Linear, inputs: Any, local: torch.Tensor) -> torch.Tensor:
        layout = Shard(local.dim() - 1) if self.by_columns else Partial()
        out = DTensor.from_local(local, self.mesh, [layout], run_check=False)
        out = out.redistribute(placements=self.output_layouts)
        if not self.by_columns and layer.bias is not None:
            bias = own_share(layer.bias).to(local.dtype)
            out = out + DTensor.from_local(bias, self.mesh, [Replicate()], run_check=False)  # type: ignore[assignment]
        return out.to_local() if self.use_local_output else out


def _parallelize(style: Any, layer: Linear, mesh: DeviceMesh, by_columns: bool) -> Linear:
    _keep_shard(layer, mesh, 0 if by_columns else 1, style.src_data_rank)
    exchange = _Exchange(mesh, by_columns, style.input_layouts, style.output_layouts, style.use_local_output)
    layer.register_forward_pre_hook(exchange.before)
    layer.register_forward_hook(exchange.after)
    return layer


class ColwiseParallel(parallel.ColwiseParallel):
    """Each rank keeps some of the output features, with their scales and bias."""

    def _apply(self, module: torch.nn.Module, device_mesh: DeviceMesh) -> torch.nn.Module:
        if isinstance(module, Linear):
            return _parallelize(self, module, device_mesh, by_columns=True)
        return super()._apply(module, device_mesh)


class RowwiseParallel(parallel.RowwiseParallel):
    """Each rank keeps some of the input features, with their scales. The ranks' outputs are summed."""

    def _apply(self, module: torch.nn.Module, device_mesh: DeviceMesh) -> torch.nn.Module:
        if isinstance(module, Linear):
            return _parallelize(self, module, device_mesh, by_columns=False)
        return super()._apply(module, device_mesh)


class ExpertParallel(parallel.ParallelStyle):
    """Each rank keeps a range of a transformers module's experts, quantised or in 16 bits.

    Args:
        input_layouts: `Replicate()`, the default, where every rank has the same tokens. With `Shard(0)`, each
            has its own, and gets their results.
    """

    def __init__(self, *, input_layouts: Placement | None = None) -> None:
        super().__init__()
        self.input_layouts = input_layouts or Replicate()
        if self.input_layouts not in (Replicate(), Shard(0)):
            raise ValueError(f"input_layouts must be Replicate() or Shard(0); got {input_layouts!r}")

    def _apply(self, module: torch.nn.Module, device_mesh: DeviceMesh) -> torch.nn.Module:
        shard_experts(module, device_mesh, self.input_layouts, self.src_data_rank)
        return module
